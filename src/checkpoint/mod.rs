//! From a folder of safetensors to one validated `Network`, without reading any weights.

pub mod architecture;
pub mod config;
mod demo;
pub mod encoding;
mod families;
mod hub;
pub mod presets;
mod shards;
pub mod source;
pub mod stored;
pub mod synth;
mod traverse;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use architecture::{Architecture, Network};
use config::Config;
use shards::Shards;
use stored::{StoredMatrix, StoredVector};

pub struct Checkpoint {
    pub architecture: Architecture,
    pub tensors: Network<StoredMatrix, StoredVector>,
    /// The bytes of the tensors that the model uses, as stored.
    pub weights_bytes: u64,
}

impl Checkpoint {
    /// Checks the name, type, shape and extent of every tensor against the config.
    pub fn open(folder: &Path) -> Result<Self> {
        let mut architecture = Architecture::read(&Config::read(&folder.join("config.json"))?)?;
        let shards = Shards::open(folder)?;
        let tensors = architecture.network.try_map(
            &mut |spec| StoredMatrix::locate(spec, &shards, &architecture.quantization),
            &mut |spec| StoredVector::locate(spec, &shards),
        )?;
        for (name, path) in shards.unused() {
            ensure!(
                name.starts_with("mtp.") || name.starts_with("lm_head."),
                "{} holds `{name}`, for which config.json has no place: \
                 check that the config and the weights belong together",
                path.display()
            );
        }
        // What is stored outranks the config, which may name no dtype or a stale one.
        architecture.dtype = tensors.embedding.encoding.float().unwrap_or(tensors.norm.dtype);
        Ok(Self { architecture, tensors, weights_bytes: shards.used_bytes() })
    }
}

/// The files in `folder` from which some engine could read weights.
pub fn weight_files(folder: &Path) -> Vec<PathBuf> {
    shards::with_extension(folder, &["safetensors", "gguf", "bin"])
}
