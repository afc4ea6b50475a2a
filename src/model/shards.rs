//! The headers of a checkpoint's safetensors files.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::prefix;
use super::spec::Layout;
use crate::util::{files, limits};

pub const INDEX: &str = "model.safetensors.index.json";
pub const SINGLE: &str = "model.safetensors";

pub struct Shard {
    pub path: PathBuf,
    pub file: File,
}

pub struct Entry {
    pub shard: Arc<Shard>,
    pub dtype: safetensors::Dtype,
    pub shape: Vec<usize>,
    pub offset: u64,
    bytes: u64,
    used: Cell<bool>,
}

pub struct Shards {
    folder: PathBuf,
    entries: BTreeMap<String, Entry>,
    /// Whether a header says that MLX wrote its file.
    saved_by_mlx: bool,
}

impl Shards {
    pub fn open(folder: &Path) -> Result<Self> {
        let (mut entries, mut saved_by_mlx) = (BTreeMap::new(), false);
        for path in shard_paths(folder)? {
            let file = File::open(&path).with_context(|| {
                format!("cannot open the shard {}: download it again", path.display())
            })?;
            let shard = Arc::new(Shard { path: path.clone(), file });
            let (start, header) = read_header(&shard)?;
            let format = header.metadata().as_ref().and_then(|metadata| metadata.get("format"));
            saved_by_mlx |= format.is_some_and(|format| format == "mlx");
            for (name, info) in header.tensors() {
                let (from, to) = info.data_offsets;
                let entry = Entry {
                    shard: shard.clone(),
                    dtype: info.dtype,
                    shape: info.shape.clone(),
                    offset: start + from as u64,
                    bytes: (to - from) as u64,
                    used: Cell::new(false),
                };
                if let Some(other) = entries.insert(name.clone(), entry) {
                    let (first, second) = (other.shard.path.display(), path.display());
                    bail!("`{name}` is in both {first} and {second}: remove the stale file");
                }
            }
        }
        Ok(Self { folder: folder.to_owned(), entries, saved_by_mlx })
    }

    /// The shape of a convolution tells best, as it does for mlx-lm's own loader.
    pub fn layout(&self) -> Layout {
        let convolutions = self.entries.iter().filter(|(name, _)| name.ends_with(".conv1d.weight"));
        for (_, entry) in convolutions {
            match entry.shape[..] {
                [_, (2..), 1] => return Layout::Mlx,
                [_, 1, (2..)] => return Layout::Transformers,
                _ => {}
            }
        }
        let quantized = self.names().any(|name| name.ends_with(".scales"));
        if self.saved_by_mlx || quantized { Layout::Mlx } else { Layout::Transformers }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// Looks `name` up and counts it as used.
    pub fn take(&self, name: &str) -> Result<&Entry> {
        let entry = self.entries.get(name).with_context(|| {
            format!(
                "{} has no tensor `{name}`: check that every shard is there and that config.json \
                 belongs to these weights",
                self.folder.display()
            )
        })?;
        entry.used.set(true);
        Ok(entry)
    }

    pub fn unused(&self) -> impl Iterator<Item = (&str, &Path)> {
        let unused = self.entries.iter().filter(|(_, entry)| !entry.used.get());
        unused.map(|(name, entry)| (name.as_str(), entry.shard.path.as_path()))
    }

    pub fn used_bytes(&self) -> u64 {
        self.entries.values().filter(|entry| entry.used.get()).map(|entry| entry.bytes).sum()
    }
}

/// The files that an index names.
pub fn indexed_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let map = files::read_json::<Index>(index, "a safetensors index")?.weight_map;
    let needed = map.into_iter().filter(|(tensor, _)| !prefix::is_extra(tensor));
    let names: BTreeSet<String> = needed.map(|(_, file)| file).collect();
    if let Some(name) = names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref()))
    {
        bail!("{} names `{name}`, which is not a file beside it", index.display());
    }
    Ok(names)
}

