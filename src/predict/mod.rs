//! What a workload costs in memory. An engine says what it does, as a ledger of buffers or as a
//! graph of MLX's, and this turns that into a `Trace`.

pub mod exported;
pub mod ledger;
mod peak;
pub mod primitive;
pub mod replay;
pub mod search;
mod strides;

use anyhow::Result;
use serde::Serialize;

use crate::archive::trace::Trace;

/// What is asked of an arm.
#[derive(Clone, Copy, Serialize)]
pub struct Workload {
    /// The prompt's length.
    pub tokens: usize,
    /// The tokens to decode.
    pub generate: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Device {
    Cpu,
    Metal,
}

/// Traces one arm on one model's shapes alone, for one workload after another.
pub type DryRuns<'a> = Box<dyn FnMut(Workload) -> Result<Trace> + 'a>;

impl Device {
    /// As an engine's facts have it.
    pub fn name(self) -> &'static str {
        if self == Self::Metal { "Metal" } else { "CPU" }
    }
}
