//! Reading the memory of processes and of the host.

pub mod allocator;
pub mod gpu;
pub mod host;
pub mod mac;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
pub mod os;

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
compile_error!("ssd-bench reads memory on Linux and macOS only");

use std::io;

pub type Pid = libc::pid_t;

#[derive(Clone, Copy, Default)]
pub struct Memory {
    pub now_bytes: u64,
    /// The kernel's high-water mark.
    pub peak_bytes: u64,
}

/// The memory of a process tree at one moment.
pub struct TreeReading {
    /// With the pages that its processes share counted once, where the OS tells which those are.
    pub resident_bytes: u64,
    pub largest_mark_bytes: u64,
    /// In files that live in memory, beyond what is resident.
    pub file_bytes: u64,
    /// Resident pages that the OS leaves out of the figure.
    pub uncounted_mapped_bytes: u64,
}

/// A child that has ended, with what the kernel knew of it.
pub struct Reaped {
    pub pid: Pid,
    pub status: libc::c_int,
    pub peak_bytes: u64,
    pub cpu_seconds: f64,
}

/// Waits for `pid`, or for any child if it is -1. `peak_bytes` is `ru_maxrss` times `unit`.
fn wait(pid: Pid, unit: u64) -> io::Result<Reaped> {
    // SAFETY: zeros are a valid `rusage`.
    let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    // SAFETY: both pointers are to locals.
    let pid = retry(|| unsafe { libc::wait4(pid, &mut status, 0, &mut usage) })?;
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    let cpu_seconds = seconds(usage.ru_utime) + seconds(usage.ru_stime);
    Ok(Reaped { pid, status, peak_bytes: usage.ru_maxrss as u64 * unit, cpu_seconds })
}

/// Repeats a system call that a signal interrupted.
fn retry(mut call: impl FnMut() -> libc::c_int) -> io::Result<libc::c_int> {
    loop {
        match (call(), io::Error::last_os_error()) {
            (-1, error) if error.kind() == io::ErrorKind::Interrupted => {}
            (-1, error) => return Err(error),
            (result, _) => return Ok(result),
        }
    }
}
