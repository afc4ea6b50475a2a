//! Granite 4.0-H (`granitemoehybrid`): each layer is a mixer and then a gated MLP or experts.

use anyhow::{Result, bail};

use super::parts::{self, MambaSizes, MixerSpec, gain, matrix, rows_of};
use super::{Family, Kind, layer_kinds};
use crate::checkpoint::architecture::{
    Block, Experts, MatrixSpec, Mixer, Mlp, Network, Scalars, ScanShape, Scoring,
};
use crate::checkpoint::config::{Config, ensure_divides};

pub fn read(config: &Config) -> Result<Family> {
    parts::refuse_biases(config)?;
    parts::require_silu(config, "hidden_act")?;
    config.require("normalization_function", &["rmsnorm".into()], "a norm other than RMS norm")?;
    let (hidden, vocabulary) = (config.size(&["hidden_size"])?, config.size(&["vocab_size"])?);
    let mamba = mamba_sizes(config, hidden)?;
    let attention_scale = config.positive_or(&["attention_multiplier"], 1.0)?;
    let mut blocks = Vec::new();
    for (layer, kind) in layer_kinds(config)?.into_iter().enumerate() {
        let at = |name: &str| format!("model.layers.{layer}.{name}");
        let mixer = match kind {
            Kind::Mamba => mamba.mixer(&at("mamba"), hidden)?,
            Kind::Attention => {
                parts::attention(config, &at("self_attn"), hidden, Some(attention_scale))?
            }
            Kind::Mlp | Kind::Experts => bail!("layer {layer} must be mamba or attention"),
        };
        blocks.push(Block { layer, norm: gain(&at("input_layernorm"), hidden), mixer });
        let mixer = feed_forward(config, &at, hidden)?;
        blocks.push(Block { layer, norm: gain(&at("post_attention_layernorm"), hidden), mixer });
    }
    let network = Network {
        embedding: matrix("model.embed_tokens", vocabulary, hidden),
        blocks,
        norm: gain("model.norm", hidden),
        head: parts::head(config.flag_or(&["tie_word_embeddings"], false)?, vocabulary, hidden),
        scalars: Scalars {
            embedding: config.positive_or(&["embedding_multiplier"], 1.0)?,
            residual: config.positive_or(&["residual_multiplier"], 1.0)?,
            logit_divisor: config.positive_or(&["logits_scaling"], 1.0)?,
            ..parts::scalars(
                config,
                &["rms_norm_eps", "layer_norm_epsilon", "norm_eps"],
                1e-6,
                false,
            )?
        },
    };
    Ok((network, config.size_or(&["mamba_chunk_size", "chunk_size"], 256)?))
}

fn mamba_sizes(config: &Config, hidden: usize) -> Result<MambaSizes> {
    let heads = config.size(&["mamba_n_heads"])?;
    let head_size = if config.get("mamba_d_head").is_none_or(|size| size == "auto") {
        let inner = hidden * config.size_or(&["mamba_expand"], 2)?;
        ensure_divides(("`mamba_n_heads`", heads), ("`mamba_expand` × `hidden_size`", inner))?;
        inner / heads
    } else {
        config.size(&["mamba_d_head"])?
    };
    Ok(MambaSizes {
        shape: ScanShape {
            heads,
            head_size,
            groups: config.size_or(&["mamba_n_groups"], 1)?,
            state_size: config.size_or(&["mamba_d_state"], 256)?,
            dt_limit: config.dt_limit("time_step_limit")?,
        },
        kernel: config.size_or(&["mamba_d_conv"], 4)?,
        conv_bias: config.flag_or(&["mamba_conv_bias"], true)?,
    })
}

fn feed_forward(config: &Config, at: &dyn Fn(&str) -> String, hidden: usize) -> Result<MixerSpec> {
    let count = config.count_or("num_local_experts", 0)?;
    let shared = |width, split: Option<&str>| gated(&at("shared_mlp"), split, hidden, width, None);
    if count == 0 {
        return Ok(Mixer::Mlp(shared(
            config.size(&["shared_intermediate_size"])?,
            Some(&at("mlp")),
        )));
    }
    let (module, width) = (at("block_sparse_moe"), config.size(&["intermediate_size"])?);
    let shared_width = config.count_or("shared_intermediate_size", 1024)?;
    Ok(Mixer::Experts(Experts {
        routing: parts::routing(config, count, count, Scoring::Softmax)?,
        router: matrix(format!("{module}.router.layer"), count, hidden),
        router_bias: None,
        routed: gated(&module, Some(&format!("{module}.switch_mlp")), hidden, width, Some(count)),
        shared: (shared_width > 0).then(|| shared(shared_width, None)),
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
    let half = |first| rows_of(format!("{module}.input_linear"), 2 * width, first, width, hidden);
    let finish = |spec: MatrixSpec, name| match split {
        Some(split) => MatrixSpec { experts, ..spec.or_at(format!("{split}.{name}")) },
        None => spec,
    };
    Mlp {
        gate: Some(finish(half(0), "gate_proj")),
        up: finish(half(width), "up_proj"),
        down: finish(matrix(format!("{module}.output_linear"), hidden, width), "down_proj"),
    }
}
