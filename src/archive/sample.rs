//! One line of `samples.jsonl`.

use serde::{Deserialize, Serialize};

use super::log::Run;
use super::plan::Slot;
use crate::checkpoint::encoding::Dtype;
use crate::engine::EngineFacts;
use crate::model::PeakBlock;
use crate::worker::protocol::{Line, Phase, TopTwo};

/// A cell has the first of these that any of its samples has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Failed,
    Unattributed,
    TimedOut,
    OverBudget,
    Rejected,
    Pending,
    Ok,
    NotAdmitted,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Unattributed => "unattributed",
            Self::TimedOut => "timed_out",
            Self::OverBudget => "over_budget",
            Self::Rejected => "rejected",
            Self::Pending => "pending",
            Self::Ok => "ok",
            Self::NotAdmitted => "not_admitted",
        }
    }
}

/// What `output_sha256` is the hash of. Only like kinds are compared.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputKind {
    TokenIds,
    Stdout,
    CompletionText,
    ChatText,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    #[serde(flatten)]
    pub slot: Slot,
    pub status: Status,
    pub reason: Option<String>,
    /// What admission expected.
    pub predicted_bytes: Option<u64>,
    /// Absent, like `run`, for a sample that was not started.
    pub log_sha256: Option<String>,
    #[serde(flatten)]
    pub measured: Measured,
    pub run: Option<Run>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Measured {
    pub process_peak_bytes: Option<u64>,
    pub allocator_peak_bytes: Option<u64>,
    pub weights_bytes: Option<u64>,
    pub prefill_seconds: Option<f64>,
    /// The arm's own count of the prompt's tokens.
    pub counted_tokens: Option<usize>,
    pub cached_tokens: Option<usize>,
    pub output_kind: Option<OutputKind>,
    pub output_sha256: Option<String>,
    pub logits_sha256: Option<String>,
    pub generated: Vec<u32>,
    pub top_two: Vec<TopTwo>,
    /// The start of an output that is text.
    pub text: Option<String>,
    pub dtype: Option<Dtype>,
    pub engine: Option<EngineFacts>,
    pub peak_block: Option<PeakBlock>,
    pub phases: Vec<Phase>,
    pub markers: Vec<Line>,
}

impl Sample {
    pub fn not_admitted(slot: Slot, reason: String, predicted_bytes: Option<u64>) -> Self {
        Self {
            slot,
            status: Status::NotAdmitted,
            reason: Some(reason),
            predicted_bytes,
            log_sha256: None,
            measured: Measured::default(),
            run: None,
        }
    }
}

impl Measured {
    pub fn phase(&self, name: &str) -> Option<&Phase> {
        self.phases.iter().find(|phase| phase.name == name)
    }

    pub fn loaded_bytes(&self) -> Option<u64> {
        self.phase("load")?.process_bytes
    }
}
