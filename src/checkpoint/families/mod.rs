//! One file for each family: its config dialect and its tensor names.

mod granite;
mod mamba2;
mod nemotron_h;
mod parts;

use anyhow::{Context, Result, bail, ensure};

use super::architecture::{Architecture, MatrixSpec, Mixer, Network, VectorSpec};
use super::config::{Config, USE_A_PLAN};
use super::encoding::{Dtype, Quantization};
use crate::limits;

/// What a family's file reads: the network and its chunk size.
type Family = (Network<MatrixSpec, VectorSpec>, usize);

pub fn read(config: &Config) -> Result<Architecture> {
    let (family, (network, chunk_size)) = match config.text(&["model_type"])? {
        Some("nemotron_h") => ("nemotron_h", nemotron_h::read(config)?),
        Some("granitemoehybrid") => ("granitemoehybrid", granite::read(config)?),
        None | Some("mamba2")
            if config.get("d_model").is_some() && config.get("hidden_size").is_none() =>
        {
            ("mamba2", mamba2::read_original(config)?)
        }
        Some("mamba2") => ("mamba2", mamba2::read(config)?),
        Some(other) => bail!(
            "the model type `{other}` is not supported: the built-in arms run nemotron_h, mamba2 \
             and granitemoehybrid. {USE_A_PLAN}"
        ),
        None => bail!("`model_type` is missing: is this a model's config?"),
    };
    let scan = network.blocks.iter().find_map(|block| match &block.mixer {
        Mixer::Mamba(mamba) => Some(mamba.shape),
        _ => None,
    });
    Ok(Architecture {
        family,
        scan: scan.with_context(|| format!("it has no Mamba-2 layer, so no scan. {USE_A_PLAN}"))?,
        network,
        chunk_size,
        context: config.context()?,
        dtype: Dtype::of_config(config)?,
        quantization: Quantization::read(config)?,
        synthetic: config.is_synthetic(),
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

pub const PATTERN_KEY: &str = "hybrid_override_pattern";
pub const LIST_KEYS: [&str; 2] = ["layers_block_type", "layer_types"];

/// The kinds of the layers, from whichever keys give them.
fn layer_kinds(config: &Config) -> Result<Vec<Kind>> {
    let pattern = config.text(&[PATTERN_KEY])?.map(|text| text.matches(|_| true).collect());
    let mut readings = [config.texts(&LIST_KEYS)?, pattern].into_iter().flatten().map(|names| {
        ensure!(names.len() <= limits::LAYERS, "more layers than the limit of {}", limits::LAYERS);
        let kinds = names.into_iter().map(|name| match name {
            "M" | "mamba" | "linear_attention" => Ok(Kind::Mamba),
            "*" | "attention" | "full_attention" => Ok(Kind::Attention),
            "-" | "mlp" => Ok(Kind::Mlp),
            "E" | "moe" => Ok(Kind::Experts),
            other => bail!("the layer type `{other}` is not supported. {USE_A_PLAN}"),
        });
        kinds.collect::<Result<Vec<_>>>()
    });
    let kinds = readings.next().with_context(|| {
        format!("the layers are not listed: it needs `{PATTERN_KEY}` or `{}`", LIST_KEYS[1])
    })??;
    if let Some(other) = readings.next() {
        ensure!(other? == kinds, "`{PATTERN_KEY}` disagrees with the list of layers: remove one");
    }
    if let Some(count) = config.layers("num_hidden_layers")? {
        ensure!(
            count == kinds.len(),
            "`num_hidden_layers` is {count}, but {} layers are listed",
            kinds.len()
        );
    }
    Ok(kinds)
}
