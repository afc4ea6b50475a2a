//! The stored record, and nothing else. `docs/archives.md` describes it.
//!
//! The archives in `tests/archives` keep a change to these types from changing the format.

pub mod builtin;
pub mod checksums;
pub mod device;
pub mod key;
pub mod log;
pub mod manifest;
pub mod merge;
pub mod plan;
pub mod protocol;
pub mod sample;
pub mod serving;
pub mod trace;
pub mod writer;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use crate::util::{files, limits};
use manifest::Manifest;
use plan::PlannedSlot;
use sample::Sample;
use trace::TracedCell;

pub const FORMAT: u32 = 2;
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const MANIFEST: &str = "manifest.json";
pub const SAMPLES: &str = "samples.jsonl";
pub const TRACES: &str = "traces.jsonl";
pub const SUMMARY: &str = "summary.json";
pub const LOGS: &str = "logs";
pub const LOGITS: &str = "logits";
/// The record of the same arms in f32, as an archive without pages.
pub const IN_F32: &str = "f32";
pub const SHARDS: &str = "shards";

pub struct Archive {
    pub folder: PathBuf,
    pub manifest: Manifest,
    pub samples: Vec<Sample>,
    pub traces: Vec<TracedCell>,
    pub in_f32: Option<Box<Archive>>,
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
        let path = folder.join(MANIFEST);
        ensure!(path.is_file(), "{} is not an archive: it has no {MANIFEST}", folder.display());
        let manifest = read_manifest(&path)?;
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
        let mut traces = Vec::new();
        let text = fs::read_to_string(folder.join(TRACES)).unwrap_or_default();
        for (index, line) in text.lines().enumerate() {
            match serde_json::from_str(line).ok().filter(TracedCell::is_sound) {
                Some(traced) => traces.push(traced),
                None => damage.push(format!("line {} of {TRACES} is not a trace", index + 1)),
            }
        }
        let has_f32 = manifest.holds_f32()
            && folder.join(IN_F32).join(MANIFEST).exists()
            && !folder.join(IN_F32).is_symlink();
        let in_f32 = has_f32.then(|| Self::open_damaged(&folder.join(IN_F32))).transpose()?;
        damage
            .extend(in_f32.iter().flat_map(|it| &it.damage).map(|it| format!("in {IN_F32}, {it}")));
        Ok(Self {
            in_f32: in_f32.map(Box::new),
            traces,
            folder: folder.to_owned(),
            manifest,
            samples,
            whole_bytes: whole_bytes as u64,
            damage,
        })
    }

    pub fn is_complete(&self) -> bool {
        self.samples.len() >= self.manifest.slots().count()
            && self.traces.len() >= self.manifest.traced_slots().count()
            && self.in_f32.as_ref().map_or(!self.manifest.holds_f32(), |it| it.is_complete())
    }

    /// `None` unless the file is there and has the hash that it is named after.
    pub fn logits(&self, sha256: &str) -> Option<Vec<f32>> {
        let bytes = self.read(&logits_name(sha256))?;
        (files::sha256(&bytes) == sha256).then(|| protocol::logits_from_bytes(&bytes))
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

pub fn read_manifest(path: &Path) -> Result<Manifest> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format: u64,
    }
    let format = files::read_json::<Versioned>(path, "an archive's manifest")?.format;
    ensure!(
        format <= FORMAT.into(),
        "{} is in format {format}, which is newer than the format {FORMAT} that ssd-bench {VERSION} reads: upgrade ssd-bench",
        path.display()
    );
    let manifest: Manifest = files::read_json(path, "an archive's manifest")?;
    let plan = &manifest.plan;
    let cases = plan.tokens.len() + plan.prompts.len();
    let has_every_case = |len: usize| len == 0 || len == cases;
    let sound = (1..=limits::SETTINGS).contains(&plan.arms.len())
        && format >= 1
        && manifest
            .arms
            .iter()
            .all(|it| has_every_case(it.estimated_bytes.len()) && has_every_case(it.ledgers.len()))
        && plan.tokens.is_sorted_by(|a, b| a < b)
        && plan.arms.len() == manifest.arms.len()
        && (1..=limits::REPS).contains(&plan.reps)
        && plan.tokens.len().max(plan.prompts.len()) <= limits::LENGTHS
        && plan.cases().iter().all(|case| (1..=limits::TOKENS).contains(&case.tokens));
    ensure!(sound, "{} holds a plan that no sweep could have run", path.display());
    Ok(manifest)
}

/// The name under which a value of one of the record's enums is stored.
pub fn stored_name(value: impl serde::Serialize) -> String {
    key::typed(&serde_json::to_value(value).unwrap_or_default())
}

/// Letters and digits alone, so that a name from a plan or an archive cannot leave the folder.
pub fn slug(text: &str, most: usize) -> String {
    text.chars()
        .take(most)
        .map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' })
        .collect()
}

pub fn logits_name(sha256: &str) -> String {
    format!("{LOGITS}/{}.f32", slug(sha256, 64))
}

/// The indices keep names apart whose slugs are alike.
pub fn log_name(PlannedSlot { case, arm, slot }: &PlannedSlot) -> String {
    let prompt = match &slot.cell.prompt {
        Some(name) => format!("{}-{case}", slug(name, 24)),
        None => slot.cell.tokens.to_string(),
    };
    format!("{LOGS}/{}-{}-{prompt}-rep{}.log", arm + 1, slug(&slot.cell.arm, 24), slot.rep)
}

pub fn shard_manifest_name(index: usize) -> String {
    format!("{SHARDS}/{index}.json")
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
