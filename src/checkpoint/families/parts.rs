//! The pieces that families share, with the tensor names that they share.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::checkpoint::architecture::{
    Attention, AttentionShape, Mamba, MatrixSpec, Mixer, Place, Role, Routing, Scalars, ScanShape,
    Scoring, VectorSpec,
};
use crate::checkpoint::config::{Config, ensure_divides};
use crate::limits;

pub type MixerSpec = Mixer<MatrixSpec, VectorSpec>;

pub fn matrix(module: impl Into<String>, rows: usize, cols: usize) -> MatrixSpec {
    rows_of(module, rows, 0, rows, cols)
}

/// `rows` rows of a taller tensor.
pub fn rows_of(
    module: impl Into<String>,
    stored_rows: usize,
    first_row: usize,
    rows: usize,
    cols: usize,
) -> MatrixSpec {
    let places = vec![Place { module: module.into(), first_row, stored_rows }];
    MatrixSpec { rows, cols, experts: None, places, quantizable: true }
}

impl MatrixSpec {
    /// The same matrix may be the whole of `module`.
    pub(super) fn or_at(mut self, module: impl Into<String>) -> Self {
        self.places.push(Place { module: module.into(), first_row: 0, stored_rows: self.rows });
        self
    }

    pub(super) fn for_experts(self, experts: usize) -> Self {
        Self { experts: Some(experts), ..self }
    }
}

pub fn gain(module: &str, len: usize) -> VectorSpec {
    VectorSpec { name: format!("{module}.weight"), len, role: Role::Gain }
}

pub fn head(tied: bool, vocabulary: usize, hidden: usize) -> Option<MatrixSpec> {
    (!tied).then(|| matrix("lm_head", vocabulary, hidden))
}

/// The norm's epsilon, and no multipliers.
pub fn scalars(
    config: &Config,
    eps_keys: &[&str],
    default_eps: f32,
    residual_in_f32: bool,
) -> Result<Scalars> {
    Ok(Scalars {
        norm_eps: config.positive_or(eps_keys, default_eps)?,
        embedding: 1.0,
        residual: 1.0,
        logit_divisor: 1.0,
        residual_in_f32: config.flag_or(&["residual_in_fp32"], residual_in_f32)?,
    })
}

pub fn refuse_biases(config: &Config) -> Result<()> {
    ["bias", "use_bias", "mamba_proj_bias", "attention_bias", "mlp_bias"]
        .iter()
        .try_for_each(|key| config.require(key, &[json!(false)], "a projection with a bias"))
}

pub fn require_silu(config: &Config, key: &str) -> Result<()> {
    config.require(key, &[json!("silu"), json!("swish")], "an activation other than silu")
}

pub struct MambaSizes {
    pub shape: ScanShape,
    pub kernel: usize,
    pub conv_bias: bool,
}

impl MambaSizes {
    pub fn mixer(&self, module: &str, hidden: usize) -> Result<MixerSpec> {
        let Self { shape, kernel, conv_bias } = *self;
        ensure_divides(("the SSM's groups", shape.groups), ("its heads", shape.heads))?;
        let (inner, channels, heads) = (shape.inner(), shape.channels(), shape.heads);
        ensure_width("the Mamba-2 layer", channels)?;
        let in_proj = |first_row, rows| {
            rows_of(format!("{module}.in_proj"), inner + channels + heads, first_row, rows, hidden)
        };
        let vector = |name, len, role| VectorSpec { name: format!("{module}.{name}"), len, role };
        Ok(Mixer::Mamba(Mamba {
            shape,
            kernel,
            z: in_proj(0, inner),
            xbc: in_proj(inner, channels),
            dt: in_proj(inner + channels, heads),
            out: matrix(format!("{module}.out_proj"), hidden, inner),
            conv: vector("conv1d.weight", channels * kernel, Role::Conv { kernel }),
            conv_bias: conv_bias.then(|| vector("conv1d.bias", channels, Role::ConvBias)),
            dt_bias: vector("dt_bias", heads, Role::DtBias),
            a_log: vector("A_log", heads, Role::ALog),
            d: vector("D", heads, Role::Gain),
            norm: vector("norm.weight", inner, Role::Gain),
        }))
    }
}

/// Attention without positions. `scale` defaults to 1/√(head size).
pub fn attention(
    config: &Config,
    module: &str,
    hidden: usize,
    scale: Option<f32>,
) -> Result<MixerSpec> {
    config.require("sliding_window", &[], "sliding-window attention")?;
    config.require(
        "position_embedding_type",
        &[json!("nope")],
        "a rotary or other position embedding",
    )?;
    let heads = config.size(&["num_attention_heads"])?;
    let kv_heads = config.size_or(&["num_key_value_heads"], heads)?;
    ensure_divides(("`num_key_value_heads`", kv_heads), ("`num_attention_heads`", heads))?;
    let head_size = config.size_or(&["head_dim", "attention_head_dim"], hidden.div_ceil(heads))?;
    ensure_width("attention", heads * head_size)?;
    let scale = scale.unwrap_or((head_size as f32).sqrt().recip());
    Ok(Mixer::Attention(Attention {
        shape: AttentionShape { heads, kv_heads, head_size, scale },
        q: matrix(format!("{module}.q_proj"), heads * head_size, hidden),
        k: matrix(format!("{module}.k_proj"), kv_heads * head_size, hidden),
        v: matrix(format!("{module}.v_proj"), kv_heads * head_size, hidden),
        out: matrix(format!("{module}.o_proj"), hidden, heads * head_size),
    }))
}

pub fn routing(
    config: &Config,
    experts: usize,
    eligible: usize,
    scoring: Scoring,
) -> Result<Routing> {
    let chosen = config.size(&["num_experts_per_tok"])?;
    ensure!(
        chosen <= eligible,
        "`num_experts_per_tok` is {chosen}, but only {eligible} can be chosen"
    );
    Ok(Routing { experts, chosen, scoring })
}

fn ensure_width(name: &str, width: usize) -> Result<()> {
    let most = limits::DIMENSION;
    ensure!(width <= most, "{name} is {width} wide, past the limit of {most}");
    Ok(())
}
