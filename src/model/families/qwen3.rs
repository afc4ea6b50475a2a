//! Qwen3 (<https://arxiv.org/abs/2505.09388>), dense and MoE: Llama with norms on q and k.

use anyhow::Result;
use serde_json::json;

use super::Described;
use super::parts::attention::AttentionSizes;
use super::parts::feed_forward::{self, Mixture};
use super::parts::{Decoder, layers};
use crate::model::config::Config;
use crate::model::network::Mixer;
use crate::model::spec::Layout;

pub fn read_dense(config: &Config, _: Layout) -> Result<Described> {
    read(&config.with_defaults(json!({"head_dim": 128})), None)
}

pub fn read_moe(config: &Config, _: Layout) -> Result<Described> {
    let normalize = config.flag_or(&["norm_topk_prob"], false)?;
    read(config, Some(Mixture { normalize, has_shared_expert: false, fused: false }))
}

fn read(config: &Config, mixture: Option<Mixture>) -> Result<Described> {
    let mut decoder = Decoder::new(config)?;
    let hidden = decoder.hidden;
    let attention = AttentionSizes::rotary(config, None)?;
    for layer in 0..layers::count_with_full_attention(config)? {
        let mixer = attention.with_head_norms(&decoder.module("self_attn"), hidden);
        let module = decoder.module("mlp");
        let mlp = match mixture {
            Some(mixture) => mixture.or_dense(config, layer, &module, hidden)?,
            None => feed_forward::dense(config, &module, hidden)?,
        };
        decoder.add_layer(vec![Mixer::Attention(mixer)], mlp);
    }
    Ok(Described { network: decoder.finish(config, 1e-6)?, chunk_size: None })
}
