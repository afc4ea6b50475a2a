//! One line of `samples.jsonl`.

use serde::{Deserialize, Serialize};

use super::builtin::Dtype;
use super::key::Slot;
use super::log::Run;
use super::protocol::{EngineFacts, Line, PeakBlock, Phase, TopTwo};
use super::serving::TokenChoice;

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
    /// Whether something went wrong, other than that it did not fit.
    pub fn is_a_fault(self) -> bool {
        matches!(self, Self::Failed | Self::Unattributed | Self::TimedOut)
    }

    /// As prose has it.
    pub fn words(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Unattributed => "unattributed",
            Self::TimedOut => "timed out",
            Self::OverBudget => "over budget",
            Self::Rejected => "rejected",
            Self::Pending => "pending",
            Self::Ok => "ok",
            Self::NotAdmitted => "not admitted",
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
    /// The runs at other lengths that admission made first, to decide about this one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub probes: Vec<Probe>,
    /// Absent, like `run`, for a sample that was not started.
    pub log_sha256: Option<String>,
    #[serde(flatten)]
    pub measured: Measured,
    pub run: Option<Run>,
}

/// It enters no median.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub tokens: usize,
    pub status: Status,
    pub process_peak_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Measured {
    pub process_peak_bytes: Option<u64>,
    pub allocator_peak_bytes: Option<u64>,
    pub device_peak_bytes: Option<u64>,
    pub weights_bytes: Option<u64>,
    pub prefill_seconds: Option<f64>,
    /// The arm's own count of the prompt's tokens.
    pub counted_tokens: Option<usize>,
    pub cached_tokens: Option<usize>,
    /// A server's own count, and its time for them.
    pub decoded_tokens: Option<usize>,
    pub decode_seconds: Option<f64>,
    pub output_kind: Option<OutputKind>,
    pub output_sha256: Option<String>,
    pub logits_sha256: Option<String>,
    pub generated: Vec<u32>,
    pub top_two: Vec<TopTwo>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub choices: Vec<TokenChoice>,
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
            probes: Vec::new(),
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

    /// The tokens that it really decoded, where it says.
    pub fn decoded(&self) -> Option<usize> {
        self.decoded_tokens.or(Some(self.generated.len()).filter(|&count| count > 0))
    }
}
