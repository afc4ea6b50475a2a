//! Bamba: Mamba-2 layers, and attention in those that `attn_layer_indices` lists.

use anyhow::Result;

use super::Described;
use super::parts::attention::AttentionSizes;
use super::parts::mamba::MambaSizes;
use super::parts::{Decoder, feed_forward, layers};
use crate::model::config::Config;
use crate::model::network::Mixer;
use crate::model::spec::Layout;

pub fn read(config: &Config, _: Layout) -> Result<Described> {
    let mut decoder = Decoder::with_jamba_names(config)?;
    let (hidden, count) = (decoder.hidden, layers::count(config)?);
    let with_attention = layers::indices(config, "attn_layer_indices", count)?;
    let mamba = MambaSizes::from_bamba_keys(config)?.checked_against_width(config)?;
    // transformers rotates half of a head unless `rope_parameters` itself says otherwise.
    let mut rotary_config = config.clone();
    rotary_config.values.remove("partial_rotary_factor");
    let attention = AttentionSizes::rotary(&rotary_config, Some(0.5))?;
    for layer in 0..count {
        let mixer = if with_attention.contains(&layer) {
            Mixer::Attention(attention.plain(&decoder.module("self_attn"), hidden))
        } else {
            Mixer::Mamba(mamba.mixer(&decoder.module("mamba"), hidden)?)
        };
        let mlp = feed_forward::dense(config, &decoder.module("feed_forward"), hidden)?;
        decoder.add_layer(vec![mixer], mlp);
    }
    let chunk_size = Some(config.size_or(&["mamba_chunk_size"], 256)?);
    Ok(Described { network: decoder.finish(config, 1e-5)?, chunk_size })
}
