//! What every family becomes: a flat list of pre-norm residual sublayers.
//!
//! `Network` is generic over its matrices `M` and vectors `V`, so one tree describes the expected
//! tensors, their places on disk and the weights loaded into an engine.

use super::rotary::Rotary;

pub struct Network<M, V> {
    pub embedding: M,
    pub sublayers: Vec<Sublayer<M, V>>,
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

/// x + the sum of mixer(norm(x)) over its mixers.
pub struct Sublayer<M, V> {
    /// The checkpoint's layer number. Most families' layers are two sublayers.
    pub layer: usize,
    pub norm: V,
    pub mixers: Vec<Mixer<M, V>>,
}

pub enum Mixer<M, V> {
    Mamba(Mamba<M, V>),
    Delta(Delta<M, V>),
    Attention(Attention<M, V>),
    Mlp(Mlp<M>),
    Experts(Experts<M, V>),
}

#[derive(Clone, Copy, Debug)]
pub struct SsdShape {
    pub heads: usize,
    pub head_size: usize,
    pub groups: usize,
    pub state_size: usize,
    /// The clamp on dt: `time_step_limit`.
    pub dt_limit: (f32, f32),
}

/// `z`, `xbc` and `dt` are the three row ranges of `in_proj`.
pub struct Mamba<M, V> {
    pub shape: SsdShape,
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
    /// The gain of an RMS norm over each group's channels.
    pub norm: Option<V>,
    pub norm_before_gate: bool,
}

/// Each key head serves `value_heads / key_heads` neighbouring value heads.
#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
}

/// A gated-delta layer (<https://arxiv.org/abs/2412.06464>).
pub struct Delta<M, V> {
    pub shape: DeltaShape,
    pub kernel: usize,
    /// The queries of all heads, then the keys, then the values.
    pub qkv: M,
    pub z: M,
    /// The checkpoint's `a`, which sets the decay as Mamba-2's dt does.
    pub dt: M,
    /// The checkpoint's `b`, before its sigmoid.
    pub beta: M,
    pub out: M,
    pub conv: V,
    pub dt_bias: V,
    pub a_log: V,
    /// The gain of an RMS norm over each value head.
    pub norm: V,
}

#[derive(Clone, Copy)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub scale: f32,
}

pub struct Attention<M, V> {
    pub shape: AttentionShape,
    pub q: M,
    pub k: M,
    pub v: M,
    pub out: M,
    /// The gains of RMS norms over each head of q and of k.
    pub q_norm: Option<V>,
    pub k_norm: Option<V>,
    pub rotary: Option<Rotary>,
    /// Its sigmoid multiplies the heads' outputs.
    pub gate: Option<M>,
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
    /// A softmax over the chosen logits if `normalize`, and over all of them if not.
    Softmax { normalize: bool },
    /// Sigmoid scores, chosen with a bias among the best groups of experts.
    Sigmoid { groups: usize, chosen_groups: usize, normalize: bool, scale: f32 },
}

pub struct Experts<M, V> {
    pub routing: Routing,
    pub router: M,
    pub router_bias: Option<V>,
    pub routed: Mlp<M>,
    pub shared: Option<Mlp<M>>,
    /// One row, whose sigmoid multiplies the shared expert's output.
    pub shared_gate: Option<M>,
    /// The projections into and out of the routed experts' narrower space.
    pub latent: Option<(M, M)>,
}

impl<M, V> Network<M, V> {
    pub fn mixers(&self) -> impl Iterator<Item = &Mixer<M, V>> {
        self.sublayers.iter().flat_map(|sublayer| &sublayer.mixers)
    }
}

impl SsdShape {
    pub fn inner(&self) -> usize {
        self.heads * self.head_size
    }

    /// The width of x, B and C side by side.
    pub fn channels(&self) -> usize {
        self.inner() + 2 * self.groups * self.state_size
    }
}

impl DeltaShape {
    /// The width of all queries, and of all keys.
    pub fn keys(&self) -> usize {
        self.key_heads * self.key_size
    }

    pub fn inner(&self) -> usize {
        self.value_heads * self.value_size
    }

    /// The width of q, k and v side by side.
    pub fn channels(&self) -> usize {
        2 * self.keys() + self.inner()
    }
}

impl<M, V> Mixer<M, V> {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Mamba(_) => "Mamba-2",
            Self::Delta(_) => "gated delta",
            Self::Attention(_) => "attention",
            Self::Mlp(_) => "MLP",
            Self::Experts(_) => "experts",
        }
    }

    /// The heads of its scan, if it has one.
    pub fn scan_heads(&self) -> Option<usize> {
        match self {
            Self::Mamba(mamba) => Some(mamba.shape.heads),
            Self::Delta(delta) => Some(delta.shape.value_heads),
            _ => None,
        }
    }

    pub fn attention_heads(&self) -> Option<usize> {
        match self {
            Self::Attention(attention) => Some(attention.shape.heads),
            _ => None,
        }
    }
}
