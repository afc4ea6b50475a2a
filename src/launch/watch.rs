//! Following the memory of a process tree.

use crate::probe::{Memory, Pid, os};

/// The timeline has at most twice this many points.
const POINTS: usize = 60;

pub struct Watch {
    tree: os::Tree,
    /// `peak_bytes` is the largest sum seen, or any one process's own mark if that is larger.
    pub memory: Memory,
    pub several: bool,
    /// Milliseconds and bytes. Each point is the highest reading in its interval.
    pub timeline: Vec<(u64, u64)>,
    interval_ms: u64,
}

impl Watch {
    pub fn below(keeper: Pid) -> Self {
        Self {
            tree: os::Tree::below(keeper),
            memory: Memory::default(),
            several: false,
            timeline: Vec::new(),
            interval_ms: 1,
        }
    }

    pub fn read(&mut self, at_ms: u64) {
        let mut members = self.tree.members();
        if members.len() > 1 {
            members.retain(|&pid| !os::borrows_memory(pid));
        }
        let readings: Vec<_> = members.into_iter().filter_map(os::memory).collect();
        let Some(own_peak) = readings.iter().map(|memory| memory.peak_bytes).max() else { return };
        let now_bytes = readings.iter().map(|memory| memory.now_bytes).sum();
        self.memory =
            Memory { now_bytes, peak_bytes: self.memory.peak_bytes.max(own_peak).max(now_bytes) };
        self.several |= readings.len() > 1;
        self.timeline.push((at_ms, now_bytes));
        if self.timeline.len() > 2 * POINTS {
            self.interval_ms = self.interval_ms.max(at_ms / POINTS as u64 + 1);
            let intervals =
                self.timeline.chunk_by(|a, b| a.0 / self.interval_ms == b.0 / self.interval_ms);
            self.timeline = intervals
                .filter_map(|points| points.iter().max_by_key(|point| point.1).copied())
                .collect();
        }
    }
}
