//! The kernels that a model needs. An engine knows no model family.

pub mod cpu;
mod kind;
pub mod mlx;
pub mod routing;

use std::ops::Range;

use anyhow::Result;

pub use crate::archive::builtin::{EngineKind, Scores};
pub use crate::archive::protocol::EngineFacts;
use crate::model::encoding::Dtype;
use crate::model::network::{AttentionShape, DeltaShape, Mlp, Routing, SsdShape};
use crate::model::rotary::Rotary;
use crate::model::stored::{Floats, StoredMatrix, StoredVector};
pub use crate::trace::Device;
use crate::trace::ledger::{Label, Ledger};
pub(crate) use kind::with_engine;
use routing::Routes;

/// All zero in a dry run, whose ledger is read afterwards.
#[derive(Default)]
pub struct AllocatorReading {
    pub peak_bytes: u64,
    pub active_bytes: u64,
    /// Freed buffers that the allocator keeps, if it keeps any.
    pub cache_bytes: Option<u64>,
}

#[derive(Clone, Copy)]
pub enum Gate {
    Silu,
    Sigmoid,
}

/// The tokens that attend: their queries, keys and values, and the position of the first.
pub struct AttentionInput<E: Engine> {
    pub q: E::Tensor,
    pub k: E::Tensor,
    pub v: E::Tensor,
    pub position: usize,
    pub scores: Scores,
}

pub struct Attended<E: Engine> {
    pub y: E::Tensor,
    /// The size of the buffer that held every score, if there was one.
    pub held_scores: Option<usize>,
}

/// A scan's arguments for `batch` sequences of `tokens` tokens, stacked along the rows.
pub struct ScanInput<'a, E: Engine> {
    pub batch: usize,
    pub tokens: usize,
    /// [batch · tokens, channels]: x, B and C for SSD, and q, k and v for gated delta.
    pub channels: E::Tensor,
    /// [batch · tokens, heads], before its bias and softplus.
    pub dt: E::Tensor,
    pub dt_bias: &'a E::Vector,
    pub a_log: &'a E::Vector,
    pub rule: ScanRule<'a, E>,
}

/// How a token changes the state. In both, the state first decays by exp(-dt · exp(`a_log`)).
pub enum ScanRule<'a, E: Engine> {
    Ssd {
        shape: SsdShape,
        d: &'a E::Vector,
    },
    Delta {
        shape: DeltaShape,
        /// [batch · tokens, value heads], before its sigmoid.
        beta: E::Tensor,
    },
}

/// Added to the sum of squares when gated delta normalises q and k.
pub const L2_NORM_EPS: f32 = 1e-6;

impl<E: Engine> ScanRule<'_, E> {
    fn dt_limit(&self) -> (f32, f32) {
        match self {
            Self::Ssd { shape, .. } => shape.dt_limit,
            Self::Delta { .. } => (0.0, f32::INFINITY),
        }
    }

    /// The width of the output.
    pub fn inner(&self) -> usize {
        match self {
            Self::Ssd { shape, .. } => shape.inner(),
            Self::Delta { shape, .. } => shape.inner(),
        }
    }
}

/// Results may be lazy: only `evaluate`, `evaluate_scan` and `to_host` must compute anything.
/// An argument taken by value may be overwritten or freed.
pub trait Engine: Sized {
    /// Activations or state: [rows, cols].
    type Tensor;
    /// A weight matrix [outputs, inputs], or one for each expert, in its stored precision.
    type Matrix;
    type Vector;
    /// One attention layer's keys and values.
    type KvCache;
    /// A scan in progress: its inputs and the outputs so far.
    type Scan;

    fn facts(&self) -> Result<EngineFacts>;
    fn allocator(&self) -> Result<AllocatorReading>;
    fn reset_allocator_peak(&self) -> Result<()>;

    /// Present in a dry run, where tensors have shapes and no values.
    fn ledger(&self) -> Option<&Ledger>;

    /// The steps to run of a loop of `count`, in which no step holds more than a later one of its
    /// size. A dry run needs only the `last` few.
    fn steps(&self, count: usize, last: usize) -> Range<usize> {
        if self.ledger().is_some() { count.saturating_sub(last)..count } else { 0..count }
    }

    /// Has SIGTERM first release whatever would outlast a process that is killed.
    fn release_on_termination(&self) -> Result<()> {
        Ok(())
    }

    /// Says to which layer the buffers that follow belong.
    fn enter_layer(&self, layer: Option<usize>) {
        if let Some(ledger) = self.ledger() {
            ledger.enter_layer(layer);
        }
    }

    /// Reads the matrix now, into the memory where it will stay.
    fn load_matrix(&self, stored: &StoredMatrix) -> Result<Self::Matrix>;
    fn load_vector(&self, stored: &StoredVector) -> Result<Self::Vector>;
    fn vector(&self, values: Floats) -> Result<Self::Vector>;
    fn widen(&self, vector: &Self::Vector) -> Result<Vec<f32>>;

