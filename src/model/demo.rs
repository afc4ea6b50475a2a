//! The embedded checkpoint, unpacked once into the user's cache so that it loads like any folder.

use std::path::PathBuf;

use anyhow::Result;

use crate::util::{embedded, files};

macro_rules! embedded {
    ($($name:literal),*) => { [$(($name, include_bytes!(concat!("../../assets/demo/", $name)))),*] };
}

static FILES: [(&str, &[u8]); 4] =
    embedded!("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json");
/// Names the files without touching their pages, which would count toward a worker's memory.
const SUMS: &str = include_str!("../../assets/demo/SHA256SUMS");

pub fn folder() -> Result<PathBuf> {
    let hashes = SUMS.lines().filter_map(|line| line.split(' ').next());
    let contents: Vec<_> =
        FILES.iter().zip(hashes).map(|((name, bytes), hash)| (*name, *bytes, hash)).collect();
    embedded::unpack(&format!("demo-{}", &files::sha256(SUMS)[..12]), &contents)
}

#[test]
fn the_checksums_name_the_embedded_files() {
    let lines = FILES.map(|(name, bytes)| format!("{}  {name}\n", files::sha256(bytes)));
    assert_eq!(lines.concat(), SUMS);
}
