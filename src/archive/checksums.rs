//! `SHA256SUMS`, in the format of `sha256sum`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rayon::prelude::*;

use crate::files;

pub const FILE: &str = "SHA256SUMS";

/// Hash by file name.
pub type Sums = BTreeMap<String, String>;

/// What Finder and unfinished writes leave behind.
pub fn is_litter(name: &str) -> bool {
    name == ".DS_Store" || name.starts_with("._") || name.ends_with(files::PARTIAL)
}

/// The hashes of all plain files in and below `folder`, but for the list itself.
pub fn compute(folder: &Path) -> Result<Sums> {
    let (mut names, mut folders) = (Vec::new(), vec![String::new()]);
    while let Some(prefix) = folders.pop() {
        for entry in fs::read_dir(folder.join(&prefix))
            .with_context(|| format!("cannot list {}", folder.display()))?
        {
            let entry = entry?;
            let (name, kind) =
                (entry.file_name().to_string_lossy().into_owned(), entry.file_type()?);
            if kind.is_dir() {
                folders.push(format!("{prefix}{name}/"));
            } else if kind.is_file() && !is_litter(&name) && name != FILE {
                names.push(format!("{prefix}{name}"));
            }
        }
    }
    names
        .into_par_iter()
        .map(|name| files::sha256_of_file(&folder.join(&name)).map(|hash| (name, hash)))
        .collect()
}

pub fn write(folder: &Path) -> Result<()> {
    let lines = compute(folder)?.into_iter().map(|(name, hash)| format!("{hash}  {name}\n"));
    files::replace(&folder.join(FILE), lines.collect::<String>())
}

pub fn parse(text: &str) -> Sums {
    let entries = text.lines().filter_map(|line| line.split_once(' '));
    entries
        .map(|(hash, name)| {
            (
                name.trim_start_matches([' ', '*']).trim_start_matches("./").into(),
                hash.to_lowercase(),
            )
        })
        .collect()
}
