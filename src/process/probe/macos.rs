//! macOS: the physical footprint, which counts Metal buffers, and its lifetime maximum.

use std::collections::HashSet;
use std::io;

use mach2::kern_return::KERN_SUCCESS;
use mach2::task::task_info;
use mach2::task_info::{TASK_VM_INFO, task_vm_info};
use mach2::traps::mach_task_self;
use objc2_metal::{MTLCopyAllDevices, MTLDevice};
use sysinfo::System;

use super::mac::{Descendants, Mac, MetalLimits, PageCounts, ProcessTable};
use super::{Memory, Pid, Reaped, TreeReading};

/// What a built-in arm's worker must be started with. malloc would keep large freed blocks, and
/// reads this only before `main`.
pub const WORKER_VARIABLES: &[(&str, &str)] = &[("MallocLargeCache", "0")];

/// Whether the mark that `reap` gives is the one since the last reset.
pub const REAPED_MARK_IS_RESET: bool = false;

/// Whether an orphan stays below the keeper. Here it must be seen before its parent ends.
pub const ADOPTS_ORPHANS: bool = false;

unsafe extern "C" {
    /// In libproc since macOS 10.14, though only its private header declares it.
    fn proc_reset_footprint_interval(pid: Pid) -> libc::c_int;
}

/// Sums footprints. The kernel charges a shared page to one process only.
pub struct Meter {
    /// The processes whose mark is that of the interval since their reset.
    reset: HashSet<Pid>,
}

impl Meter {
    pub fn new() -> Self {
        Self { reset: HashSet::new() }
    }

    pub fn read(
        &mut self,
        members: &mut dyn FnMut() -> Vec<Pid>,
        _exact: bool,
    ) -> Option<TreeReading> {
        let alive = members().into_iter().filter_map(|pid| Some((pid, footprint(pid)?)));
        let alive: Vec<_> = alive.filter(|(_, info)| info.ri_proc_exit_abstime == 0).collect();
        let mark = |(pid, info): &(Pid, libc::rusage_info_v4)| {
            if self.reset.contains(pid) {
                info.ri_interval_max_phys_footprint
            } else {
                info.ri_lifetime_max_phys_footprint
            }
        };
        let beyond = alive
            .iter()
            .map(|(_, info)| info.ri_resident_size.saturating_sub(info.ri_phys_footprint));
        Some(TreeReading {
            resident_bytes: alive.iter().map(|(_, info)| info.ri_phys_footprint).sum(),
            largest_mark_bytes: alive.iter().map(mark).max()?,
            file_bytes: 0,
            uncounted_mapped_bytes: beyond.max()?,
        })
    }

    /// Starts a process's mark afresh from what it holds now. False if the kernel does not allow it.
    pub fn reset_mark(&mut self, pid: Pid) -> bool {
        self.reset.insert(pid);
        // SAFETY: the call takes no pointers.
        unsafe { proc_reset_footprint_interval(pid) == 0 }
    }
}

/// macOS compresses memory before it swaps any, and a footprint then no longer shows what is needed.
pub fn is_under_pressure() -> bool {
    const NORMAL: libc::c_int = 1;
    let (mut level, mut size) = (NORMAL, size_of::<libc::c_int>());
    let name = c"kern.memorystatus_vm_pressure_level";
    // SAFETY: `size` tells the kernel the size of `level`.
    unsafe {
        libc::sysctlbyname(
            name.as_ptr(),
            (&raw mut level).cast(),
            &mut size,
            std::ptr::null_mut(),
            0,
        )
    };
    level > NORMAL
}

pub fn own_memory() -> Option<Memory> {
    let mut info = task_vm_info::default();
    let mut words = (size_of::<task_vm_info>() / size_of::<libc::natural_t>()) as u32;
    // SAFETY: `words` tells the kernel the size of `info`.
    let status =
        unsafe { task_info(mach_task_self(), TASK_VM_INFO, (&raw mut info).cast(), &mut words) };
    let peak_bytes = info.ledger_phys_footprint_peak as u64;
    (status == KERN_SUCCESS).then_some(Memory { now_bytes: info.phys_footprint, peak_bytes })
}

