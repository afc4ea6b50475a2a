//! A built-in arm's settings, as they are stored and as the engines take them.

use serde::{Deserialize, Serialize};
use strum::{VariantArray, VariantNames};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Builtin {
    #[serde(flatten)]
    pub strategy: Strategy,
    pub engine: EngineKind,
    pub dtype: Dtype,
    pub cache_limit_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Strategy {
    pub arm: ArmKind,
    pub chunk_size: Option<usize>,
    pub window: Option<usize>,
    /// Where these are absent, they have their defaults, and their markers are not owed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scores: Option<Scores>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logits: Option<Logits>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, VariantArray, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum ArmKind {
    /// The whole prompt as one block of the scan. With no scan, attention holds its scores.
    Quadratic,
    /// One chunk at a time, each evaluated before the next is built.
    Chunked,
    /// Chunked, with the whole model fed one window at a time.
    Streamed,
    /// Chunked without the evaluation between chunks, on MLX only.
    ChunkedLazy,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, VariantArray, VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Scores {
    /// All at once, as [heads, L, L].
    Held,
    #[default]
    Tiled,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, VariantArray, VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Logits {
    /// Of every position that is fed at once.
    All,
    #[default]
    Last,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, VariantArray, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum EngineKind {
    Cpu,
    Mlx,
}

/// The type of the activations, from the finest to the coarsest.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    VariantArray,
    VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Dtype {
    #[default]
    F32,
    F16,
    Bf16,
}
