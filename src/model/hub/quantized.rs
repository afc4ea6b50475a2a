//! A GGUF on the hub, named as llama.cpp names it: `owner/name:Q4_K_M`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use walkdir::WalkDir;

use super::{Repository, offline, offline_advice, put};
use crate::model::gguf::header::Header;
use crate::model::gguf::{self, Gguf};

/// Whether the file holds a model in that quantization. `Q4_K` is in neither `IQ4_K` nor `Q4_K_M`.
fn has_quantization(name: &str, quantization: &str) -> bool {
    let (name, quantization) = (name.to_lowercase(), quantization.to_lowercase());
    let is_whole = |(at, _): (usize, &str)| {
        !name[..at].ends_with(char::is_alphanumeric)
            && name[at + quantization.len()..].starts_with(['.', '-'])
    };
    name.match_indices(&quantization).any(is_whole)
}

impl Repository {
    /// Its first part, with the commit.
    pub fn download_gguf(&self, quantization: &str) -> Result<(PathBuf, String)> {
        let (commit, names) = self.find_gguf(quantization)?;
        for name in &names {
            ensure!(self.get(&commit, name)?, "{} lacks {name}{}", self.id, offline_advice());
        }
        Ok((self.snapshot(&commit).join(&names[0]), commit))
    }

    /// It fetches no weights.
    pub fn gguf_headers(&self, quantization: &str) -> Result<Gguf> {
        let (commit, names) = self.find_gguf(quantization)?;
        let downloaded = self.snapshot(&commit).join(&names[0]);
        if gguf::part_paths(&downloaded).iter().all(|path| path.exists()) {
            return Gguf::open(&downloaded);
        }
        let header = |name: &String| {
            self.gguf_header(&commit, name)
                .with_context(|| format!("cannot read {name} of {}", self.id))
        };
        Gguf::of(names.iter().map(header).collect::<Result<_>>()?)
    }

    /// It is kept in the cache, after the length of its file.
    fn gguf_header(&self, commit: &str, name: &str) -> Result<Header> {
        let kept = self.headers(commit).join(name);
        if let Some((length, header)) = fs::read(&kept).unwrap_or_default().split_first_chunk() {
            return Ok(Header::read(header, u64::from_le_bytes(*length))?.0);
        }
        ensure!(!offline(), "it is not cached while HF_HUB_OFFLINE is set");
        let path = self.path(commit, name);
        let length = self.client.metadata(&path)?.ok().and_then(|it| it.bytes);
        let length = length.context("the hub does not give its size")?;
        let (header, bytes) = Header::read(self.client.reader(&path), length)?;
        put(&kept, |new| fs::write(new, [&length.to_le_bytes()[..], &bytes].concat()))?;
        Ok(header)
    }

    /// The commit, and the names of the model's parts. Without the hub, they are those in the cache.
    fn find_gguf(&self, quantization: &str) -> Result<(String, Vec<String>)> {
        let (reference, id) = (self.folder.join("refs").join(&self.revision), &self.id);
        let listed = (!offline()).then(|| self.client.listing(id, &self.revision));
        let (commit, mut names) = match (listed, fs::read_to_string(&reference)) {
            (Some(Ok((commit, names))), _) => {
                put(&reference, |new| fs::write(new, &commit))?;
                (commit, names)
            }
            (_, Ok(commit)) => (commit.trim().into(), self.cached_names(commit.trim())),
            (Some(Err(error)), _) => return Err(error),
            (None, _) => bail!("{id} is not a folder{}", offline_advice()),
        };
        names.retain(|name| name.ends_with(".gguf") && !name.contains("mmproj"));
        names.sort_by_key(|name| (name.len(), name.clone()));
        let Some(name) = names.iter().find(|name| has_quantization(name, quantization)) else {
            let offered = if names.is_empty() { "no GGUF".into() } else { names.join(", ") };
            bail!("{id} has no GGUF in `{quantization}`{}. It has {offered}", offline_advice());
        };
        Ok((commit, gguf::part_names(name)))
    }

    fn cached_names(&self, commit: &str) -> Vec<String> {
        let mut names = Vec::new();
        for folder in [self.snapshot(commit), self.headers(commit)] {
            let paths = WalkDir::new(&folder).into_iter().flatten().map(|it| it.into_path());
            names.extend(
                paths.filter_map(|it| Some(it.strip_prefix(&folder).ok()?.to_str()?.into())),
            );
        }
        names
    }
}
