//! Granite 4.0-H (`granitemoehybrid`): each layer is a mixer and then a gated MLP or experts.

use anyhow::Result;

use super::Described;
use super::parts::attention::AttentionSizes;
use super::parts::mamba::MambaSizes;
use super::parts::{Decoder, MixerSpec, feed_forward, layers};
use crate::model::config::Config;
use crate::model::network::{Experts, Mixer, Mlp, Scoring};
use crate::model::spec::{Layout, MatrixSpec, Runs};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Mamba,
    Attention,
}

const KINDS: [(&str, Kind); 6] = [
    ("mamba", Kind::Mamba),
    ("linear_attention", Kind::Mamba),
    ("M", Kind::Mamba),
    ("attention", Kind::Attention),
    ("full_attention", Kind::Attention),
    ("*", Kind::Attention),
];

pub fn read(config: &Config, _: Layout) -> Result<Described> {
    config.require("normalization_function", &["rmsnorm".into()], "a norm other than RMS norm")?;
    let mut decoder = Decoder::new(config)?;
    let hidden = decoder.hidden;
    let mamba = MambaSizes::from_bamba_keys(config)?;
    let attention_scale = config.positive_or(&["attention_multiplier"], 1.0)?;
    for kind in layers::required(config, &KINDS)? {
        let mixer = match kind {
            Kind::Mamba => Mixer::Mamba(mamba.mixer(&decoder.module("mamba"), hidden)?),
            Kind::Attention => {
                let mut sizes = AttentionSizes::without_positions(config)?;
                sizes.shape.scale = attention_scale;
                Mixer::Attention(sizes.plain(&decoder.module("self_attn"), hidden))
            }
        };
        decoder.add_layer(vec![mixer], mlp_or_experts(config, &decoder)?);
    }
    let mut network = decoder.finish(config, 1e-6)?;
    network.scalars.embedding = config.positive_or(&["embedding_multiplier"], 1.0)?;
    network.scalars.residual = config.positive_or(&["residual_multiplier"], 1.0)?;
    network.scalars.logit_divisor = config.positive_or(&["logits_scaling"], 1.0)?;
    let chunk_size = Some(config.size_or(&["mamba_chunk_size", "chunk_size"], 256)?);
    Ok(Described { network, chunk_size })
}

fn mlp_or_experts(config: &Config, decoder: &Decoder) -> Result<MixerSpec> {
    let (hidden, count) = (decoder.hidden, config.count_or("num_local_experts", 0)?);
    let shared = |width, split: Option<&str>| {
        gated(&decoder.module("shared_mlp"), split, hidden, width, None)
    };
    if count == 0 {
        let width = config.size(&["shared_intermediate_size"])?;
        return Ok(Mixer::Mlp(shared(width, Some(&decoder.module("mlp")))));
    }
    let (module, width) =
        (decoder.module("block_sparse_moe"), config.size(&["intermediate_size"])?);
    let shared_width = config.count_or("shared_intermediate_size", 1024)?;
    Ok(Mixer::Experts(Experts {
        routing: feed_forward::routing(config, count, count, Scoring::Softmax { normalize: true })?,
        router: MatrixSpec::whole(format!("{module}.router.layer"), count, hidden),
        router_bias: None,
        routed: gated(&module, Some(&format!("{module}.switch_mlp")), hidden, width, Some(count)),
        shared: (shared_width > 0).then(|| shared(shared_width, None)),
        shared_gate: None,
        latent: None,
    }))
}

/// `input_linear` holds the gate above the up projection. mlx-lm stores them apart, under `split`.
fn gated(
    module: &str,
    split: Option<&str>,
    hidden: usize,
    width: usize,
    experts: Option<usize>,
) -> Mlp<MatrixSpec> {
    let half = |first| {
        let runs = vec![Runs::one(first, width)];
        MatrixSpec::part(format!("{module}.input_linear"), 2 * width, runs, hidden)
    };
    let finish = |spec: MatrixSpec, name| match split {
        Some(split) => MatrixSpec { experts, ..spec.or_at(format!("{split}.{name}")) },
        None => spec,
    };
    let down = MatrixSpec::whole(format!("{module}.output_linear"), hidden, width);
    Mlp {
        gate: Some(finish(half(0), "gate_proj")),
        up: finish(half(width), "up_proj"),
        down: finish(down, "down_proj"),
    }
}
