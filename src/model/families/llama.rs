//! Llama, and the models that use its layout, such as SmolLM2.

use anyhow::Result;

use super::Described;
use super::parts::attention::AttentionSizes;
use super::parts::{Decoder, feed_forward, layers};
use crate::model::config::Config;
use crate::model::network::Mixer;
use crate::model::spec::Layout;

pub fn read(config: &Config, _: Layout) -> Result<Described> {
    let mut decoder = Decoder::new(config)?;
    let hidden = decoder.hidden;
    let attention = AttentionSizes::rotary(config, None)?;
    for _ in 0..layers::count_with_full_attention(config)? {
        let mixer = Mixer::Attention(attention.plain(&decoder.module("self_attn"), hidden));
        let mlp = feed_forward::dense(config, &decoder.module("mlp"), hidden)?;
        decoder.add_layer(vec![mixer], mlp);
    }
    Ok(Described { network: decoder.finish(config, 1e-6)?, chunk_size: None })
}
