//! The machine, and how busy it is.

use std::time::Instant;

use sysinfo::{
    CpuRefreshKind, MINIMUM_CPU_UPDATE_INTERVAL, MemoryRefreshKind, RefreshKind, System,
};

use super::os;
use crate::archive::log::HostLoad;
use crate::archive::manifest::Host;

fn system() -> System {
    let cpu = CpuRefreshKind::nothing().with_cpu_usage();
    System::new_with_specifics(
        RefreshKind::nothing().with_cpu(cpu).with_memory(MemoryRefreshKind::everything()),
    )
}

pub fn describe() -> Host {
    let system = system();
    Host {
        os: std::env::consts::OS.into(),
        os_version: System::long_os_version().unwrap_or_default(),
        architecture: std::env::consts::ARCH.into(),
        chip: system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim()).into(),
        cores: cores(),
        memory_bytes: system.total_memory(),
        swap_used_bytes: system.used_swap(),
    }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The memory that a new process could have now, inside any container's limit.
pub fn available_bytes() -> u64 {
    os::available_bytes(&system())
}

pub struct LoadMeter {
    system: System,
    started: Instant,
    load_average: f64,
    swap_traffic: Option<u64>,
    was_under_pressure: bool,
}

impl LoadMeter {
    pub fn start() -> Self {
        let (system, load_average) = (system(), System::load_average().one);
        let (started, swap_traffic) = (Instant::now(), os::swap_traffic());
        Self { system, started, load_average, swap_traffic, was_under_pressure: false }
    }

    /// Called while the sample runs, since the pressure falls as soon as the sample exits.
    pub fn note_pressure(&mut self, is_under_pressure: bool) {
        self.was_under_pressure |= is_under_pressure;
    }

    /// `cpu_seconds` is the sample's own use of the processors.
    pub fn finish(mut self, cpu_seconds: f64) -> HostLoad {
        let (elapsed, swap_before) = (self.started.elapsed(), self.system.used_swap());
        self.system.refresh_memory();
        let other_cores = (elapsed > MINIMUM_CPU_UPDATE_INTERVAL).then(|| {
            self.system.refresh_cpu_usage();
            let busy =
                f64::from(self.system.global_cpu_usage()) / 100.0 * self.system.cpus().len() as f64;
            ((busy - cpu_seconds / elapsed.as_secs_f64()).max(0.0) * 100.0).round() / 100.0
        });
        let swapped = self.system.used_swap() > swap_before
            || os::swap_traffic() != self.swap_traffic
            || self.was_under_pressure;
        HostLoad { load_average: self.load_average, other_cores, swapped }
    }
}

#[test]
fn pressure_during_a_sample_counts_after_it_has_passed() {
    let mut meter = LoadMeter::start();
    [false, true, false].into_iter().for_each(|pressure| meter.note_pressure(pressure));
    assert!(meter.finish(0.0).swapped);
}
