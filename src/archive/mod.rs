//! The stored format. `docs/archives.md` describes it.

pub mod assess;
pub mod attribution;
pub mod audit;
pub mod checksums;
pub mod log;
pub mod manifest;
pub mod plan;
pub mod sample;
pub mod writer;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use crate::checkpoint::encoding::Dtype;
use crate::{files, limits};
use manifest::Manifest;
use plan::Slot;
use sample::Sample;

pub const FORMAT: u32 = 1;
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const MANIFEST: &str = "manifest.json";
pub const SAMPLES: &str = "samples.jsonl";
pub const SUMMARY: &str = "summary.json";
pub const LOGS: &str = "logs";
pub const LOGITS: &str = "logits";

pub struct Archive {
    pub folder: PathBuf,
    pub manifest: Manifest,
    pub samples: Vec<Sample>,
    /// The length of `samples.jsonl` without a torn last line.
    pub whole_bytes: u64,
    /// What is wrong with each line of `samples.jsonl` that could not be read.
    pub damage: Vec<String>,
}

impl Archive {
    pub fn open(folder: &Path) -> Result<Self> {
        let archive = Self::open_damaged(folder)?;
        if let Some(first) = archive.damage.first() {
            bail!("{}: {first}: restore the file from a copy", folder.display());
        }
        Ok(archive)
    }

    pub fn open_damaged(folder: &Path) -> Result<Self> {
        let manifest = read_manifest(folder)?;
        let path = folder.join(SAMPLES);
        let bytes = if path.is_file() {
            fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?
        } else {
            Vec::new()
        };
        let lines: Vec<_> = bytes.split_inclusive(|&byte| byte == b'\n').collect();
        let parsed: Vec<serde_json::Result<Sample>> =
            lines.par_iter().map(|line| serde_json::from_slice(line)).collect();
        let (mut samples, mut damage, mut whole_bytes) =
            (Vec::with_capacity(lines.len()), Vec::new(), bytes.len());
        for (index, (line, parsed)) in lines.iter().zip(parsed).enumerate() {
            match parsed {
                Ok(sample) => samples.push(sample),
                Err(_) if !line.ends_with(b"\n") => whole_bytes -= line.len(),
                Err(_) if line.trim_ascii().is_empty() => {}
                Err(error) => damage
                    .push(format!("line {} of {SAMPLES} is not a sample ({error})", index + 1)),
            }
        }
        Ok(Self {
            folder: folder.to_owned(),
            manifest,
            samples,
            whole_bytes: whole_bytes as u64,
            damage,
        })
    }

    /// `None` unless the file is there and has the hash that it is named after.
    pub fn logits(&self, sha256: &str) -> Option<Vec<f32>> {
        let bytes = self.read(&logits_name(sha256))?;
        (files::sha256(&bytes) == sha256).then(|| Dtype::F32.decode(&bytes))
    }

    /// A plain file of the archive. A link could lead to anything, so it counts as absent.
    pub fn read(&self, name: &str) -> Option<Vec<u8>> {
        let path = self.folder.join(name);
        fs::symlink_metadata(&path)
            .ok()
            .filter(fs::Metadata::is_file)
            .and_then(|_| fs::read(path).ok())
    }
}

fn read_manifest(folder: &Path) -> Result<Manifest> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format: u64,
    }
    let path = folder.join(MANIFEST);
    ensure!(path.is_file(), "{} is not an archive: it has no {MANIFEST}", folder.display());
    let format = files::read_json::<Versioned>(&path, "an archive's manifest")?.format;
    ensure!(
        format <= FORMAT.into(),
        "{} is in format {format}, which is newer than the format {FORMAT} that ssd-bench {VERSION} reads: upgrade ssd-bench",
        folder.display()
    );
    let manifest: Manifest = files::read_json(&path, "an archive's manifest")?;
    let plan = &manifest.plan;
    let sound = (1..=limits::ARMS).contains(&plan.arms.len())
        && plan.arms.len() == manifest.arms.len()
        && (1..=limits::REPS).contains(&plan.reps)
        && plan.tokens.len().max(plan.prompts.len()) <= limits::LENGTHS
        && plan.cases().iter().all(|case| (1..=limits::TOKENS).contains(&case.tokens));
    ensure!(sound, "{} holds a plan that no sweep could have run", path.display());
    Ok(manifest)
}

/// Letters and digits alone, so that a name from a plan or an archive cannot leave the folder.
fn slug(text: &str, most: usize) -> String {
    text.chars()
        .take(most)
        .map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' })
        .collect()
}

pub fn logits_name(sha256: &str) -> String {
    format!("{LOGITS}/{}.f32", slug(sha256, 64))
}

/// The indices keep names apart whose slugs are alike.
pub fn log_name(case: usize, arm: usize, slot: &Slot) -> String {
    let prompt = slot
        .prompt
        .as_ref()
        .map_or(slot.tokens.to_string(), |name| format!("{}-{case}", slug(name, 24)));
    format!("{LOGS}/{}-{}-{prompt}-rep{}.log", arm + 1, slug(&slot.arm, 24), slot.rep)
}