/// The files in `folder` whose extension is one of `extensions`, in any letter case.
pub fn with_extension(folder: &Path, extensions: &[&str]) -> Vec<PathBuf> {
    let listing = fs::read_dir(folder).into_iter().flatten().flatten();
    // Names that start with a dot are the `._` files that macOS leaves on other file systems.
    let visible = listing.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<_> = visible.map(|entry| entry.path()).collect();
    paths.retain(|path| {
        path.extension().is_some_and(|it| extensions.iter().any(|e| it.eq_ignore_ascii_case(e)))
    });
    paths.sort();
    paths
}

pub fn gguf_refusal(path: &Path) -> String {
    format!(
        "{} is GGUF, which only the arm llama.cpp takes: name that file and that arm, or use the model's safetensors",
        path.display()
    )
}

pub const PICKLE_ADVICE: &str = "pickled weights are not supported, since loading them runs code: \
    convert them with `safetensors.torch.save_file`, or use a safetensors release of the model";

fn shard_paths(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join(INDEX).exists() {
        let names = indexed_names(&folder.join(INDEX))?;
        let indexed: Vec<_> = names.iter().map(|name| folder.join(name)).collect();
        // A conversion that wrote other files may have copied its source's index beside them.
        let stale = !indexed.iter().any(|path| path.exists())
            && !with_extension(folder, &["safetensors"]).is_empty();
        let whole_instead =
            !indexed.iter().all(|path| path.exists()) && folder.join(SINGLE).exists();
        if !stale && !whole_instead {
            return Ok(indexed);
        }
    }
    if folder.join(SINGLE).exists() {
        return Ok(vec![folder.join(SINGLE)]);
    }
    let found = with_extension(folder, &["safetensors"]);
    if found.is_empty() {
        if let Some(path) = with_extension(folder, &["gguf"]).first() {
            bail!(gguf_refusal(path));
        }
        if let Some(path) = with_extension(folder, &["bin", "pt", "pth", "ckpt"]).first() {
            bail!("{}: {PICKLE_ADVICE}", path.display());
        }
        bail!("{} holds no {SINGLE}: download the weights too", folder.display());
    }
    Ok(found)
}

/// The header, and the offset at which the data starts.
fn read_header(shard: &Shard) -> Result<(u64, Metadata)> {
    let name = shard.path.display();
    let size = shard.file.metadata()?.len();
    let cut_off =
        |needed: u64| format!("{name} is cut off at {size} of {needed} bytes: download it again");
    let mut start = Vec::new();
    (&shard.file)
        .take(64)
        .read_to_end(&mut start)
        .with_context(|| format!("cannot read {name}"))?;
    files::refuse_lfs_pointer(&shard.path, &start)?;
    let length = u64::from_le_bytes(*start.first_chunk().with_context(|| cut_off(8))?);
    ensure!(
        length <= limits::HEADER_BYTES,
        "{name} claims a header of {length} bytes, past the limit of {}: it is damaged or not safetensors",
        limits::HEADER_BYTES
    );
    ensure!(8 + length <= size, cut_off(8 + length));
    let mut json = vec![0; length as usize];
    shard.file.read_exact_at(&mut json, 8).with_context(|| format!("cannot read {name}"))?;
    let header: Metadata = serde_json::from_slice(&json)
        .with_context(|| format!("{name} has a damaged safetensors header: download it again"))?;
    let needed = (8 + length).saturating_add(header.data_len() as u64);
    ensure!(needed <= size, cut_off(needed));
    Ok((8 + length, header))
}

/// The start of a safetensors file, up to its tensors.
pub fn header_of(mut file: impl Read) -> Result<Vec<u8>> {
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    ensure!(u64::from_le_bytes(length) <= limits::HEADER_BYTES, "it is not a safetensors file");
    let mut header = length.to_vec();
    header.resize(8 + u64::from_le_bytes(length) as usize, 0);
    file.read_exact(&mut header[8..])?;
    Ok(header)
}

/// The length of the file that begins with this header.
pub fn length_from(header: &[u8]) -> Result<u64> {
    let metadata: safetensors::tensor::Metadata = serde_json::from_slice(&header[8..])?;
    Ok((header.len() + metadata.data_len()) as u64)
}
