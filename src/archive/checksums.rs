//! `SHA256SUMS`, in the format of `sha256sum`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use crate::util::files;

pub const FILE: &str = "SHA256SUMS";

/// Hash by file name.
pub type Sums = BTreeMap<String, String>;

/// They keep git from changing an archive's line ends and from leaving out its logs. No checksum
/// covers them, since other ways to send a folder drop files whose names start with a dot.
pub const GIT_FILES: [(&str, &str); 2] = [
    (
        ".gitattributes",
        "# Checksums cover these files, so git must not change their line ends.\n* -text -ident -filter\n",
    ),
    (
        ".gitignore",
        "# Every file is part of the archive, whatever the repository ignores.\n!*\n.DS_Store\n._*\nThumbs.db\ndesktop.ini\n*.partial\n",
    ),
];

/// What Finder, Explorer and unfinished writes leave behind.
pub fn is_litter(name: &str) -> bool {
    [".DS_Store", "Thumbs.db", "desktop.ini"].iter().any(|it| name.eq_ignore_ascii_case(it))
        || name.starts_with("._")
        || name.ends_with(files::PARTIAL)
}

/// Whether the file at this path in an archive is one that gets a checksum.
pub fn covers(path: &str) -> bool {
    let is_for_git = path == ".git" || GIT_FILES.iter().any(|(name, _)| *name == path);
    path != FILE && !is_for_git && !is_litter(path.rsplit('/').next().unwrap_or(path))
}

/// The hashes of the plain files in and below `folder`.
pub fn compute(folder: &Path) -> Result<Sums> {
    files::sha256_of_files(folder, covers)
}

pub fn write(folder: &Path) -> Result<()> {
    for (name, text) in GIT_FILES {
        files::replace(&folder.join(name), text)?;
    }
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
