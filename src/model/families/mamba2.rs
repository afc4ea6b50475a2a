//! Plain Mamba-2 (<https://arxiv.org/abs/2405.21060>), in transformers' layout and in
//! state-spaces' own.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::Described;
use super::parts::mamba::MambaSizes;
use super::parts::{self, NetworkSpec};
use crate::model::config::{Config, USE_A_PLAN, ensure_divides};
use crate::model::network::{Mixer, Network, SsdShape, Sublayer};
use crate::model::spec::{Layout, MatrixSpec, VectorSpec};

/// state-spaces' own configs have other keys, and may have no `model_type`.
pub fn is_original(config: &Config) -> bool {
    config.get("d_model").is_some() && config.get("hidden_size").is_none()
}

pub fn read(config: &Config, _: Layout) -> Result<Described> {
    if is_original(config) {
        return read_original(config);
    }
    parts::require_silu(config, "hidden_act")?;
    let mamba = MambaSizes {
        shape: SsdShape {
            heads: config.size(&["num_heads"])?,
            head_size: config.size(&["head_dim"])?,
            groups: config.size_or(&["n_groups"], 8)?,
            state_size: config.size_or(&["state_size"], 128)?,
            dt_limit: config.dt_limit("time_step_limit")?,
        },
        kernel: config.size_or(&["conv_kernel"], 4)?,
        conv_bias: config.flag_or(&["use_conv_bias"], true)?,
    };
    let (vocabulary, hidden) = (config.size(&["vocab_size"])?, config.size(&["hidden_size"])?);
    let embedding = MatrixSpec::whole("backbone.embeddings", vocabulary, hidden);
    let tied = config.flag_or(&["tie_word_embeddings"], false)?;
    let network = network(config, "num_hidden_layers", embedding, tied, &mamba)?;
    Ok(Described { network, chunk_size: Some(config.size_or(&["chunk_size"], 256)?) })
}

fn read_original(config: &Config) -> Result<Described> {
    let ssm = config.section("ssm_cfg");
    let layer = ssm.text(&["layer"])?.unwrap_or("Mamba1");
    ensure!(layer == "Mamba2", "its layers are {layer}, which has no SSD scan. {USE_A_PLAN}");
    config.require("attn_layer_idx", &[json!([])], "mamba2attn, with its rotary attention,")?;
    config.require("d_intermediate", &[json!(0)], "a Mamba-2 with MLP layers")?;
    parts::refuse_biases(&ssm)?;
    parts::require_silu(&ssm, "activation")?;
    ssm.require("d_ssm", &[], "an SSM over part of the channels")?;
    ssm.require("D_has_hdim", &[json!(false)], "a D for each channel")?;
    ssm.require("rmsnorm", &[json!(true)], "a mixer without its norm")?;
    ssm.require("norm_before_gate", &[json!(false)], "a norm before the gate")?;

    let hidden = config.size(&["d_model"])?;
    let (inner, head_size) =
        (hidden * ssm.size_or(&["expand"], 2)?, ssm.size_or(&["headdim"], 64)?);
    ensure_divides(("`headdim`", head_size), ("`expand` × `d_model`", inner))?;
    let mamba = MambaSizes {
        shape: SsdShape {
            heads: inner / head_size,
            head_size,
            groups: ssm.size_or(&["ngroups"], 1)?,
            state_size: ssm.size_or(&["d_state"], 128)?,
            dt_limit: ssm.dt_limit("dt_limit")?,
        },
        kernel: ssm.size_or(&["d_conv"], 4)?,
        conv_bias: ssm.flag_or(&["conv_bias"], true)?,
    };
    let padding = config.size_or(&["pad_vocab_size_multiple"], 8)?;
    let vocabulary = config.size(&["vocab_size"])?.next_multiple_of(padding);
    let embedding =
        MatrixSpec::whole("backbone.embedding", vocabulary, hidden).or_at("backbone.embeddings");
    let tied = config.flag_or(&["tie_embeddings"], true)?;
    let network = network(config, "n_layer", embedding, tied, &mamba)?;
    Ok(Described { network, chunk_size: Some(ssm.size_or(&["chunk_size"], 256)?) })
}

fn network(
    config: &Config,
    layers_key: &str,
    embedding: MatrixSpec,
    tied: bool,
    mamba: &MambaSizes,
) -> Result<NetworkSpec> {
    parts::refuse_biases(config)?;
    config.require("rms_norm", &[json!(true)], "layer norm in place of RMS norm")?;
    let hidden = embedding.cols;
    let layers =
        config.layers(layers_key)?.with_context(|| format!("`{layers_key}` is missing"))?;
    let sublayers = (0..layers).map(|layer| {
        let mixer = mamba.mixer(&format!("backbone.layers.{layer}.mixer"), hidden)?;
        let norm = VectorSpec::gain(&format!("backbone.layers.{layer}.norm"), hidden);
        Ok(Sublayer { layer, norm, mixers: vec![Mixer::Mamba(mixer)] })
    });
    Ok(Network {
        sublayers: sublayers.collect::<Result<_>>()?,
        norm: VectorSpec::gain("backbone.norm_f", hidden),
        head: parts::head(tied, embedding.rows, hidden),
        embedding,
        scalars: parts::scalars(
            config,
            &["layer_norm_epsilon", "norm_eps", "rms_norm_eps"],
            1e-5,
            true,
        )?,
    })
}
