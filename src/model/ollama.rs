//! Finding a model in Ollama's local store.

use std::path::{Path, PathBuf};

use serde_json::Value;
use walkdir::WalkDir;

use crate::util::files;

/// The owner of a model whose name has none.
const DEFAULT_OWNER: &str = "library";
/// Where its Linux service keeps models.
const SERVICE_STORE: &str = "/usr/share/ollama/.ollama/models";

/// The GGUF of a name like `qwen3.5:35b`, if it has been pulled.
pub fn find(name: &str) -> Option<PathBuf> {
    let (model, tag) = name.split_once(':').unwrap_or((name, "latest"));
    let owner = if model.contains('/') { "" } else { DEFAULT_OWNER };
    let ending = Path::new(owner).join(model.to_lowercase()).join(tag.to_lowercase());
    let own = dirs::home_dir().map(|home| home.join(".ollama/models"));
    let stores =
        [std::env::var_os("OLLAMA_MODELS").map(PathBuf::from), own, Some(SERVICE_STORE.into())];
    stores.into_iter().flatten().find_map(|store| {
        // A manifest is at host/owner/model/tag. One from the hub is named with its host.
        let is_named = |path: &PathBuf| {
            let path = PathBuf::from(path.to_string_lossy().to_lowercase());
            let is_from_the_hub = path.ancestors().nth(3).is_some_and(|it| it.ends_with("hf.co"));
            path.ends_with(&ending) && is_from_the_hub == ending.starts_with("hf.co")
        };
        let manifests = WalkDir::new(store.join("manifests")).min_depth(4).max_depth(4);
        let path = manifests.into_iter().flatten().map(|it| it.into_path()).find(is_named)?;
        let manifest: Value = files::read_json(&path, "a manifest").ok()?;
        let is_the_model = |it: &&Value| it["mediaType"] == "application/vnd.ollama.image.model";
        let digest =
            manifest["layers"].as_array()?.iter().find(is_the_model)?["digest"].as_str()?;
        std::path::absolute(store.join("blobs").join(digest.replace([':', '/'], "-"))).ok()
    })
}