/// It needs no privileges for one's own processes, and answers for a zombie too.
fn footprint(pid: Pid) -> Option<libc::rusage_info_v4> {
    // SAFETY: zeros are a valid `rusage_info_v4`, which is what this flavour writes.
    unsafe {
        let mut info: libc::rusage_info_v4 = std::mem::zeroed();
        (libc::proc_pid_rusage(pid, libc::RUSAGE_INFO_V4, (&raw mut info).cast()) == 0)
            .then_some(info)
    }
}

/// `None` for a process that has ended.
pub fn memory(pid: Pid) -> Option<Memory> {
    let info = footprint(pid).filter(|info| info.ri_proc_exit_abstime == 0)?;
    Some(Memory {
        now_bytes: info.ri_phys_footprint,
        peak_bytes: info.ri_lifetime_max_phys_footprint,
    })
}

/// Waits for any child, and reads its footprint before the kernel forgets it.
pub fn reap() -> io::Result<Reaped> {
    // SAFETY: zeros are a valid `siginfo_t`.
    let mut ended: libc::siginfo_t = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to a local.
    super::retry(|| unsafe {
        libc::waitid(libc::P_ALL, 0, &mut ended, libc::WEXITED | libc::WNOWAIT)
    })?;
    let peak_bytes = footprint(ended.si_pid).map_or(0, |info| info.ri_lifetime_max_phys_footprint);
    // `ru_maxrss` misses Metal buffers, so it is not used.
    Ok(Reaped { peak_bytes, ..super::wait(ended.si_pid, 0)? })
}

pub struct Tree(Descendants);

struct Kernel;

impl Tree {
    pub fn below(root: Pid) -> Self {
        Self(Descendants::of(root))
    }

    pub fn members(&mut self) -> Vec<Pid> {
        self.0.update(&Kernel)
    }
}

impl ProcessTable for Kernel {
    fn is_alive(&self, pid: Pid) -> bool {
        memory(pid).is_some()
    }

    fn children(&self, parent: Pid) -> Vec<Pid> {
        let mut children = [0; 1024];
        let bytes = size_of_val(&children) as i32;
        // SAFETY: the last argument is the buffer's size in bytes.
        unsafe { libc::proc_listchildpids(parent, children.as_mut_ptr().cast(), bytes) };
        children.into_iter().filter(|&pid| pid > 0).collect()
    }
}

pub fn mac() -> Option<Mac> {
    let (host, version) = (super::host::describe(), System::os_version().unwrap_or_default());
    let mut numbers = version.split('.').map(|part| part.parse().unwrap_or(0));
    let metal = MTLCopyAllDevices().firstObject().map(|device| MetalLimits {
        working_set_bytes: device.recommendedMaxWorkingSetSize(),
        largest_buffer_bytes: device.maxBufferLength() as u64,
    });
    let os_version = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    let is_apple_silicon = host.is_apple_silicon();
    is_apple_silicon.then_some(Mac {
        os_version,
        chip: host.chip,
        memory_bytes: host.memory_bytes,
        metal,
    })
}

fn vm_statistics() -> Option<libc::vm_statistics64> {
    let mut words = libc::HOST_VM_INFO64_COUNT;
    // SAFETY: zeros are valid counters, and `words` tells the kernel their size.
    unsafe {
        let mut counters: libc::vm_statistics64 = std::mem::zeroed();
        let (host, out) = (mach2::mach_init::mach_host_self(), (&raw mut counters).cast());
        let status = libc::host_statistics64(host, libc::HOST_VM_INFO64, out, &mut words);
        (status == KERN_SUCCESS).then_some(counters)
    }
}

/// sysinfo's figure would count other programs' active pages as available.
pub fn available_bytes(system: &System) -> u64 {
    let pages = vm_statistics().map(|counters| PageCounts {
        // SAFETY: the call takes no pointers.
        page_bytes: unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64,
        anonymous: counters.internal_page_count.into(),
        purgeable: counters.purgeable_count.into(),
        wired: counters.wire_count.into(),
        compressor: counters.compressor_page_count.into(),
    });
    pages.map_or(system.free_memory(), |it| it.available_bytes(system.total_memory()))
}

pub fn swap_traffic() -> Option<u64> {
    vm_statistics().map(|counters| counters.swapouts)
}

// The rest have no counterpart here, or need none.

pub fn adopt_orphans() {}

pub fn die_with_parent() {}

pub fn memory_file() -> io::Result<std::fs::File> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn return_freed_memory() {}

pub fn prefer_large_pages(_: *mut u8, _: usize) {}

pub fn trim_heap() {}
