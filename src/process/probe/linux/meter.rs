//! The memory of a process tree, with each page counted once.
//!
//! Only the proportional set size (PSS) tells which pages processes share, and reading it walks
//! their page tables. So it is read within a budget of time, and carried forward in between by the
//! counters that cost nothing. What is carried forward can only be too low, so no peak is invented.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::files::MemoryFiles;
use super::{field, read};
use crate::process::probe::{Pid, TreeReading};

/// Walks may take this share of the time, after a first allowance.
const WALK_SHARE: u32 = 200;
const ALLOWANCE: Duration = Duration::from_millis(60);

/// One process's resident memory, in bytes.
#[derive(Clone, Copy, Default, PartialEq)]
struct Resident {
    anonymous: u64,
    file: u64,
    shared_memory: u64,
    mark: u64,
}

type Processes = BTreeMap<Pid, Resident>;

pub struct Meter {
    files: MemoryFiles,
    /// The tree's memory when it was last known exactly, and each process's counters then.
    counted_bytes: u64,
    counted: Processes,
    /// Whether a process has come since, whose share is not known.
    has_newcomers: bool,
    /// When the time that walks have taken will have been earned.
    paid_at: Instant,
}

impl Resident {
    /// `None` for a process that has ended.
    fn of(pid: Pid) -> Option<Self> {
        let status = read(&format!("/proc/{pid}/status"))?;
        let bytes = |name| field(&status, name).map(|kib| kib * 1024);
        let (file, shared_memory) =
            (bytes("RssFile:").unwrap_or(0), bytes("RssShmem:").unwrap_or(0));
        let anonymous = bytes("VmRSS:")?.saturating_sub(file + shared_memory);
        Some(Self { anonymous, file, shared_memory, mark: bytes("VmHWM:").unwrap_or(0) })
    }

    /// The pages that another process may come to share without a fork.
    fn mapped(&self) -> u64 {
        self.file + self.shared_memory
    }

    fn total(&self) -> u64 {
        self.anonymous + self.mapped()
    }
}

impl Meter {
    pub fn new() -> Self {
        let (files, paid_at) = (MemoryFiles::new(), Instant::now());
        Self { files, counted_bytes: 0, counted: Processes::new(), has_newcomers: false, paid_at }
    }

    /// `members` lists the tree. With `exact`, it is walked whatever that costs.
    pub fn read(
        &mut self,
        members: &mut dyn FnMut() -> Vec<Pid>,
        exact: bool,
    ) -> Option<TreeReading> {
        let now = residents(members());
        let largest = now.values().map(Resident::total).max()?;
        let sum: u64 = now.values().map(Resident::total).sum();
        if now.len() == 1 {
            self.settle(largest, &now);
        } else if exact || self.should_walk(&now) {
            let started = Instant::now();
            if let Some(bytes) = walk(&now, members) {
                self.settle(bytes, &now);
            }
            self.paid_at = self.paid_at.max(started) + started.elapsed() * WALK_SHARE;
        }
        let shared_memory = now.values().map(|it| it.shared_memory).sum();
        Some(TreeReading {
            resident_bytes: self.carried_forward(&now).clamp(largest, sum),
            largest_mark_bytes: now.values().map(|it| it.mark).max()?,
            file_bytes: self
                .files
                .unmapped_bytes(&now.keys().copied().collect::<Vec<_>>(), shared_memory),
            uncounted_mapped_bytes: 0,
        })
    }

    /// Starts a process's mark afresh from what it holds now. False if the kernel does not allow it.
    pub fn reset_mark(&mut self, pid: Pid) -> bool {
        std::fs::write(format!("/proc/{pid}/clear_refs"), "5").is_ok()
    }

    fn settle(&mut self, bytes: u64, now: &Processes) {
        (self.counted_bytes, self.has_newcomers) = (bytes, false);
        self.counted.clone_from(now);
    }

    /// A change that the counters show may draw on the allowance. Copies on write show in none, so
    /// the tree is also walked whenever all earlier walks are paid for.
    fn should_walk(&self, now: &Processes) -> bool {
        let mapped = |all: &Processes| {
            all.iter().map(|(pid, it)| (*pid, it.mapped() >> 20)).collect::<Vec<_>>()
        };
        let changed = self.has_newcomers || mapped(now) != mapped(&self.counted);
        let credit = if changed { ALLOWANCE * WALK_SHARE } else { Duration::ZERO };
        self.paid_at <= Instant::now() + credit
    }

    /// New anonymous pages are private. Whatever has gone is taken to have been private too.
    fn carried_forward(&mut self, now: &Processes) -> u64 {
        for (pid, resident) in now {
            self.has_newcomers |= !self.counted.contains_key(pid);
            self.counted.entry(*pid).or_insert(*resident);
        }
        let (mut gained, mut lost) = (0, 0);
        for (pid, then) in &self.counted {
            let now = now.get(pid).copied().unwrap_or_default();
            gained += now.anonymous.saturating_sub(then.anonymous);
            lost += then.anonymous.saturating_sub(now.anonymous)
                + then.mapped().saturating_sub(now.mapped());
        }
        (self.counted_bytes + gained).saturating_sub(lost)
    }
}

fn residents(mut members: Vec<Pid>) -> Processes {
    if members.len() > 1 {
        members.retain(|&pid| !super::borrows_memory(pid));
    }
    members.into_iter().filter_map(|pid| Some((pid, Resident::of(pid)?))).collect()
}

/// The tree's memory when its counters were `before`. `None` if a process came or went meanwhile,
/// which changes the others' shares.
fn walk(before: &Processes, members: &mut dyn FnMut() -> Vec<Pid>) -> Option<u64> {
    let (mut own, mut file) = (0, 0);
    for (pid, resident) in before {
        // A process that hides its pages, as a setuid one does, is taken to share none.
        let rollup = read(&format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
        let bytes = |name| field(&rollup, name).map(|kib| kib * 1024);
        let in_files = bytes("Pss_File:").unwrap_or(0);
        own += bytes("Pss:").unwrap_or(resident.total()).saturating_sub(in_files);
        file += in_files;
    }
    let after = residents(members());
    if !after.keys().eq(before.keys()) {
        return None;
    }
    // Programs outside the tree take a share of its libraries, which it needs whole all the same.
    let most_file = before.values().map(|it| it.file).max().filter(|_| file > 0).unwrap_or(0);
    let moved = before
        .values()
        .zip(after.values())
        .map(|(a, b)| a.anonymous.abs_diff(b.anonymous) + a.mapped().abs_diff(b.mapped()));
    Some((own + file.max(most_file)).saturating_sub(moved.sum()))
}
