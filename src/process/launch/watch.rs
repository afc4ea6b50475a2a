//! Following the memory of a process tree.

use crate::archive::log::{Method, Run};
use crate::process::probe::gpu::GpuMeter;
use crate::process::probe::{Pid, os};
use crate::util::units::MIB;

/// The timeline has at most twice this many points.
const POINTS: usize = 60;
/// A load whose peak is no further than this above what it leaves can hide nothing.
const HIDING_BYTES: u64 = 2 * MIB;

pub struct Watch {
    tree: os::Tree,
    meter: os::Meter,
    gpu: Option<GpuMeter>,
    pub now_bytes: u64,
    /// The largest reading of the tree, or any one process's own mark if that is larger.
    pub peak_bytes: u64,
    method: Method,
    /// The part of the peak that was not files, and the largest mark of any process.
    peak_resident_bytes: u64,
    largest_mark_bytes: u64,
    /// Present once the marks have been reset at the end of the load.
    work_peak_bytes: Option<u64>,
    uncounted_mapped_bytes: u64,
    /// Milliseconds and bytes. Each point is the highest reading in its interval.
    timeline: Vec<(u64, u64)>,
    interval_ms: u64,
}

impl Watch {
    pub fn below(keeper: Pid, meter: os::Meter, gpu: Option<GpuMeter>) -> Self {
        Self {
            tree: os::Tree::below(keeper),
            meter,
            gpu,
            now_bytes: 0,
            peak_bytes: 0,
            method: Method::HighWaterMark,
            peak_resident_bytes: 0,
            largest_mark_bytes: 0,
            work_peak_bytes: None,
            uncounted_mapped_bytes: 0,
            timeline: Vec::new(),
            interval_ms: 1,
        }
    }

    /// An `exact` reading may take long on a large tree.
    pub fn read(&mut self, at_ms: u64, exact: bool) {
        let mut members = Vec::new();
        let mut list = || {
            members = self.tree.members();
            members.clone()
        };
        let Some(reading) = self.meter.read(&mut list, exact) else { return };
        if let Some(gpu) = &mut self.gpu {
            gpu.read(&members);
        }
        self.add_mark(reading.largest_mark_bytes);
        self.now_bytes = reading.resident_bytes + reading.file_bytes;
        if self.now_bytes > self.peak_bytes {
            (self.peak_bytes, self.peak_resident_bytes) = (self.now_bytes, reading.resident_bytes);
            self.method = if reading.file_bytes > MIB {
                Method::SampledTreeAndFiles
            } else {
                Method::SampledTree
            };
        }
        self.work_peak_bytes = self.work_peak_bytes.map(|peak| peak.max(self.now_bytes));
        self.uncounted_mapped_bytes =
            self.uncounted_mapped_bytes.max(reading.uncounted_mapped_bytes);
        self.add_to_timeline(at_ms);
    }

    /// Takes in a process's own high-water mark, which is a floor for the tree's.
    pub fn add_mark(&mut self, bytes: u64) {
        self.work_peak_bytes = self.work_peak_bytes.map(|peak| peak.max(bytes));
        self.add_mark_of_any_phase(bytes);
    }

    pub fn add_mark_of_any_phase(&mut self, bytes: u64) {
        self.largest_mark_bytes = self.largest_mark_bytes.max(bytes);
        if bytes > self.peak_bytes {
            (self.peak_bytes, self.peak_resident_bytes, self.method) =
                (bytes, bytes, Method::HighWaterMark);
        }
    }

    pub fn peak_since_load_bytes(&self) -> u64 {
        self.work_peak_bytes.unwrap_or(self.peak_bytes)
    }

    /// The mark of each process that is alive.
    pub fn live_marks(&mut self) -> Vec<(Pid, u64)> {
        self.tree
            .members()
            .into_iter()
            .filter_map(|pid| Some((pid, os::memory(pid)?.peak_bytes)))
            .collect()
    }

    /// Gives what follows a peak of its own, if the load's peak would hide it and the OS allows.
    /// It must come straight after a reading.
    pub fn end_load(&mut self) {
        let hides = self.peak_bytes > self.now_bytes + HIDING_BYTES;
        let members = self.tree.members();
        if hides && !members.is_empty() && members.into_iter().all(|pid| self.meter.reset_mark(pid))
        {
            self.work_peak_bytes = Some(self.now_bytes);
        }
    }

    fn add_to_timeline(&mut self, at_ms: u64) {
        self.timeline.push((at_ms, self.now_bytes));
        if self.timeline.len() > 2 * POINTS {
            self.interval_ms = self.interval_ms.max(at_ms / POINTS as u64 + 1);
            let intervals =
                self.timeline.chunk_by(|a, b| a.0 / self.interval_ms == b.0 / self.interval_ms);
            self.timeline = intervals
                .filter_map(|points| points.iter().max_by_key(|point| point.1).copied())
                .collect();
        }
    }

    pub fn write_into(&self, run: &mut Run) {
        let of_others = self.peak_resident_bytes.saturating_sub(self.largest_mark_bytes);
        run.peak_bytes = Some(self.peak_bytes).filter(|&bytes| bytes > 0);
        run.method = run.peak_bytes.map(|_| self.method);
        // A wrapper script and its like hold next to nothing.
        run.summed = of_others > (8 * MIB).max(self.peak_bytes / 50);
        run.work_peak_bytes = self.work_peak_bytes;
        run.uncounted_mapped_bytes = Some(self.uncounted_mapped_bytes).filter(|&bytes| bytes > 0);
        run.device = self.gpu.as_ref().and_then(GpuMeter::finish);
        run.timeline.clone_from(&self.timeline);
    }
}