    fn tensor(&self, values: Vec<f32>, cols: usize, dtype: Dtype) -> Result<Self::Tensor>;
    /// In f32.
    fn zeros(&self, label: Label, rows: usize, cols: usize) -> Result<Self::Tensor>;
    fn rows(&self, x: &Self::Tensor) -> usize;
    fn to_host(&self, x: &Self::Tensor) -> Result<Vec<f32>>;
    /// `to_host`, without a copy where the tensor is on the host already.
    fn move_to_host(&self, x: Self::Tensor) -> Result<Vec<f32>> {
        self.to_host(&x)
    }
    fn evaluate(&self, tensors: &[&Self::Tensor]) -> Result<()>;

    /// The rows `ids` of `table`, times `scale`.
    fn embed(
        &self,
        table: &Self::Matrix,
        ids: &[u32],
        scale: f32,
        in_f32: bool,
    ) -> Result<Self::Tensor>;
    fn last_row(&self, x: Self::Tensor) -> Result<Self::Tensor>;
    /// x + scale · y
    fn add(&self, x: Self::Tensor, y: Self::Tensor, scale: f32) -> Result<Self::Tensor>;
    fn rms_norm(&self, x: &Self::Tensor, gain: &Self::Vector, eps: f32) -> Result<Self::Tensor>;
    /// The RMS norm of each `width` columns. `gain` is as wide as one such group or as `x`.
    fn norm_groups(
        &self,
        x: Self::Tensor,
        gain: &Self::Vector,
        width: usize,
        eps: f32,
    ) -> Result<Self::Tensor>;
    /// x · kind(gate). `gate` is as wide as `x`, or one column.
    fn gate(&self, x: Self::Tensor, gate: Self::Tensor, kind: Gate) -> Result<Self::Tensor>;
    /// x · kind(input · weightᵀ).
    fn gate_by_projection(
        &self,
        x: Self::Tensor,
        input: Self::Tensor,
        weight: &Self::Matrix,
        kind: Gate,
    ) -> Result<Self::Tensor> {
        let gate = self.linear(&input, weight, Label::GATE.name)?;
        drop(input);
        self.gate(x, gate, kind)
    }
    /// Turns each head of `x`, whose first row is at `position`.
    fn rotate(
        &self,
        x: Self::Tensor,
        rotary: &Rotary,
        head_size: usize,
        position: usize,
    ) -> Result<Self::Tensor>;

    /// x · weightᵀ, which a ledger knows as `name`.
    fn linear(
        &self,
        x: &Self::Tensor,
        weight: &Self::Matrix,
        name: &'static str,
    ) -> Result<Self::Tensor>;
    fn mlp(&self, x: Self::Tensor, mlp: &Mlp<Self::Matrix>) -> Result<Self::Tensor>;
    /// Each token's experts, chosen from router logits in f32.
    fn route(
        &self,
        x: &Self::Tensor,
        router: &Self::Matrix,
        bias: Option<&Self::Vector>,
        routing: Routing,
    ) -> Result<Routes>;
    /// Each token's weighted sum over its experts.
    fn experts(
        &self,
        x: &Self::Tensor,
        mlps: &Mlp<Self::Matrix>,
        routes: &Routes,
    ) -> Result<Self::Tensor>;

    /// silu of the causal depthwise convolution. `weight` is [channels, kernel], and `history`
    /// carries the last kernel - 1 rows of input.
    fn conv(
        &self,
        x: Self::Tensor,
        history: &mut Self::Tensor,
        weight: &Self::Vector,
        bias: Option<&Self::Vector>,
    ) -> Result<Self::Tensor>;

    fn kv_cache(&self, shape: AttentionShape, capacity: usize) -> Result<Self::KvCache>;
    /// Writes the keys and values into the cache, and attends causally.
    fn attend(
        &self,
        input: AttentionInput<Self>,
        cache: &mut Self::KvCache,
    ) -> Result<Attended<Self>>;

    /// No block will be longer than `block_length`.
    fn begin_scan(&self, input: ScanInput<Self>, block_length: usize) -> Result<Self::Scan>;
    /// Computes the next `tokens` of every sequence as one block, holding a square matrix for
    /// every head at once. `state` is f32 [batch · heads · state or key size, head or value size].
    fn scan_block(
        &self,
        scan: &mut Self::Scan,
        tokens: Range<usize>,
        state: &mut Self::Tensor,
    ) -> Result<()>;
    fn evaluate_scan(&self, scan: &Self::Scan, state: &Self::Tensor) -> Result<()>;
    /// y: [batch · tokens, the rule's inner width].
    fn end_scan(&self, scan: Self::Scan) -> Result<Self::Tensor>;
}
