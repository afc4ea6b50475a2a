//! What a workload costs in memory. An engine says what it does, as a ledger of buffers or as a
//! graph of MLX's, and this turns that into a `Trace`.

pub mod ledger;
pub mod limits;
pub mod machine;
pub mod mlx;
mod peak;
pub mod search;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::archive::trace::Trace;

/// What is asked of an arm.
#[derive(Clone, Copy, Serialize)]
pub struct Workload {
    /// The prompt's length.
    pub tokens: usize,
    /// The tokens to decode.
    pub generate: usize,
    /// The tokens that the cache holds from earlier turns.
    pub cached: usize,
    /// How many such requests are in flight together.
    pub concurrency: usize,
}

/// The engines make their caches in multiples of this many tokens.
pub const CACHE_STRIDE: usize = 256;

impl Workload {
    /// What a cache must have room for, over all the requests.
    pub fn cache_tokens(self) -> usize {
        self.concurrency
            * (self.cached + self.tokens + self.generate).next_multiple_of(CACHE_STRIDE)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    #[serde(alias = "CPU")]
    Cpu,
    #[serde(alias = "Metal")]
    Metal,
    #[serde(alias = "CUDA")]
    #[value(skip)]
    Cuda,
}

/// Traces one arm on one model's shapes alone, for one workload after another.
pub type DryRuns<'a> = Box<dyn FnMut(Workload) -> Result<Trace> + 'a>;

impl Device {
    /// As an engine's facts have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "CPU",
            Self::Metal => "Metal",
            Self::Cuda => "CUDA",
        }
    }

    /// The one whose memory holds a trace's buffers. PyTorch calls Metal MPS.
    pub fn of(trace: &Trace) -> Self {
        match trace.engine.device.as_str() {
            "Metal" | "MPS" => Self::Metal,
            _ if trace.is_apart_from_the_host() => Self::Cuda,
            _ => Self::Cpu,
        }
    }
}
