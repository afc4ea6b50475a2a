//! The kernels that a model needs. An engine knows no model family.

pub mod cpu;
#[cfg(feature = "mlx")]
pub mod mlx;

use std::ops::Range;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::checkpoint::architecture::{AttentionShape, Mlp, ScanShape};
use crate::checkpoint::encoding::Dtype;
use crate::checkpoint::stored::{Floats, StoredMatrix};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum EngineKind {
    Cpu,
    Mlx,
}

impl Default for EngineKind {
    fn default() -> Self {
        if cfg!(feature = "mlx") { Self::Mlx } else { Self::Cpu }
    }
}

impl EngineKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Mlx => "mlx",
        }
    }

    /// The type of the activations, given `--dtype` and the checkpoint's.
    pub fn activations(self, asked: Option<Dtype>, stored: Dtype) -> Result<Dtype> {
        match (self, asked) {
            (Self::Mlx, _) => Ok(asked.unwrap_or(stored)),
            (Self::Cpu, None | Some(Dtype::F32)) => Ok(Dtype::F32),
            (Self::Cpu, Some(other)) => anyhow::bail!(
                "the cpu engine computes in f32 only: drop --dtype {}, or use --engine mlx",
                other.name()
            ),
        }
    }

    /// Fails where this build lacks the engine.
    pub fn facts(self) -> Result<EngineFacts> {
        match self {
            Self::Cpu => cpu::Cpu::new()?.facts(),
            #[cfg(feature = "mlx")]
            Self::Mlx => mlx::Mlx::unconfigured()?.facts(),
            #[cfg(not(feature = "mlx"))]
            Self::Mlx => anyhow::bail!(NO_MLX),
        }
    }
}

#[cfg(not(feature = "mlx"))]
pub const NO_MLX: &str = "this build has no mlx engine: on a Mac, build with `--features mlx` (it \
    needs CMake and Xcode's Metal toolchain); on Linux, run cargo through scripts/with-mlx";

/// Evaluates `$body`, a `Result`, with `$engine` bound to a new engine of `$kind`.
macro_rules! with_engine {
    ($kind:expr, $dtype:expr, $cache_limit:expr, $engine:ident => $body:expr) => {
        match $kind {
            $crate::engine::EngineKind::Cpu => {
                $crate::engine::cpu::Cpu::new().and_then(|$engine| $body)
            }
            #[cfg(feature = "mlx")]
            $crate::engine::EngineKind::Mlx => {
                $crate::engine::mlx::Mlx::new($dtype, $cache_limit).and_then(|$engine| $body)
            }
            #[cfg(not(feature = "mlx"))]
            $crate::engine::EngineKind::Mlx => {
                let _: (_, Option<u64>) = ($dtype, $cache_limit);
                Err(anyhow::anyhow!($crate::engine::NO_MLX))
            }
        }
    };
}
pub(crate) use with_engine;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EngineFacts {
    pub name: String,
    pub version: String,
    pub device: String,
    pub memory_limit_bytes: Option<u64>,
    pub cache_limit_bytes: Option<u64>,
    /// Metal's recommended working set.
    pub working_set_bytes: Option<u64>,
}

pub struct AllocatorReading {
    pub peak_bytes: u64,
    pub active_bytes: u64,
    /// Freed buffers that the allocator keeps, if it keeps any.
    pub cache_bytes: Option<u64>,
}

/// The scan's arguments for `batch` sequences of `tokens` tokens, stacked along the rows.
pub struct ScanInput<'a, E: Engine> {
    pub shape: ScanShape,
    pub batch: usize,
    pub tokens: usize,
    /// [batch · tokens, channels]: x, then B, then C.
    pub xbc: E::Tensor,
    /// [batch · tokens, heads], before its bias, softplus and clamp.
    pub dt: E::Tensor,
    pub dt_bias: &'a E::Vector,
    pub a_log: &'a E::Vector,
    pub d: &'a E::Vector,
}

/// One token's visit to one expert.
#[derive(Clone, Copy)]
pub struct Route {
    pub expert: u32,
    pub token: u32,
    pub weight: f32,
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
    type Keys;
    /// A scan in progress: its inputs and the outputs so far.
    type Scan;

    fn facts(&self) -> Result<EngineFacts>;
    fn allocator(&self) -> Result<AllocatorReading>;
    fn reset_allocator_peak(&self) -> Result<()>;

    /// Reads the matrix now, into the memory where it will stay.
    fn load_matrix(&self, stored: &StoredMatrix) -> Result<Self::Matrix>;
    fn load_vector(&self, values: Floats) -> Result<Self::Vector>;
    fn widen(&self, vector: &Self::Vector) -> Result<Vec<f32>>;

    fn tensor(&self, values: Vec<f32>, cols: usize, dtype: Dtype) -> Result<Self::Tensor>;
    fn to_host(&self, x: &Self::Tensor) -> Result<Vec<f32>>;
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
    /// The RMS norm of x · silu(gate), over each of `groups` ranges of columns.
    fn gated_norm(
        &self,
        x: Self::Tensor,
        gate: Self::Tensor,
        gain: &Self::Vector,
        groups: usize,
        eps: f32,
    ) -> Result<Self::Tensor>;

    /// x · weightᵀ
    fn linear(&self, x: &Self::Tensor, weight: &Self::Matrix) -> Result<Self::Tensor>;
    /// x · weightᵀ in f32, on the host.
    fn linear_to_host(&self, x: &Self::Tensor, weight: &Self::Matrix) -> Result<Vec<f32>> {
        self.to_host(&self.linear(x, weight)?)
    }
    fn mlp(&self, x: &Self::Tensor, mlp: &Mlp<Self::Matrix>) -> Result<Self::Tensor>;
    /// Each token's weighted sum over its experts. `routes` is sorted by expert, and every token
    /// has the same number.
    fn experts(
        &self,
        x: &Self::Tensor,
        mlps: &Mlp<Self::Matrix>,
        routes: &[Route],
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

    fn new_keys(&self, shape: AttentionShape, capacity: usize) -> Result<Self::Keys>;
    /// Appends `k` and `v`, and attends causally without holding [heads, L, L] scores.
    fn attend(
        &self,
        q: Self::Tensor,
        k: Self::Tensor,
        v: Self::Tensor,
        keys: &mut Self::Keys,
    ) -> Result<Self::Tensor>;

    fn begin_scan(&self, input: ScanInput<Self>) -> Result<Self::Scan>;
    /// Computes the next `tokens` of every sequence as one SSD block, holding the decay matrices
    /// of all heads at once. `state` is f32 [batch · heads · state size, head size].
    fn scan_block(
        &self,
        scan: &mut Self::Scan,
        tokens: Range<usize>,
        state: &mut Self::Tensor,
    ) -> Result<()>;
    fn evaluate_scan(&self, scan: &Self::Scan, state: &Self::Tensor) -> Result<()>;
    /// y: [batch · tokens, heads · head size].
    fn end_scan(&self, scan: Self::Scan) -> Result<Self::Tensor>;
}

/// The head sizes for which Metal fuses attention over a prompt. The estimate needs these in
/// builds without MLX too.
pub const MLX_FUSED_HEAD_SIZES: [usize; 3] = [64, 80, 128];
/// The queries that MLX scores at once where it has no fused attention.
pub const MLX_QUERY_TILE: usize = 128;
