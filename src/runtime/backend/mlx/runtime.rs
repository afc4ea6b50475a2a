//! MLX as a whole: its errors, its device and its allocator.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Once;

use anyhow::{Result, bail, ensure};
use mlx_rs::Stream;
use mlx_sys as sys;

use crate::process::probe::os;
use crate::runtime::backend::{AllocatorReading, Device, EngineFacts};

thread_local! {
    /// MLX reports an error on the thread that made the call, before the call returns.
    static LAST_ERROR: RefCell<String> = const { RefCell::new(String::new()) };
}

unsafe extern "C" fn keep_error(message: *const c_char, _: *mut c_void) {
    // SAFETY: MLX passes a C string that is valid during the call.
    LAST_ERROR.set(unsafe { CStr::from_ptr(message) }.to_string_lossy().into_owned());
}

/// Turns a status into an error with MLX's own text, which is how running out of memory is told.
pub fn check(status: c_int) -> Result<()> {
    if status != 0 {
        bail!("MLX: {}", LAST_ERROR.take());
    }
    Ok(())
}

/// Must come before any other use of MLX.
pub fn start() -> Result<Device> {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        // mlx-rs installs a handler of its own on its first call. Ours must come after that.
        let _ = mlx_rs::memory::active_memory();
        // SAFETY: the handler needs no data, and lives as long as the process.
        unsafe { sys::mlx_set_error_handler(Some(keep_error), std::ptr::null_mut(), None) };
    });
    let mut metal = false;
    // SAFETY: it writes one bool through a valid pointer.
    check(unsafe { sys::mlx_metal_is_available(&mut metal) })?;
    // That says only how MLX was built.
    ensure!(
        !metal || os::mac().is_some_and(|mac| mac.metal.is_some()),
        "this Mac has no Metal device, as in some virtual machines: add --engine cpu"
    );
    Ok(if metal { Device::Metal } else { Device::Cpu })
}

/// Sets MLX up as mlx-lm does before it generates, and for exact f32 products.
pub fn configure(device: Device, cache_limit: Option<u64>) -> Result<()> {
    if let Some(limit) = cache_limit {
        exchange(sys::mlx_set_cache_limit, limit)?;
    }
    if device == Device::Metal {
        // On the newest GPUs MLX rounds f32 products to TF32 unless this variable says otherwise.
        static PRECISION: Once = Once::new();
        // SAFETY: it runs before the first engine has given MLX any work, so no thread of MLX's is
        // reading the environment, and Rust's own readers take a lock.
        PRECISION.call_once(|| unsafe { std::env::set_var("MLX_ENABLE_TF32", "0") });
        // Memory that is not wired may be paged out between commands, which slows large models.
        if let Some(working_set) = device_size(WORKING_SET) {
            exchange(sys::mlx_set_wired_limit, working_set)?;
        }
    }
    Ok(())
}

/// macOS can keep the memory of a process wired after it has been killed.
pub fn unwire() -> Result<()> {
    exchange(sys::mlx_set_wired_limit, 0).map(drop)
}

const WORKING_SET: &CStr = c"max_recommended_working_set_size";

pub fn facts(device: Device) -> Result<EngineFacts> {
    // MLX tells its cache limit only in exchange for a new one.
    let cache_limit = exchange(sys::mlx_set_cache_limit, u64::MAX)?;
    exchange(sys::mlx_set_cache_limit, cache_limit)?;
    Ok(EngineFacts {
        name: "mlx".into(),
        version: version()?,
        device: device.into(),
        memory_limit_bytes: Some(read(sys::mlx_get_memory_limit)?),
        cache_limit_bytes: Some(cache_limit),
        working_set_bytes: device_size(WORKING_SET),
        max_buffer_bytes: device_size(c"max_buffer_length"),
    })
}

/// Waits until the device has also released the buffers of finished work.
pub fn allocator() -> Result<AllocatorReading> {
    // SAFETY: the stream outlives the call.
    check(unsafe { sys::mlx_synchronize(Stream::thread_local_or_default().as_ptr()) })?;
    let active_bytes = read(sys::mlx_get_active_memory)?;
    Ok(AllocatorReading {
        // A reset leaves the peak at zero until the next allocation.
        peak_bytes: read(sys::mlx_get_peak_memory)?.max(active_bytes),
        active_bytes,
        cache_bytes: Some(read(sys::mlx_get_cache_memory)?),
    })
}

pub fn reset_peak() -> Result<()> {
    // SAFETY: the call takes no pointers.
    check(unsafe { sys::mlx_reset_peak_memory() })
}

fn read(getter: unsafe extern "C" fn(*mut usize) -> c_int) -> Result<u64> {
    let mut bytes = 0;
    // SAFETY: each getter writes one size through a valid pointer.
    check(unsafe { getter(&mut bytes) })?;
    Ok(bytes as u64)
}

/// Sets a limit, and returns the one before.
fn exchange(setter: unsafe extern "C" fn(*mut usize, usize) -> c_int, bytes: u64) -> Result<u64> {
    let mut before = 0;
    // SAFETY: each setter writes one size through a valid pointer.
    check(unsafe { setter(&mut before, bytes as usize) })?;
    Ok(before as u64)
}

fn version() -> Result<String> {
    // SAFETY: the string is copied while it lives, and freed once.
    unsafe {
        let mut text = sys::mlx_string_new();
        check(sys::mlx_version(&mut text))?;
        let version = CStr::from_ptr(sys::mlx_string_data(text)).to_string_lossy().into_owned();
        sys::mlx_string_free(text);
        Ok(version)
    }
}

/// A number from the default device's description, if it has that key.
fn device_size(key: &CStr) -> Option<u64> {
    let mut size = 0;
    // SAFETY: both handles are made here, used while they live, and freed once.
    unsafe {
        let (mut device, mut info) = (sys::mlx_device_new(), sys::mlx_device_info_new());
        let found = sys::mlx_get_default_device(&mut device) == 0
            && sys::mlx_device_info_get(&mut info, device) == 0
            && sys::mlx_device_info_get_size(&mut size, info, key.as_ptr()) == 0;
        sys::mlx_device_info_free(info);
        sys::mlx_device_free(device);
        found.then_some(size as u64)
    }
}

#[test]
fn an_error_carries_the_text_that_mlx_gave_it() {
    use super::array::Backend;
    use crate::trace::ledger::Element;

    start().unwrap();
    let matrix = Backend::Native.zeros(&[2, 3], Element::F32).unwrap();
    let error = matrix.matmul(&matrix).err().unwrap().to_string();
    assert!(error.starts_with("MLX: [matmul]"), "{error}");
}
