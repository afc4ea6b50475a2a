//! Files that live in memory (memfd, /dev/shm, any tmpfs), which no process's size includes until
//! it maps them.

use std::collections::HashMap;
use std::ffi::CString;
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{field, read};
use crate::process::probe::Pid;

/// A device and an inode.
type FileId = (u64, u64);

/// Descriptors are listed when the host's count of such pages moves, and at every so many readings.
const READINGS_BETWEEN_LISTINGS: u32 = 25;

pub struct MemoryFiles {
    started: SystemTime,
    host_kib: Option<u64>,
    readings: u32,
    /// The ways to reach each file that the tree has written: its name, and a descriptor. It counts
    /// for as long as one of them still leads to it.
    known: HashMap<FileId, [PathBuf; 2]>,
}

impl MemoryFiles {
    pub fn new() -> Self {
        Self {
            started: SystemTime::now(),
            host_kib: host_kib(),
            readings: 0,
            known: HashMap::new(),
        }
    }

    /// `mapped_bytes` is the resident shared memory of all `members`, which counts already.
    pub fn unmapped_bytes(&mut self, members: &[Pid], mapped_bytes: u64) -> u64 {
        self.readings += 1;
        let before = std::mem::replace(&mut self.host_kib, host_kib());
        if before != self.host_kib || self.readings.is_multiple_of(READINGS_BETWEEN_LISTINGS) {
            members.iter().for_each(|&pid| self.list(pid));
        }
        let mut sizes = HashMap::new();
        self.known.retain(|id, paths| {
            let found =
                paths.iter().filter_map(|path| fs::metadata(path).ok()).find(|it| id_of(it) == *id);
            sizes.extend(found.as_ref().map(|metadata| (id.1, metadata.blocks() * 512)));
            found.is_some()
        });
        let total: u64 = sizes.values().sum();
        if total == 0 || mapped_bytes == 0 {
            return total;
        }
        total - in_mappings(members, &sizes).min(mapped_bytes)
    }

    fn list(&mut self, pid: Pid) {
        for descriptor in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten() {
            let path = descriptor.path();
            let Some(metadata) = fs::metadata(&path).ok().filter(Metadata::is_file) else {
                continue;
            };
            // A file that was there before, and is only read, is not the tree's doing.
            let is_own =
                metadata.nlink() == 0 || metadata.modified().is_ok_and(|time| time >= self.started);
            if is_own && lives_in_memory(&path) {
                self.known
                    .insert(id_of(&metadata), [fs::read_link(&path).unwrap_or_default(), path]);
            }
        }
    }
}

fn id_of(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

fn host_kib() -> Option<u64> {
    field(&read("/proc/meminfo")?, "Shmem:")
}

fn lives_in_memory(path: &Path) -> bool {
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else { return false };
    // SAFETY: zeros are a valid `statfs`, and both pointers are to locals.
    unsafe {
        let mut system: libc::statfs = std::mem::zeroed();
        libc::statfs(path.as_ptr(), &mut system) == 0 && system.f_type == libc::TMPFS_MAGIC
    }
}

/// The most of the files, whose `sizes` are by inode, that the members' mappings can hold.
fn in_mappings(members: &[Pid], sizes: &HashMap<u64, u64>) -> u64 {
    let mut spans: HashMap<u64, u64> = HashMap::new();
    for maps in members.iter().filter_map(|pid| read(&format!("/proc/{pid}/maps"))) {
        for (inode, bytes) in maps.lines().filter_map(mapping) {
            *spans.entry(inode).or_default() += bytes;
        }
    }
    sizes.iter().map(|(inode, size)| spans.get(inode).map_or(0, |span| *span.min(size))).sum()
}

/// The inode and the length in a line of /proc/PID/maps.
fn mapping(line: &str) -> Option<(u64, u64)> {
    let mut fields = line.split_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let length = u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?;
    Some((fields.nth(3)?.parse().ok()?, length))
}
