//! Falcon-H1 (<https://arxiv.org/abs/2507.22448>): Mamba-2 and attention side by side in every
//! layer, with a multiplier on nearly every projection.

use anyhow::Result;
use serde_json::json;

use super::Described;
use super::parts::attention::{AttentionSizes, AttentionSpec};
use super::parts::mamba::MambaSizes;
use super::parts::{Decoder, feed_forward, layers};
use crate::model::config::Config;
use crate::model::network::{Mamba, Mixer, Mlp};
use crate::model::spec::{Adjustment, Layout, MatrixSpec, VectorSpec};

/// The multipliers that are still to be applied to the stored weights.
struct Multipliers {
    embedding: f32,
    head: f32,
    q: f32,
    k: f32,
    v: f32,
    attention_out: f32,
    /// Of z, x, B, C and dt.
    ssm_in: [f32; 5],
    ssm_out: f32,
    /// Of the gate and of the output.
    mlp: [f32; 2],
}

pub fn read(config: &Config, layout: Layout) -> Result<Described> {
    let config = &config.with_defaults(json!({"mamba_d_ssm": 1024, "mamba_n_heads": 128}));
    let mut decoder = Decoder::with_jamba_names(config)?;
    let hidden = decoder.hidden;
    let multipliers = Multipliers::read(config, layout)?;
    let mamba_sizes = MambaSizes::from_bamba_keys(config)?.checked_against_width(config)?;
    let attention_sizes = AttentionSizes::rotary(config, None)?;
    config.require("mamba_use_mlp", &[json!(true)], "a layer without its MLP")?;
    for _ in 0..layers::count(config)? {
        let mut mamba = mamba_sizes.mixer(&decoder.module("mamba"), hidden)?;
        if !config.flag_or(&["mamba_rms_norm"], false)? {
            mamba.norm = None;
        }
        mamba.norm_before_gate = config.flag_or(&["mamba_norm_before_gate"], true)?;
        let mut attention = attention_sizes.plain(&decoder.module("self_attn"), hidden);
        let width = config.size(&["intermediate_size"])?;
        let mut mlp = feed_forward::gated(&decoder.module("feed_forward"), hidden, width);
        multipliers.apply(&mut mamba, &mut attention, &mut mlp);
        decoder.add_layer(vec![Mixer::Mamba(mamba), Mixer::Attention(attention)], Mixer::Mlp(mlp));
    }
    let mut network = decoder.finish(config, 1e-5)?;
    network.scalars.embedding = multipliers.embedding;
    network.scalars.logit_divisor = multipliers.head.recip();
    Ok(Described { network, chunk_size: Some(config.size_or(&["mamba_chunk_size"], 256)?) })
}

impl Multipliers {
    fn read(config: &Config, layout: Layout) -> Result<Self> {
        let one = |key| config.finite_or(key, 1.0);
        let embedding = config.positive_or(&["embedding_multiplier"], 1.0)?;
        let head = config.positive_or(&["lm_head_multiplier"], 1.0)?;
        let (attention_in, key) = (one("attention_in_multiplier")?, one("key_multiplier")?);
        let ssm_in = one("ssm_in_multiplier")?;
        let stated = Self {
            embedding,
            head,
            q: attention_in,
            k: attention_in * key,
            v: attention_in,
            attention_out: one("attention_out_multiplier")?,
            ssm_in: config.multipliers::<5>("ssm_multipliers")?.map(|part| part * ssm_in),
            ssm_out: one("ssm_out_multiplier")?,
            mlp: config.multipliers("mlp_multipliers")?,
        };
        if layout == Layout::Transformers {
            return Ok(stated);
        }
        // mlx-lm folds all into the weights but `key_multiplier`, and the input's on the values.
        // A tied head is then the embedding with the embedding's multiplier in it.
        let tied = config.flag_or(&["tie_word_embeddings"], false)?;
        Ok(Self {
            embedding: 1.0,
            head: if tied { head / embedding } else { 1.0 },
            q: 1.0,
            k: key,
            v: attention_in,
            attention_out: 1.0,
            ssm_in: [1.0; 5],
            ssm_out: 1.0,
            mlp: [1.0; 2],
        })
    }

    fn apply(
        &self,
        mamba: &mut Mamba<MatrixSpec, VectorSpec>,
        attention: &mut AttentionSpec,
        mlp: &mut Mlp<MatrixSpec>,
    ) {
        attention.q.multiplier = self.q;
        attention.k.multiplier = self.k;
        attention.v.multiplier = self.v;
        attention.out.multiplier = self.attention_out;

        let [z, x, b, c, dt] = self.ssm_in;
        mamba.z.multiplier = z;
        mamba.dt.multiplier = dt;
        mamba.out.multiplier = self.ssm_out;
        // x, B and C go only into the convolution, so its weights can carry their multipliers.
        let x_end = mamba.shape.inner() * mamba.kernel;
        let b_end = x_end + mamba.shape.groups * mamba.shape.state_size * mamba.kernel;
        let parts = vec![(0..x_end, x), (x_end..b_end, b), (b_end..mamba.conv.len, c)];
        mamba.conv.adjustment = ([x, b, c] != [1.0; 3]).then_some(Adjustment::Scale(parts));

        if let Some(gate) = &mut mlp.gate {
            gate.multiplier = self.mlp[0];
        }
        mlp.down.multiplier = self.mlp[1];
    }
}
