//! Attention, from the keys that nearly all configs share.

use anyhow::Result;
use serde_json::json;

use super::ensure_width;
use crate::model::config::{Config, ensure_divides};
use crate::model::network::{Attention, AttentionShape};
use crate::model::rotary::Rotary;
use crate::model::spec::{MatrixSpec, VectorSpec};

pub type AttentionSpec = Attention<MatrixSpec, VectorSpec>;

pub struct AttentionSizes {
    pub shape: AttentionShape,
    rotary: Option<Rotary>,
}

impl AttentionSizes {
    pub fn without_positions(config: &Config) -> Result<Self> {
        let other = "a rotary or other position embedding";
        config.require("position_embedding_type", &[json!("nope")], other)?;
        Ok(Self { shape: shape(config)?, rotary: None })
    }

    /// `fraction` is as `Rotary::read` takes it.
    pub fn rotary(config: &Config, fraction: Option<f64>) -> Result<Self> {
        let shape = shape(config)?;
        Ok(Self { shape, rotary: Some(Rotary::read(config, shape.head_size, fraction)?) })
    }

    pub fn plain(&self, module: &str, hidden: usize) -> AttentionSpec {
        let AttentionShape { heads, kv_heads, head_size, .. } = self.shape;
        Attention {
            shape: self.shape,
            q: MatrixSpec::whole(format!("{module}.q_proj"), heads * head_size, hidden),
            k: MatrixSpec::whole(format!("{module}.k_proj"), kv_heads * head_size, hidden),
            v: MatrixSpec::whole(format!("{module}.v_proj"), kv_heads * head_size, hidden),
            out: MatrixSpec::whole(format!("{module}.o_proj"), hidden, heads * head_size),
            q_norm: None,
            k_norm: None,
            rotary: self.rotary.clone(),
            gate: None,
        }
    }

    pub fn with_head_norms(&self, module: &str, hidden: usize) -> AttentionSpec {
        let gain = |name| Some(VectorSpec::gain(&format!("{module}.{name}"), self.shape.head_size));
        Attention { q_norm: gain("q_norm"), k_norm: gain("k_norm"), ..self.plain(module, hidden) }
    }
}

fn shape(config: &Config) -> Result<AttentionShape> {
    let sliding = "sliding-window attention";
    config.require("use_sliding_window", &[json!(false)], sliding)?;
    // Qwen's configs state a window that `use_sliding_window` switches off.
    if config.get("use_sliding_window").is_none() {
        config.require("sliding_window", &[], sliding)?;
    }
    config.require("attention_chunk_size", &[], "attention within chunks")?;
    config.require("dual_chunk_attention_config", &[], "dual-chunk attention")?;
    config.require("attn_logit_softcapping", &[], "a cap on attention scores")?;
    config.require("is_causal", &[json!(true)], "attention to later tokens")?;

    let heads = config.size(&["num_attention_heads"])?;
    let kv_heads = config.size_or(&["num_key_value_heads"], heads)?;
    ensure_divides(("`num_key_value_heads`", kv_heads), ("`num_attention_heads`", heads))?;
    let head_size = match config.optional_size(&["head_dim", "attention_head_dim"])? {
        Some(size) => size,
        None => {
            let hidden = config.size(&["hidden_size"])?;
            ensure_divides(("`num_attention_heads`", heads), ("`hidden_size`", hidden))?;
            hidden / heads
        }
    };
    ensure_width("attention", heads * head_size)?;
    Ok(AttentionShape { heads, kv_heads, head_size, scale: (head_size as f32).sqrt().recip() })
}
