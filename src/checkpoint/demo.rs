//! The embedded checkpoint, unpacked once into the user's cache so that it loads like any folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::files;

macro_rules! embedded {
    ($($name:literal),*) => { [$(($name, include_bytes!(concat!("../../assets/demo/", $name)))),*] };
}

static FILES: [(&str, &[u8]); 4] =
    embedded!("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json");
/// Names the files without touching their pages, which would count toward a worker's memory.
const SUMS: &str = include_str!("../../assets/demo/SHA256SUMS");

pub fn folder() -> Result<PathBuf> {
    let name = format!("ssd-bench/demo-{}", &files::sha256(SUMS)[..12]);
    let cached = dirs::cache_dir().and_then(|cache| unpack(&cache.join(&name)).ok());
    cached.map_or_else(|| unpack(&std::env::temp_dir().join(&name)), Ok).context(
        "cannot unpack the demo checkpoint: set XDG_CACHE_HOME or TMPDIR to a writable folder",
    )
}

fn unpack(folder: &Path) -> Result<PathBuf> {
    for ((name, bytes), line) in FILES.iter().zip(SUMS.lines()) {
        let path = folder.join(name);
        if !files::sha256_of_file(&path).is_ok_and(|hash| line.starts_with(&hash)) {
            fs::create_dir_all(folder)?;
            // Other processes may be unpacking too, so each writes under a name of its own.
            let partial = tempfile::NamedTempFile::new_in(folder)?;
            fs::write(&partial, bytes)?;
            partial.persist(path)?;
        }
    }
    Ok(folder.to_owned())
}

#[test]
fn the_checksums_name_the_embedded_files() {
    let lines = FILES.map(|(name, bytes)| format!("{}  {name}\n", files::sha256(bytes)));
    assert_eq!(lines.concat(), SUMS);
}
