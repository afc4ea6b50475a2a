//! The pieces that families share, with the tensor names that they share.

pub mod attention;
pub mod delta;
pub mod feed_forward;
pub mod layers;
pub mod mamba;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::model::config::Config;
use crate::model::network::{Mixer, Network, Scalars, Sublayer};
use crate::model::spec::{MatrixSpec, VectorSpec};
use crate::util::limits;

pub type MixerSpec = Mixer<MatrixSpec, VectorSpec>;
pub type SublayerSpec = Sublayer<MatrixSpec, VectorSpec>;
pub type NetworkSpec = Network<MatrixSpec, VectorSpec>;

/// A model under transformers' usual names, whose layers are each two sublayers.
pub struct Decoder {
    pub hidden: usize,
    /// The norm before each layer's feed-forward part, and the one after the last layer.
    second_norm: &'static str,
    last_norm: &'static str,
    sublayers: Vec<SublayerSpec>,
}

impl Decoder {
    /// With Llama's names for the norms.
    pub fn new(config: &Config) -> Result<Self> {
        refuse_biases(config)?;
        require_silu(config, "hidden_act")?;
        Ok(Self {
            hidden: config.size(&["hidden_size"])?,
            second_norm: "post_attention_layernorm",
            last_norm: "model.norm",
            sublayers: Vec::new(),
        })
    }

    /// With the names that Jamba gave the norms, which Bamba and Falcon-H1 keep.
    pub fn with_jamba_names(config: &Config) -> Result<Self> {
        let (second_norm, last_norm) = ("pre_ff_layernorm", "model.final_layernorm");
        Ok(Self { second_norm, last_norm, ..Self::new(config)? })
    }

    /// The full name of a module in the layer that is added next.
    pub fn module(&self, name: &str) -> String {
        format!("model.layers.{}.{name}", self.sublayers.len() / 2)
    }

    pub fn add_layer(&mut self, mixers: Vec<MixerSpec>, feed_forward: MixerSpec) {
        let layer = self.sublayers.len() / 2;
        let first_norm = VectorSpec::gain(&self.module("input_layernorm"), self.hidden);
        let second_norm = VectorSpec::gain(&self.module(self.second_norm), self.hidden);
        self.sublayers.push(Sublayer { layer, norm: first_norm, mixers });
        self.sublayers.push(Sublayer { layer, norm: second_norm, mixers: vec![feed_forward] });
    }

    pub fn finish(self, config: &Config, default_eps: f32) -> Result<NetworkSpec> {
        let vocabulary = config.size(&["vocab_size"])?;
        let eps_keys = ["rms_norm_eps", "layer_norm_epsilon", "norm_eps"];
        Ok(Network {
            embedding: MatrixSpec::whole("model.embed_tokens", vocabulary, self.hidden),
            sublayers: self.sublayers,
            norm: VectorSpec::gain(self.last_norm, self.hidden),
            head: head(config.flag_or(&["tie_word_embeddings"], false)?, vocabulary, self.hidden),
            scalars: scalars(config, &eps_keys, default_eps, false)?,
        })
    }
}

pub fn head(tied: bool, vocabulary: usize, hidden: usize) -> Option<MatrixSpec> {
    (!tied).then(|| MatrixSpec::whole("lm_head", vocabulary, hidden))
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
    let keys = [
        "bias",
        "use_bias",
        "mamba_proj_bias",
        "projectors_bias",
        "attention_bias",
        "qkv_bias",
        "mlp_bias",
    ];
    keys.iter().try_for_each(|key| config.require(key, &[json!(false)], "a projection with a bias"))
}

pub fn require_silu(config: &Config, key: &str) -> Result<()> {
    config.require(key, &[json!("silu"), json!("swish")], "an activation other than silu")
}

fn ensure_width(name: &str, width: usize) -> Result<()> {
    let most = limits::DIMENSION;
    ensure!(width <= most, "{name} is {width} wide, past the limit of {most}");
    Ok(())
}
