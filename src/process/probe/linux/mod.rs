//! Linux: resident memory and its high-water mark, from /proc.

mod files;
mod meter;

use std::collections::HashSet;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::{fs, io};

use super::{Memory, Pid, Reaped};
pub use meter::Meter;

/// What a built-in arm's worker must be started with.
pub const WORKER_VARIABLES: &[(&str, &str)] = &[];

/// Whether an orphan stays below the keeper.
pub const ADOPTS_ORPHANS: bool = true;

pub fn own_memory() -> Option<Memory> {
    memory(std::process::id() as Pid)
}

/// `None` for a process that has ended.
pub fn memory(pid: Pid) -> Option<Memory> {
    let status = read(&format!("/proc/{pid}/status"))?;
    Some(Memory {
        now_bytes: field(&status, "VmRSS:")? * 1024,
        peak_bytes: field(&status, "VmHWM:")? * 1024,
    })
}

/// A process's name may be any bytes.
fn read(path: &str) -> Option<String> {
    // These files give no size, so `fs::read` would take each in many small reads.
    let mut bytes = Vec::with_capacity(4096);
    fs::File::open(path).ok()?.read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// Waits for any child. Its peak is the largest of its own and of the children that it waited for.
pub fn reap() -> io::Result<Reaped> {
    super::wait(-1, 1024)
}

/// Makes this process the parent of its orphaned descendants, so that none leaves its tree.
pub fn adopt_orphans() {
    // SAFETY: the call takes no pointers.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) };
}

/// For a forked child: dies with the thread that forked it. Async-signal-safe.
pub fn die_with_parent() {
    // SAFETY: the call takes no pointers.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
}

/// The descendants of one process. Not every kernel lists a process's children, so this reads the
/// parent of each process that it has not met before.
pub struct Tree {
    root: Pid,
    members: HashSet<Pid>,
    strangers: HashSet<Pid>,
}

impl Tree {
    pub fn below(root: Pid) -> Self {
        Self { root, members: HashSet::new(), strangers: HashSet::new() }
    }

    pub fn members(&mut self) -> Vec<Pid> {
        let listing = fs::read_dir("/proc").into_iter().flatten().flatten();
        let alive: HashSet<Pid> =
            listing.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        self.members.retain(|pid| alive.contains(pid));
        self.strangers.retain(|pid| alive.contains(pid));
        for pid in alive {
            self.classify(pid);
        }
        self.members.iter().copied().collect()
    }

    /// Whether `pid` is below the root, or `None` if it or an ancestor has just gone.
    fn classify(&mut self, pid: Pid) -> Option<bool> {
        if pid == 0 || self.strangers.contains(&pid) {
            return Some(false);
        }
        if pid == self.root || self.members.contains(&pid) {
            return Some(true);
        }
        let member = self.classify(Stat::of(pid)?.parent)?;
        if member { &mut self.members } else { &mut self.strangers }.insert(pid);
        Some(member)
    }
}

/// From /proc/PID/stat, which costs the kernel less than the status does.
struct Stat {
    parent: Pid,
    flags: u64,
}

impl Stat {
    fn of(pid: Pid) -> Option<Self> {
        let stat = read(&format!("/proc/{pid}/stat"))?;
        let after_the_name: Vec<_> = stat.rsplit(')').next()?.split_whitespace().collect();
        let (parent, flags) = (after_the_name.get(1)?, after_the_name.get(6)?);
        Some(Self { parent: parent.parse().ok()?, flags: flags.parse().ok()? })
    }
}

/// Whether `pid` is between `vfork` and `exec`, when the memory that it shows is its parent's.
fn borrows_memory(pid: Pid) -> bool {
    const KCMP_VM: libc::c_int = 1;
    const FORKED_WITHOUT_EXEC: u64 = 0x40;
    let Some(Stat { parent, flags }) = Stat::of(pid) else { return false };
    flags & FORKED_WITHOUT_EXEC != 0
        // SAFETY: the call takes no pointers.
        && match unsafe { libc::syscall(libc::SYS_kcmp, pid, parent, KCMP_VM, 0, 0) } {
            // Without kcmp, identical counters are the best sign of one address space.
            -1 => read(&format!("/proc/{pid}/statm")) == read(&format!("/proc/{parent}/statm")),
            order => order == 0,
        }
}

/// Whether the mark that `reap` gives is the one since the last reset.
pub const REAPED_MARK_IS_RESET: bool = true;

/// A file with no name that lives in memory.
pub fn memory_file() -> io::Result<fs::File> {
    // SAFETY: the name is a C string.
    let descriptor = super::retry(|| unsafe { libc::memfd_create(c"ssd-bench".as_ptr(), 0) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { fs::File::from_raw_fd(descriptor) })
}

/// Linux swaps when it is short of memory, which `swap_traffic` tells.
pub fn is_under_pressure() -> bool {
    false
}

/// A counter that moves when the host swaps.
pub fn swap_traffic() -> Option<u64> {
    let counters = read("/proc/vmstat")?;
    Some(field(&counters, "pswpin ")? + field(&counters, "pswpout ")?)
}

pub fn mac() -> Option<super::mac::Mac> {
    None
}

pub fn available_bytes(system: &sysinfo::System) -> u64 {
    system.available_memory().min(container_room().unwrap_or(u64::MAX))
}

/// What this process's control groups leave it, counting inactive file pages as free.
fn container_room() -> Option<u64> {
    room_in(&read("/proc/self/cgroup")?, std::path::Path::new("/sys/fs/cgroup"))
}

fn room_in(membership: &str, mount: &std::path::Path) -> Option<u64> {
    let rooms = membership.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, limit, used, inactive) = match controllers {
            "" => (mount.to_owned(), "memory.max", "memory.current", "inactive_file "),
            "memory" => (
                mount.join("memory"),
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_inactive_file ",
            ),
            _ => return None,
        };
        let group = root.join(group.trim_start_matches('/'));
        let groups = group.ancestors().take_while(|folder| folder.starts_with(&root));
        let rooms = groups.filter_map(|folder| {
            let number = |file, name| field(&fs::read_to_string(folder.join(file)).ok()?, name);
            let used =
                number(used, "")?.saturating_sub(number("memory.stat", inactive).unwrap_or(0));
            Some(number(limit, "")?.saturating_sub(used))
        });
        rooms.min()
    });
    rooms.min()
}

