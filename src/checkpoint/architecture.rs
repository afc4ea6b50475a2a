//! What every family becomes: a flat list of pre-norm residual blocks.
//!
//! `Network` is generic over its matrices `M` and vectors `V`, so one tree describes the expected
//! tensors, their places on disk and the weights loaded into an engine.

use anyhow::{Result, ensure};

use super::config::Config;
use super::encoding::{Dtype, Encoding, Quantization};
use super::families;
use crate::{limits, units};

pub struct Architecture {
    pub family: &'static str,
    pub network: Network<MatrixSpec, VectorSpec>,
    pub scan: ScanShape,
    pub chunk_size: usize,
    pub context: Option<usize>,
    pub dtype: Dtype,
    pub quantization: Quantization,
    pub synthetic: bool,
}

pub struct Network<M, V> {
    pub embedding: M,
    pub blocks: Vec<Block<M, V>>,
    pub norm: V,
    /// `None` where the head is tied to the embedding.
    pub head: Option<M>,
    pub scalars: Scalars,
}

#[derive(Clone, Copy)]
pub struct Scalars {
    pub norm_eps: f32,
    pub embedding: f32,
    pub residual: f32,
    pub logit_divisor: f32,
    pub residual_in_f32: bool,
}

pub struct Block<M, V> {
    /// The checkpoint's layer number. A Granite layer is two blocks.
    pub layer: usize,
    pub norm: V,
    pub mixer: Mixer<M, V>,
}

pub enum Mixer<M, V> {
    Mamba(Mamba<M, V>),
    Attention(Attention<M>),
    Mlp(Mlp<M>),
    Experts(Experts<M, V>),
}

#[derive(Clone, Copy, Debug)]
pub struct ScanShape {
    pub heads: usize,
    pub head_size: usize,
    pub groups: usize,
    pub state_size: usize,
    /// The clamp on dt: `time_step_limit`.
    pub dt_limit: (f32, f32),
}

/// `z`, `xbc` and `dt` are the three row ranges of `in_proj`.
pub struct Mamba<M, V> {
    pub shape: ScanShape,
    pub kernel: usize,
    pub z: M,
    pub xbc: M,
    pub dt: M,
    pub out: M,
    pub conv: V,
    pub conv_bias: Option<V>,
    pub dt_bias: V,
    pub a_log: V,
    pub d: V,
    pub norm: V,
}

#[derive(Clone, Copy)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub scale: f32,
}

pub struct Attention<M> {
    pub shape: AttentionShape,
    pub q: M,
    pub k: M,
    pub v: M,
    pub out: M,
}

/// `down(silu(gate) · up)` with a gate, `down(relu(up)²)` without.
pub struct Mlp<M> {
    pub gate: Option<M>,
    pub up: M,
    pub down: M,
}

#[derive(Clone, Copy)]
pub struct Routing {
    pub experts: usize,
    pub chosen: usize,
    pub scoring: Scoring,
}

#[derive(Clone, Copy)]
pub enum Scoring {
    /// A softmax over the chosen logits.
    Softmax,
    /// Sigmoid scores, chosen with a bias among the best groups of experts.
    Sigmoid { groups: usize, chosen_groups: usize, normalize: bool, scale: f32 },
}

pub struct Experts<M, V> {
    pub routing: Routing,
    pub router: M,
    pub router_bias: Option<V>,
    pub routed: Mlp<M>,
    pub shared: Option<Mlp<M>>,
    /// The projections into and out of the routed experts' narrower space.
    pub latent: Option<(M, M)>,
}

/// A [rows, cols] matrix, or one for each expert.
pub struct MatrixSpec {
    pub rows: usize,
    pub cols: usize,
    pub experts: Option<usize>,
    /// Where it may be stored: transformers' place first, mlx-lm's last.
    pub places: Vec<Place>,
    pub quantizable: bool,
}

/// Rows of the tensor `{module}.weight`. With `EXPERT` in `module`, each expert has its own.
pub struct Place {
    pub module: String,
    pub first_row: usize,
    pub stored_rows: usize,
}

pub const EXPERT: &str = "{expert}";

pub struct VectorSpec {
    pub name: String,
    pub len: usize,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Gain,
    Conv {
        kernel: usize,
    },
    ConvBias,
    DtBias,
    ALog,
    /// A buffer, so not counted as a parameter.
    RouterBias,
}

impl Architecture {
    pub fn read(config: &Config) -> Result<Self> {
        config.explain(|| {
            let architecture = families::read(config)?;
            let most = limits::PARAMETERS;
            ensure!(architecture.parameters() <= most, "more parameters than the limit of {most}");
            Ok(architecture)
        })
    }

    pub fn hidden(&self) -> usize {
        self.network.embedding.cols
    }

    pub fn vocabulary(&self) -> usize {
        self.network.embedding.rows
    }

    pub fn scan_layers(&self) -> usize {
        self.network.blocks.iter().filter(|block| matches!(block.mixer, Mixer::Mamba(_))).count()
    }

    pub fn parameters(&self) -> u128 {
        self.total(MatrixSpec::values, |v| if v.role == Role::RouterBias { 0 } else { v.len })
    }

    pub fn encoding(&self, spec: &MatrixSpec) -> Encoding {
        self.quantization.encoding(spec, self.dtype)
    }

    /// The bytes of the weights as the config describes them.
    pub fn weights_bytes(&self) -> u128 {
        self.total(
            |m| m.values() / m.cols as u128 * self.encoding(m).row_bytes(m.cols) as u128,
            |v| v.len * v.dtype(self.dtype).bytes(),
        )
    }

    pub fn check_length(&self, tokens: usize) -> Result<()> {
        let context = self.context.unwrap_or(limits::TOKENS);
        ensure!(
            tokens <= context,
            "a prompt of {} tokens is past the context of {} (`max_position_embeddings` in \
             config.json): use a shorter prompt",
            units::count(tokens),
            units::count(context)
        );
        Ok(())
    }

    fn total(
        &self,
        of: impl Fn(&MatrixSpec) -> u128,
        of_vector: impl Fn(&VectorSpec) -> usize,
    ) -> u128 {
        let (mut matrices, mut vectors) = (0, 0);
        self.network.visit(|m| matrices += of(m), |v| vectors += of_vector(v) as u128);
        matrices + vectors
    }
}

impl ScanShape {
    pub fn inner(&self) -> usize {
        self.heads * self.head_size
    }

    /// The width of x, B and C side by side.
    pub fn channels(&self) -> usize {
        self.inner() + 2 * self.groups * self.state_size
    }
}

impl MatrixSpec {
    pub fn values(&self) -> u128 {
        self.rows as u128 * self.cols as u128 * self.experts.unwrap_or(1) as u128
    }
}

impl VectorSpec {
    pub fn dtype(&self, model: Dtype) -> Dtype {
        if self.role == Role::RouterBias { Dtype::F32 } else { model }
    }
}

impl<M, V> Mixer<M, V> {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Mamba(_) => "Mamba-2",
            Self::Attention(_) => "attention",
            Self::Mlp(_) => "MLP",
            Self::Experts(_) => "experts",
        }
    }
}
