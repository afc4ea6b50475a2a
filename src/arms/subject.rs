//! The model that the arms are asked about, which need have no weights.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::checkpoint::config::Config;
use crate::checkpoint::{Checkpoint, source};
use crate::predict::Device;

/// What a dry run is to suppose of the model and the host.
#[derive(Clone, Copy, Default)]
pub struct Supposing {
    /// That mlx-lm has quantized the weights to this many bits.
    pub bits: Option<usize>,
    /// That it has only this many of its first layers.
    pub layers: Option<usize>,
    pub device: Option<Device>,
}

pub struct Subject {
    /// The model's own folder, or one that holds only its config.
    pub folder: PathBuf,
    pub supposing: Supposing,
    /// Present where the config is all that there need be.
    described: Option<(Config, TempDir)>,
    /// Read only on request, since our own engines know fewer families than the others.
    checkpoint: OnceCell<Checkpoint>,
}

impl Subject {
    pub fn stored(folder: PathBuf) -> Self {
        Self {
            folder,
            supposing: Supposing::default(),
            described: None,
            checkpoint: OnceCell::new(),
        }
    }

    /// From a preset, a config file, a folder or a hub id.
    pub fn described(model: &str, supposing: Supposing) -> Result<Self> {
        let config = source::config(model)?.reshaped(supposing.layers, None)?;
        let scratch =
            tempfile::tempdir().context("cannot make a temporary folder: check TMPDIR")?;
        let folder = if config.path.ends_with("config.json") && supposing.layers.is_none() {
            std::path::absolute(&config.path)?.parent().unwrap_or(Path::new("/")).into()
        } else {
            std::fs::write(scratch.path().join("config.json"), config.to_python_json()?)?;
            scratch.path().into()
        };
        Ok(Self { supposing, described: Some((config, scratch)), ..Self::stored(folder) })
    }

    pub fn checkpoint(&self) -> Result<&Checkpoint> {
        if let Some(checkpoint) = self.checkpoint.get() {
            return Ok(checkpoint);
        }
        let checkpoint = match &self.described {
            Some((config, _)) => {
                source::for_dry_run(config, self.supposing.layers.is_some(), self.supposing.bits)?
            }
            None => Checkpoint::open(&self.folder)?,
        };
        Ok(self.checkpoint.get_or_init(|| checkpoint))
    }

    /// A model that is named only for its tokenizer may have none.
    pub fn config(&self) -> Option<Config> {
        Config::read(&self.folder.join("config.json")).ok()
    }

    pub fn is_synthetic(&self) -> bool {
        self.config().is_some_and(|config| config.is_synthetic())
    }

    pub fn context(&self) -> Option<usize> {
        self.config()?.stated_size(&["max_position_embeddings", "n_positions"])
    }
}
