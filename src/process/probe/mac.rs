//! A Mac as a value. `macos.rs` reads one from the kernel, and tests on any host make their own.
#![cfg_attr(not(any(test, target_os = "macos")), expect(dead_code))]

use std::collections::HashSet;

use super::Pid;

/// What a Mac reports of itself at one moment.
#[derive(Clone)]
pub struct Mac {
    /// Major and minor, like `(26, 2)`.
    pub os_version: (u32, u32),
    /// Like `Apple M4 Pro`.
    pub chip: String,
    pub memory_bytes: u64,
    /// Absent where there is no Metal device, as in some virtual machines.
    pub metal: Option<MetalLimits>,
}

#[derive(Clone, Copy)]
pub struct MetalLimits {
    /// `recommendedMaxWorkingSetSize`, which follows `iogpu.wired_limit_mb`.
    pub working_set_bytes: u64,
    /// `maxBufferLength`, which does not.
    pub largest_buffer_bytes: u64,
}

/// The counters of `vm_statistics64` that make up Activity Monitor's "Memory Used".
#[derive(Clone, Copy)]
pub struct PageCounts {
    pub page_bytes: u64,
    /// Programs' own pages, active or not.
    pub anonymous: u64,
    /// The anonymous pages that the kernel may discard.
    pub purgeable: u64,
    pub wired: u64,
    pub compressor: u64,
}

impl PageCounts {
    /// What a new process could have without compressing or swapping any other program's pages.
    pub fn available_bytes(self, memory_bytes: u64) -> u64 {
        let used = self.anonymous.saturating_sub(self.purgeable) + self.wired + self.compressor;
        memory_bytes.saturating_sub(used * self.page_bytes)
    }
}

/// The kernel's list of processes.
pub trait ProcessTable {
    fn is_alive(&self, pid: Pid) -> bool;
    fn children(&self, parent: Pid) -> Vec<Pid>;
}

/// The descendants of one process. Orphans go to launchd, so each one is remembered once seen.
pub struct Descendants {
    root: Pid,
    members: HashSet<Pid>,
}

impl Descendants {
    pub fn of(root: Pid) -> Self {
        Self { root, members: HashSet::new() }
    }

    pub fn update(&mut self, table: &impl ProcessTable) -> Vec<Pid> {
        self.members.retain(|&pid| table.is_alive(pid));
        let mut parents: Vec<Pid> = self.members.iter().copied().chain([self.root]).collect();
        while let Some(parent) = parents.pop() {
            let children = table.children(parent).into_iter();
            parents.extend(children.filter(|&pid| table.is_alive(pid) && self.members.insert(pid)));
        }
        self.members.iter().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::units::GIB;

    #[test]
    fn other_programs_pages_are_not_available() {
        let pages = |gib: u64| gib * GIB / 16_384;
        let busy = PageCounts {
            page_bytes: 16_384,
            anonymous: pages(20),
            purgeable: pages(1),
            wired: pages(3),
            compressor: pages(4),
        };
        assert_eq!(busy.available_bytes(32 * GIB), 6 * GIB);
        assert_eq!(busy.available_bytes(16 * GIB), 0);
    }

    /// Each process with its parent.
    impl<const N: usize> ProcessTable for [(Pid, Pid); N] {
        fn is_alive(&self, pid: Pid) -> bool {
            self.iter().any(|it| it.0 == pid)
        }

        fn children(&self, parent: Pid) -> Vec<Pid> {
            self.iter().filter(|it| it.1 == parent).map(|it| it.0).collect()
        }
    }

    #[test]
    fn an_orphan_and_its_later_children_stay_in_the_tree() {
        let mut tree = Descendants::of(10);
        assert_eq!(tree.update(&[(10, 1), (11, 10), (12, 11), (50, 1)]).len(), 2);
        let mut members = tree.update(&[(10, 1), (12, 1), (13, 12), (50, 1)]);
        members.sort();
        assert_eq!(members, [12, 13]);
        assert!(tree.update(&[(10, 1), (50, 1)]).is_empty());
    }
}
