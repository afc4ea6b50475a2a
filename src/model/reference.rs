//! What `--model` names, decided once.

use std::path::{Path, PathBuf};

use super::hub::HubId;
use super::presets;

const DEMO: &str = "demo";

/// A model as the user named it.
#[derive(Clone, Debug)]
pub struct ModelRef {
    pub name: String,
    pub kind: Kind,
}

#[derive(Clone, Debug)]
pub enum Kind {
    Demo,
    Preset,
    ConfigFile(PathBuf),
    Folder(PathBuf),
    /// Any one of its parts.
    Gguf(PathBuf),
    Hub(HubId),
    /// With its quantization.
    HubGguf(HubId, String),
    /// This is an error only where the model is needed.
    Unknown,
}

impl Default for ModelRef {
    fn default() -> Self {
        Self { name: DEMO.into(), kind: Kind::Demo }
    }
}

impl ModelRef {
    pub fn parse(name: &str) -> Self {
        Self::parse_in(Path::new("."), name)
    }

    /// A relative path starts at `base`. A path that exists outranks a preset or a hub id.
    pub fn parse_in(base: &Path, name: &str) -> Self {
        let path = match (name.strip_prefix("~/"), dirs::home_dir()) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => base.join(name),
        };
        let path: PathBuf = std::path::absolute(&path).unwrap_or(path).components().collect();
        let quantized = name.trim_start_matches("hf.co/").split_once(':');
        let quantized = quantized.and_then(|(id, tag)| Some((HubId::parse(id)?, tag.to_owned())));
        let kind = match quantized {
            _ if name == DEMO => Kind::Demo,
            _ if path.is_dir() => Kind::Folder(path),
            Some((id, quantization)) if !path.exists() => Kind::HubGguf(id, quantization),
            _ if name.to_lowercase().ends_with(".gguf") => Kind::Gguf(path),
            _ if path.exists() => Kind::ConfigFile(path),
            _ if presets::config(name).is_some() => Kind::Preset,
            _ => HubId::parse(name).map_or(Kind::Unknown, Kind::Hub),
        };
        Self { name: name.into(), kind }
    }

    pub fn is_gguf(&self) -> bool {
        matches!(self.kind, Kind::Gguf(_) | Kind::HubGguf(..))
    }

    /// Whether it is only a config, with no weights to load.
    pub fn is_only_a_shape(&self) -> bool {
        matches!(self.kind, Kind::Preset | Kind::ConfigFile(_))
    }
}

impl std::fmt::Display for ModelRef {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.name)
    }
}
