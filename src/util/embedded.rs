//! Files that the binary carries, unpacked once into the user's cache.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::util::files;

/// A file's name, its bytes, and their SHA-256.
pub type File<'a> = (&'a str, &'a [u8], &'a str);

/// Where this tool keeps what it can make again.
pub fn cache_folders() -> impl Iterator<Item = PathBuf> {
    dirs::cache_dir()
        .into_iter()
        .chain([std::env::temp_dir()])
        .map(|folder| folder.join("ssd-bench"))
}

/// The folder that holds `contents`. Bytes are touched only if their file is missing or changed.
pub fn unpack(folder_name: &str, contents: &[File]) -> Result<PathBuf> {
    let mut attempts = cache_folders().map(|cache| write(&cache.join(folder_name), contents));
    attempts.find_map(Result::ok).with_context(|| {
        format!("cannot unpack {folder_name}: set XDG_CACHE_HOME or TMPDIR to a writable folder")
    })
}

fn write(folder: &Path, contents: &[File]) -> Result<PathBuf> {
    for (name, bytes, sha256) in contents {
        let path = folder.join(name);
        if !files::sha256_of_file(&path).is_ok_and(|hash| hash == *sha256) {
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            // Other processes may be unpacking too, so each writes under a name of its own.
            let partial = tempfile::NamedTempFile::new_in(folder)?;
            fs::write(&partial, bytes)?;
            partial.persist(path)?;
        }
    }
    Ok(folder.to_owned())
}
