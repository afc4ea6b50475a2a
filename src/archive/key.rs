//! What tells one cell from another, and one sample from another.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::util::units;

/// The value that an arm runs with on each axis but the prompt's length. Each is a number, a
/// string or a boolean.
pub type Parameters = BTreeMap<String, Value>;

/// The parameters that the driver itself acts on. Any other only fills a placeholder.
pub const CONCURRENCY: &str = "concurrency";
pub const GENERATE: &str = "generate";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CellKey {
    pub arm: String,
    pub tokens: usize,
    /// The name of a real prompt. Memory cells have none.
    pub prompt: Option<String>,
    #[serde(default)]
    pub parameters: Parameters,
}

/// One sample's place in a sweep.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slot {
    #[serde(flatten)]
    pub cell: CellKey,
    /// From 1.
    pub rep: usize,
}

/// A parameter's value as it would be typed.
pub fn typed(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// `server`, or `server (step=512)`.
pub fn arm_label(name: &str, parameters: &Parameters) -> String {
    if parameters.is_empty() {
        return name.into();
    }
    let settings: Vec<_> =
        parameters.iter().map(|(name, value)| format!("{name}={}", typed(value))).collect();
    format!("{name} ({})", settings.join(", "))
}

impl CellKey {
    pub fn arm_label(&self) -> String {
        arm_label(&self.arm, &self.parameters)
    }
}

/// `arm at 1,519 tokens`, or `arm on the prompt "name"`.
impl fmt::Display for CellKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.prompt {
            Some(prompt) => write!(out, "{} on the prompt \"{prompt}\"", self.arm_label()),
            None => write!(out, "{} at {}", self.arm_label(), units::tokens(self.tokens)),
        }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}, repetition {}", self.cell, self.rep)
    }
}