/// Makes freed tensors leave the process at once. glibc would otherwise raise its threshold as
/// they are freed and keep them, and the peak would depend on the order of allocations.
pub fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 512 << 10);
    }
}

/// Gives back the small blocks that have been freed.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Spares a large buffer most of its page faults. Only whole pages inside it are affected.
pub fn prefer_large_pages(start: *mut u8, len: usize) {
    const LARGE_PAGE: usize = 2 << 20;
    let skip = start.align_offset(LARGE_PAGE);
    let whole = len.saturating_sub(skip) / LARGE_PAGE * LARGE_PAGE;
    if whole > 0 && !start.is_null() {
        // SAFETY: the advice changes no contents, and the range is inside the caller's buffer.
        unsafe { libc::madvise(start.add(skip).cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

#[test]
fn the_tightest_enclosing_group_sets_the_room() {
    let mount = tempfile::tempdir().unwrap();
    for (group, limit, used) in [("outer", "1000", "700"), ("outer/inner", "max", "100")] {
        let folder = mount.path().join(group);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("memory.max"), limit).unwrap();
        fs::write(folder.join("memory.current"), used).unwrap();
        fs::write(folder.join("memory.stat"), "anon 1\ninactive_file 50\n").unwrap();
    }
    assert_eq!(room_in("0::/outer/inner\n", mount.path()), Some(350));
    assert_eq!(room_in("0::/\n", mount.path()), None);
}
