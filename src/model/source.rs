//! What `--model` names: `demo`, a folder, a GGUF or a hub id.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::architecture::Architecture;
use super::config::Config;
use super::gguf::{self, Gguf};
use super::hub::{self, Repository};
use super::synth::Packing;
use super::{Checkpoint, demo, encoding, presets, shards};
use crate::util::console::note;

pub const DEMO: &str = "demo";
pub const NO_GGUF: &str =
    "llama.cpp needs a GGUF: give --model a .gguf file, or a hub id like owner/name:Q4_K_M";

/// How much of a hub model to download.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Config,
    Tokenizer,
    /// A GGUF, whole.
    Gguf,
    /// The weights, whatever the family.
    Weights,
    /// The weights, if the built-in arms can run them.
    Runnable,
}

pub struct Located {
    /// For a GGUF, its first file.
    pub folder: PathBuf,
    /// The hub's commit.
    pub commit: Option<String>,
}

/// Relative paths start at `base`.
pub fn locate(model: &str, base: &Path, need: Need) -> Result<Located> {
    let local = |folder| Ok(Located { folder, commit: None });
    if model == DEMO {
        return local(demo::folder()?);
    }
    let path = path_of(model, base)?;
    if gguf::is_named_by(model) {
        ensure!(need != Need::Runnable, shards::gguf_refusal(Path::new(model)));
        if let Some((repository, quantization)) =
            hub::split_quantization(model).filter(|_| !path.exists())
        {
            let (folder, commit) = repository.download_gguf(quantization)?;
            return Ok(Located { folder, commit: Some(commit) });
        }
        ensure!(path.exists(), "there is no file {model}");
        return local(gguf::part_paths(&path).swap_remove(0));
    }
    ensure!(need != Need::Gguf, NO_GGUF);
    if path.is_dir() {
        if need == Need::Runnable
            && !path.join("config.json").exists()
            && let Some(gguf) = shards::with_extension(&path, &["gguf"]).first()
        {
            bail!(shards::gguf_refusal(gguf));
        }
        return local(path);
    }
    if path.exists() {
        bail!("{model} is a file: give the folder that holds the model's config.json");
    }
    let Some(repository) = Repository::parse(model) else {
        bail!(
            "there is no folder {model}: a model is a folder, a .gguf file, a hub id (org/name) or `{DEMO}`. A dry run also takes a config file, or a preset: {}",
            presets::NAMES.join(", ")
        );
    };
    let folder = repository.download(need)?;
    let commit = folder.file_name().map(|name| name.to_string_lossy().into_owned());
    Ok(Located { folder, commit })
}

fn path_of(model: &str, base: &Path) -> Result<PathBuf> {
    Ok(match (model.strip_prefix("~/"), dirs::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => std::path::absolute(base.join(model))?.components().collect(),
    })
}

/// The headers of the GGUF that `model` names, without a download of its weights.
pub fn gguf_headers(model: &str) -> Result<Gguf> {
    match hub::split_quantization(model).filter(|_| !Path::new(model).exists()) {
        Some((repository, quantization)) => repository.gguf_headers(quantization),
        None => Gguf::open(&locate(model, Path::new("."), Need::Gguf)?.folder),
    }
}

/// The config of a preset, a JSON file or anything that `locate` takes.
pub fn config(model: &str) -> Result<Config> {
    let path = Path::new(model);
    if path.is_file() && !model.to_lowercase().ends_with(".gguf") {
        return Config::read(path);
    }
    match presets::config(model) {
        Some(config) if !path.exists() => Ok(config),
        _ => Config::read(&locate(model, Path::new("."), Need::Config)?.folder.join("config.json")),
    }
}

/// Copies the config of a hub model into `scratch`, with hollow shards that give its tensors' sizes.
pub fn move_beside_its_headers(model: &str, config: &mut Config, scratch: &Path) -> Result<()> {
    let repository = Repository::parse(model).filter(|_| !Path::new(model).exists());
    let (Some(repository), Some(snapshot)) = (repository, config.path.parent()) else {
        return Ok(());
    };
    let folder = scratch.join("hollow");
    std::fs::create_dir(&folder)?;
    if let Err(error) = repository.write_hollow_shards(snapshot, &folder) {
        note(&format!(
            "warning: the weights are sized from the config alone, for want of {error:#}"
        ));
        return Ok(());
    }
    for entry in
        std::fs::read_dir(snapshot)?.flatten().filter(|it| !folder.join(it.file_name()).exists())
    {
        std::os::unix::fs::symlink(entry.path(), folder.join(entry.file_name()))?;
    }
    config.path = folder.join("config.json");
    Ok(())
}

/// The checkpoint that `config` describes, with another `packing` if one is given. One that
/// `is_cut` to fewer layers is not the one in its folder.
pub fn for_dry_run(config: &Config, is_cut: bool, packing: Option<Packing>) -> Result<Checkpoint> {
    let folder = config.path.parent().filter(|_| config.path.ends_with("config.json"));
    if let Some(folder) = folder.filter(|_| packing.is_none()) {
        encoding::refuse_foreign_quantization(folder)?;
        // Where the weights are at hand, their headers outrank the config.
        match Checkpoint::open(folder) {
            Ok(checkpoint) if !is_cut => return Ok(checkpoint),
            Err(error) if error.is::<encoding::ForeignFormat>() => return Err(error),
            Err(error) if !super::weight_files(folder).is_empty() => {
                Architecture::read(config)?;
                note(&format!(
                    "warning: the weights are sized from the config alone, since {error:#}"
                ));
            }
            _ => {}
        }
    }
    Checkpoint::described(&config.clone().reshaped(None, packing)?)
}

pub(super) fn check_runnable(config: &Path) -> Result<()> {
    Architecture::read(&Config::read(config)?).map(drop)
}
