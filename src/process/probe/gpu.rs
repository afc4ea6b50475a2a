//! A process tree's memory on NVIDIA GPUs, from NVML, which is loaded only if the host has it.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;

use super::Pid;
use crate::archive::log::DeviceUse;
use crate::util::units::MIB;

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());

/// What a process opens to compute on a GPU: NVIDIA's, AMD's, and any under WSL.
const DEVICE_FILES: [&str; 3] = ["/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg"];
/// Less than any CUDA context takes.
const TELLING_RISE: u64 = 64 * MIB;
const READINGS_BETWEEN_LISTINGS: u32 = 10;

#[derive(Default)]
pub struct GpuMeter {
    /// Of all GPUs together, before the tree started.
    used_before: Option<u64>,
    rise_bytes: Option<u64>,
    peak_bytes: Option<u64>,
    in_use: bool,
    readings: u32,
}

/// What NVML says of all GPUs at one moment.
#[derive(Default)]
struct Survey {
    used_bytes: u64,
    /// `None` for a process whose memory it does not tell.
    processes: Vec<(Pid, Option<u64>)>,
}

pub fn is_readable() -> bool {
    NVML.is_some()
}

impl GpuMeter {
    pub fn start() -> Self {
        Self { used_before: survey().map(|survey| survey.used_bytes), ..Self::default() }
    }

    pub fn read(&mut self, members: &[Pid]) {
        if !self.in_use && self.readings.is_multiple_of(READINGS_BETWEEN_LISTINGS) {
            self.in_use = DEVICE_FILES.iter().any(|file| Path::new(file).exists())
                && members.iter().any(|&pid| has_a_gpu_open(pid));
        }
        self.readings += 1;
        let Some(Survey { used_bytes, processes }) = survey() else { return };
        let own: Vec<_> = processes
            .iter()
            .filter(|(pid, _)| members.contains(pid))
            .map(|(_, bytes)| *bytes)
            .collect();
        let rise = used_bytes.saturating_sub(self.used_before.unwrap_or(used_bytes));
        self.rise_bytes = self.rise_bytes.max(Some(rise));
        // In a container, NVML names processes by the host's numbers, which mean nothing here.
        let is_stranger = |(pid, _): &(Pid, _)| {
            !members.contains(pid) && Path::new(&format!("/proc/{pid}")).exists()
        };
        self.in_use |=
            !own.is_empty() || (rise > TELLING_RISE && !processes.iter().any(is_stranger));
        if !own.is_empty() {
            self.peak_bytes = self.peak_bytes.max(own.into_iter().sum());
        }
    }

    pub fn finish(&self) -> Option<DeviceUse> {
        match self.peak_bytes {
            Some(peak_bytes) => Some(DeviceUse::Read { peak_bytes }),
            None => self.in_use.then_some(DeviceUse::Unreadable {
                rise_bytes: self.rise_bytes.filter(|rise| *rise > 0),
            }),
        }
    }
}

fn survey() -> Option<Survey> {
    let (nvml, mut survey) = (NVML.as_ref()?, Survey::default());
    for device in
        (0..nvml.device_count().ok()?).filter_map(|index| nvml.device_by_index(index).ok())
    {
        survey.used_bytes += device.memory_info().map_or(0, |memory| memory.used);
        // A process that both computes and draws is in both lists, with the same memory.
        let lists = [device.running_compute_processes(), device.running_graphics_processes()];
        let by_pid: HashMap<_, _> =
            lists.into_iter().flatten().flatten().map(|it| (it.pid, it.used_gpu_memory)).collect();
        survey.processes.extend(by_pid.into_iter().map(|(pid, used)| match used {
            UsedGpuMemory::Used(bytes) => (pid as Pid, Some(bytes)),
            UsedGpuMemory::Unavailable => (pid as Pid, None),
        }));
    }
    Some(survey)
}

fn has_a_gpu_open(pid: Pid) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let mut targets = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
    targets.any(|target| DEVICE_FILES.iter().any(|file| target == Path::new(file)))
}

pub struct Card {
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// 89 for compute capability 8.9.
    pub capability: Option<i32>,
}

pub fn first_card() -> Option<Card> {
    let device = NVML.as_ref()?.device_by_index(0).ok()?;
    let memory = device.memory_info().ok()?;
    let capability = device.cuda_compute_capability().ok().map(|it| 10 * it.major + it.minor);
    Some(Card { total_bytes: memory.total, free_bytes: memory.free, capability })
}
