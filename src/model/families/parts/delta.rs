//! What Qwen3-Next and Qwen3.5 share: gated-delta layers, with gated attention in every few.

use anyhow::Result;
use serde_json::json;

use super::attention::{AttentionSizes, AttentionSpec};
use super::{Decoder, MixerSpec, NetworkSpec, ensure_width, layers};
use crate::model::config::{Config, ensure_divides};
use crate::model::families::Described;
use crate::model::network::{Attention, AttentionShape, Delta, DeltaShape, Mixer};
use crate::model::spec::{Adjustment, Layout, MatrixSpec, Role, Runs, VectorSpec};

/// transformers' chunk. No config states one.
const CHUNK_SIZE: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Delta,
    Attention,
}

/// The projections of a gated-delta layer's input, which each family stores in its own way.
pub struct Projections {
    pub qkv: MatrixSpec,
    pub z: MatrixSpec,
    pub dt: MatrixSpec,
    pub beta: MatrixSpec,
}

/// `projections` takes the mixer's module, its shape and the hidden size. `feed_forward` takes the
/// layer, its module and the hidden size.
pub fn read_hybrid(
    config: &Config,
    layout: Layout,
    projections: fn(&str, DeltaShape, usize) -> Projections,
    feed_forward: impl Fn(usize, &str, usize) -> Result<MixerSpec>,
) -> Result<Described> {
    let config = &config.with_defaults(json!({"head_dim": 256}));
    config.require("attn_output_gate", &[json!(true)], "attention without its output gate")?;
    super::require_silu(config, "output_gate_type")?;
    let mut decoder = Decoder::new(config)?;
    let hidden = decoder.hidden;
    let attention = AttentionSizes::rotary(config, Some(0.25))?;
    for (layer, kind) in kinds(config)?.into_iter().enumerate() {
        let mixer = match kind {
            Kind::Delta => delta(config, &decoder.module("linear_attn"), hidden, projections)?,
            Kind::Attention => {
                Mixer::Attention(gated_attention(&attention, &decoder.module("self_attn"), hidden))
            }
        };
        decoder.add_layer(vec![mixer], feed_forward(layer, &decoder.module("mlp"), hidden)?);
    }
    let mut network = decoder.finish(config, 1e-6)?;
    if layout == Layout::Transformers {
        add_one_to_gains(&mut network);
    }
    Ok(Described { network, chunk_size: Some(CHUNK_SIZE) })
}

fn kinds(config: &Config) -> Result<Vec<Kind>> {
    let meanings = [("linear_attention", Kind::Delta), ("full_attention", Kind::Attention)];
    if let Some(kinds) = layers::listed(config, &meanings)? {
        return Ok(kinds);
    }
    let interval = config.size_or(&["full_attention_interval"], 4)?;
    let kind = |number| if number % interval == 0 { Kind::Attention } else { Kind::Delta };
    Ok((1..=layers::count(config)?).map(kind).collect())
}

fn delta(
    config: &Config,
    module: &str,
    hidden: usize,
    projections: fn(&str, DeltaShape, usize) -> Projections,
) -> Result<MixerSpec> {
    let shape = DeltaShape {
        key_heads: config.size(&["linear_num_key_heads"])?,
        value_heads: config.size(&["linear_num_value_heads"])?,
        key_size: config.size(&["linear_key_head_dim"])?,
        value_size: config.size(&["linear_value_head_dim"])?,
    };
    ensure_divides(
        ("`linear_num_key_heads`", shape.key_heads),
        ("`linear_num_value_heads`", shape.value_heads),
    )?;
    ensure_width("the gated-delta layer", shape.channels())?;
    let kernel = config.size_or(&["linear_conv_kernel_dim"], 4)?;
    let Projections { qkv, z, dt, beta } = projections(module, shape, hidden);
    let vector = |name, len, role| VectorSpec::new(format!("{module}.{name}"), len, role);
    Ok(Mixer::Delta(Delta {
        shape,
        kernel,
        qkv,
        z,
        dt,
        beta,
        out: MatrixSpec::whole(format!("{module}.out_proj"), hidden, shape.inner()),
        conv: vector("conv1d.weight", shape.channels() * kernel, Role::Conv { kernel }),
        dt_bias: vector("dt_bias", shape.value_heads, Role::DtBias),
        a_log: vector("A_log", shape.value_heads, Role::ALog),
        norm: vector("norm.weight", shape.value_size, Role::Gain),
    }))
}

/// `q_proj` holds each head's query and then its gate.
fn gated_attention(sizes: &AttentionSizes, module: &str, hidden: usize) -> AttentionSpec {
    let AttentionShape { heads, head_size, .. } = sizes.shape;
    let half = |first| {
        let runs = Runs { first, len: head_size, period: 2 * head_size, count: heads };
        MatrixSpec::part(format!("{module}.q_proj"), 2 * heads * head_size, vec![runs], hidden)
    };
    Attention { q: half(0), gate: Some(half(head_size)), ..sizes.with_head_norms(module, hidden) }
}

/// transformers stores every gain as gain - 1, except that of the gated-delta layer's own norm.
fn add_one_to_gains(network: &mut NetworkSpec) {
    let mut gains = vec![&mut network.norm];
    for sublayer in &mut network.sublayers {
        gains.push(&mut sublayer.norm);
        for mixer in &mut sublayer.mixers {
            if let Mixer::Attention(attention) = mixer {
                gains.extend(&mut attention.q_norm);
                gains.extend(&mut attention.k_norm);
            }
        }
    }
    for gain in gains {
        gain.adjustment = Some(Adjustment::AddOne);
    }
}
