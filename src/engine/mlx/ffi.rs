//! The calls of MLX's C interface that mlx-rs does not wrap, or wraps without the mxfp4 mode.

use std::ffi::{CStr, c_int};

use anyhow::{Result, ensure};
use mlx_rs::{Array, Device, Dtype, Stream, ops};
use mlx_sys as sys;

pub fn metal_is_available() -> bool {
    let mut available = false;
    // SAFETY: it writes one bool through a valid pointer.
    unsafe { sys::mlx_metal_is_available(&mut available) };
    available
}

/// On the newest GPUs MLX rounds f32 products to TF32 unless this variable says otherwise.
pub fn keep_f32_products() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    // SAFETY: it runs before the first engine has given MLX any work, so no thread of MLX's is
    // reading the environment, and Rust's own readers take a lock.
    ONCE.call_once(|| unsafe { std::env::set_var("MLX_ENABLE_TF32", "0") });
}

pub fn version() -> String {
    // SAFETY: the string is copied while it lives, and freed once.
    unsafe {
        let mut text = sys::mlx_string_new();
        if sys::mlx_version(&mut text) != 0 {
            return "unknown".into();
        }
        let version = CStr::from_ptr(sys::mlx_string_data(text)).to_string_lossy().into_owned();
        sys::mlx_string_free(text);
        version
    }
}

/// A number from the default device's description, if it has that key.
pub fn device_size(key: &CStr) -> Option<u64> {
    // Where there is no device at all, this reports it through mlx-rs.
    Device::try_default().ok()?;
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

/// Waits until the device has also released the buffers of finished work.
pub fn synchronize() -> Result<()> {
    // SAFETY: the stream outlives the call.
    let status = unsafe { sys::mlx_synchronize(Stream::thread_local_or_default().as_ptr()) };
    ensure!(status == 0, "MLX could not finish its work");
    Ok(())
}

/// An evaluated array whose bytes `fill` writes in place, so that they are never held twice.
pub fn filled(
    shape: &[i32],
    dtype: Dtype,
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Array> {
    let array = ops::zeros_dtype(shape, dtype)?;
    array.eval()?;
    let dense =
        shape.iter().zip(array.strides()).rev().try_fold(1, |expected, (&size, &stride)| {
            (size == 1 || stride == expected).then_some(expected * size as usize)
        });
    ensure!(dense.is_some(), "MLX did not allocate a dense array");
    // SAFETY: the array is evaluated and dense, its buffer is in memory that the CPU shares with
    // the device, and nothing else refers to it yet.
    fill(unsafe {
        std::slice::from_raw_parts_mut(
            sys::mlx_array_data_uint8(array.as_ptr()).cast_mut(),
            array.nbytes(),
        )
    })?;
    Ok(array)
}

pub struct Quantized<'a> {
    pub codes: &'a Array,
    pub scales: &'a Array,
    pub biases: Option<&'a Array>,
    pub group: usize,
    pub bits: usize,
    pub mode: &'static CStr,
}

const ABSENT: sys::mlx_array = sys::mlx_array { ctx: std::ptr::null_mut() };

impl Quantized<'_> {
    /// x · wᵀ, with w the matrix of each row's expert if the sorted `experts` are given.
    pub fn product(&self, x: &Array, experts: Option<&Array>) -> Result<Array> {
        let (x, (w, scales, biases)) = (x.as_ptr(), self.handles());
        let (group, bits, mode) = (int(self.group), int(self.bits), self.mode.as_ptr());
        // SAFETY: every handle outlives the call, and those that are absent may be.
        operation("a quantized product", |out, stream| unsafe {
            match experts.map(Array::as_ptr) {
                None => sys::mlx_quantized_matmul(
                    out, x, w, scales, biases, true, group, bits, mode, stream,
                ),
                Some(experts) => sys::mlx_gather_qmm(
                    out, x, w, scales, biases, ABSENT, experts, true, group, bits, mode, true,
                    stream,
                ),
            }
        })
    }

    pub fn dequantize(&self, dtype: Dtype) -> Result<Array> {
        let (w, scales, biases) = self.handles();
        let (group, bits, mode) = (int(self.group), int(self.bits), self.mode.as_ptr());
        let dtype = sys::mlx_optional_dtype { value: dtype.into(), has_value: true };
        // SAFETY: as in `product`.
        operation("to dequantize", |out, stream| unsafe {
            sys::mlx_dequantize(out, w, scales, biases, group, bits, mode, ABSENT, dtype, stream)
        })
    }

    fn handles(&self) -> (sys::mlx_array, sys::mlx_array, sys::mlx_array) {
        (self.codes.as_ptr(), self.scales.as_ptr(), self.biases.map_or(ABSENT, Array::as_ptr))
    }
}

fn int(value: usize) -> sys::mlx_optional_int {
    sys::mlx_optional_int { value: value as c_int, has_value: true }
}

fn operation(
    name: &str,
    call: impl FnOnce(&mut sys::mlx_array, sys::mlx_stream) -> c_int,
) -> Result<Array> {
    let (mut out, stream) = (ABSENT, Stream::thread_local_or_default());
    ensure!(call(&mut out, stream.as_ptr()) == 0, "MLX refused {name}");
    // SAFETY: the call succeeded, so `out` is a new handle that nothing else owns.
    Ok(unsafe { Array::from_ptr(out) })
}
