//! What is wrong with a peak's largest buffer, and the change that would shrink it.

use serde::Serialize;

use super::spec::Spec;
use crate::archive::builtin::Logits;

/// A step below this costs more time than its memory is worth.
const SHORTEST_STEP: usize = 64;
pub const FUSED_ATTENTION: &str = "fused attention";
pub const CHUNKED_SCAN: &str = "a chunked scan";

/// The largest buffer at a peak.
pub struct Symptom {
    /// The prompt's length.
    pub tokens: usize,
    /// The buffer's name and line, in lower case.
    pub place: String,
    pub is_square: bool,
    /// Whether it holds the logits of several positions.
    pub is_logits: bool,
}

/// A change that would shrink it, and the arm that tests the change.
#[derive(Serialize)]
pub struct Remedy {
    pub change: &'static str,
    /// Absent for a user's own program.
    pub arm: Option<String>,
}

impl Remedy {
    pub fn new(change: &'static str, arm: Spec) -> Option<Self> {
        Some(Self { change, arm: Some(arm.to_string()) })
    }
}

impl Symptom {
    pub fn is_attention_scores(&self) -> bool {
        let is_attention = ["attention", "attn"].iter().any(|it| self.place.contains(it));
        self.is_square && is_attention && !self.place.contains("linear_attn")
    }

    pub fn fewer_logits(&self, spec: &Spec, logits: Option<Logits>) -> Option<Remedy> {
        if !self.is_logits || logits != Some(Logits::All) {
            return None;
        }
        Remedy::new("logits for the last position alone", spec.with("logits", "last"))
    }

    /// A quarter of the `step` that the option `key` has now.
    pub fn smaller_step(&self, spec: &Spec, key: &str, step: usize) -> Option<Remedy> {
        let step = step.min(self.tokens).next_power_of_two() / 4;
        Remedy::new("a smaller step", spec.with(key, step)).filter(|_| step >= SHORTEST_STEP)
    }
}
