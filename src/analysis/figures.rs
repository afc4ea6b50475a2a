//! The figures of a cell. Each is one row of `ALL`, from which the summary, the CSV, the tables,
//! the plots, the growth laws and `compare` all take it.

use super::phases::WorkPeak;
use crate::archive::plan::ArmPlan;
use crate::archive::sample::Sample;
use crate::util::units;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Bytes,
    Seconds,
    Tokens,
    TokensPerSecond,
}

/// The table of a report that has the figure as a column.
#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    Memory,
    Details,
    Nowhere,
}

pub struct Figure {
    /// Its field in a cell of `summary.json`.
    pub key: &'static str,
    /// Its name in tables, plots and sentences.
    pub label: &'static str,
    pub unit: Unit,
    pub read: fn(&Sample, &ArmPlan) -> Option<f64>,
    /// Why a measured cell may lack it. `None` where that needs no remark.
    pub absent: Option<&'static str>,
    pub placement: Placement,
    /// Its `figure` in a growth law, if it gets one.
    pub growth: Option<&'static str>,
    /// The file of a plain plot of it against the prompt's length.
    pub plot: Option<&'static str>,
    /// Its name in the sentences of `compare --fail-above`, if the gate checks it.
    pub gated: Option<&'static str>,
    /// Whether it is only a bound where the load's peak hides the work's.
    pub is_of_the_work: bool,
}

const UNREPORTED: Option<&str> = Some("the arm does not report it");
const DETAIL: Figure = Figure {
    key: "",
    label: "",
    unit: Unit::Bytes,
    read: |_, _| None,
    absent: None,
    placement: Placement::Details,
    growth: None,
    plot: None,
    gated: None,
    is_of_the_work: false,
};

pub const PROCESS_PEAK: Figure = Figure {
    key: "process_peak_bytes",
    label: "process peak",
    read: |sample, _| bytes(sample.measured.process_peak_bytes),
    placement: Placement::Memory,
    ..DETAIL
};

/// The process peak without the load and the exit, where the arm tells those apart.
pub const WORK_PEAK: Figure = Figure {
    key: "work_peak_bytes",
    label: "peak of the work",
    read: |sample, arm| Some(WorkPeak::of(sample, arm)?.bytes as f64),
    placement: Placement::Nowhere,
    growth: Some("process_peak"),
    is_of_the_work: true,
    ..DETAIL
};

pub const ALLOCATOR_PEAK: Figure = Figure {
    key: "allocator_peak_bytes",
    label: "allocator peak",
    read: |sample, _| bytes(sample.measured.allocator_peak_bytes),
    absent: UNREPORTED,
    placement: Placement::Memory,
    growth: Some("allocator_peak"),
    ..DETAIL
};

pub const DEVICE_PEAK: Figure = Figure {
    key: "device_peak_bytes",
    label: "GPU peak",
    read: |sample, _| bytes(sample.measured.device_peak_bytes),
    placement: Placement::Memory,
    growth: Some("device_peak"),
    plot: Some("device-peak.svg"),
    gated: Some("GPU peak"),
    ..DETAIL
};

/// Above the weights for a built-in arm, and above its memory after load for any other.
pub const ABOVE: Figure = Figure {
    key: "above_bytes",
    label: "memory above the weights",
    read: |sample, arm| {
        let measured = &sample.measured;
        let floor =
            if arm.loads_only_weights() { measured.weights_bytes } else { measured.loaded_bytes() };
        Some(WorkPeak::of(sample, arm)?.bytes.saturating_sub(floor?) as f64)
    },
    absent: Some("the arm does not report its memory after load"),
    placement: Placement::Nowhere,
    gated: Some("memory"),
    is_of_the_work: true,
    ..DETAIL
};

pub const LOADED: Figure = Figure {
    key: "loaded_bytes",
    label: "after load",
    read: |sample, _| bytes(sample.measured.loaded_bytes()),
    gated: Some("memory after load"),
    ..DETAIL
};

pub const LOAD_PEAK: Figure = Figure {
    key: "load_peak_bytes",
    label: "peak in load",
    read: |sample, _| bytes(sample.measured.phase("load")?.process_peak_bytes),
    gated: Some("the load's peak"),
    ..DETAIL
};

pub const PREFILL_SPEED: Figure = Figure {
    key: "prefill_tokens_per_second",
    label: "prefill tokens/s",
    unit: Unit::TokensPerSecond,
    read: |sample, _| {
        let counted = sample.measured.counted_tokens.filter(|&count| count > 0);
        rate(counted.unwrap_or(sample.slot.cell.tokens), sample.measured.prefill_seconds)
    },
    plot: Some("speed.svg"),
    ..DETAIL
};

pub const DECODED: Figure = Figure {
    key: "decoded_tokens",
    label: "decoded",
    unit: Unit::Tokens,
    read: |sample, _| Some(sample.measured.decoded()? as f64),
    ..DETAIL
};

pub static ALL: [Figure; 13] = [
    PROCESS_PEAK,
    ALLOCATOR_PEAK,
    DEVICE_PEAK,
    ABOVE,
    LOADED,
    LOAD_PEAK,
    Figure {
        key: "settled_bytes",
        label: "after settling",
        read: |sample, _| bytes(sample.run.as_ref()?.serving.as_ref()?.settled_bytes),
        ..DETAIL
    },
    Figure {
        key: "buffer_cache_bytes",
        label: "buffer cache after prefill",
        read: |sample, _| bytes(sample.measured.phase("prefill")?.allocator_cache_bytes),
        ..DETAIL
    },
    Figure {
        key: "prefill_seconds",
        label: "prefill seconds",
        unit: Unit::Seconds,
        read: |sample, _| sample.measured.prefill_seconds,
        absent: UNREPORTED,
        placement: Placement::Nowhere,
        ..DETAIL
    },
    PREFILL_SPEED,
    DECODED,
    Figure {
        key: "decode_tokens_per_second",
        label: "decode tokens/s",
        unit: Unit::TokensPerSecond,
        read: |sample, _| {
            let (measured, decoded) = (&sample.measured, sample.measured.decoded()?);
            // A worker's first token comes from the prefill. A server's time covers them all.
            let of_worker = || rate(decoded.checked_sub(1)?, measured.phase("decode")?.seconds);
            rate(decoded, measured.decode_seconds).or_else(of_worker)
        },
        ..DETAIL
    },
    WORK_PEAK,
];

fn bytes(count: Option<u64>) -> Option<f64> {
    count.map(|count| count as f64)
}

fn rate(tokens: usize, seconds: Option<f64>) -> Option<f64> {
    seconds.filter(|&seconds| seconds > 0.0 && tokens > 0).map(|seconds| tokens as f64 / seconds)
}

impl Unit {
    pub fn is_whole(self) -> bool {
        matches!(self, Self::Bytes | Self::Tokens)
    }

    pub fn show(self, value: f64) -> String {
        match self {
            Self::Bytes => units::signed_size(value),
            Self::Seconds => format!("{value:.3}"),
            Self::TokensPerSecond if value < 100.0 => format!("{value:.1}"),
            Self::Tokens | Self::TokensPerSecond => units::count(value.round() as usize),
        }
    }
}
