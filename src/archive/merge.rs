//! Joining the shards of one sweep into one archive.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::manifest::{Manifest, MergedShard};
use super::writer::{Lock, Writer};
use super::{
    Archive, IN_F32, MANIFEST, SAMPLES, SHARDS, checksums, log_name, logits_name, read_manifest,
    shard_manifest_name,
};
use crate::util::files;
use crate::util::units::listed;

/// The manifest of the whole sweep, from that of each shard with a name for it.
pub fn manifests(shards: &[(String, Manifest)]) -> Result<Manifest> {
    let (first_name, first) = shards.first().context("there are no shards to merge")?;
    let mut merged: Vec<(&str, MergedShard)> = Vec::new();
    for (name, manifest) in shards {
        let shard = manifest
            .shard
            .clone()
            .with_context(|| format!("{name} is not a shard: it was swept without --shard"))?;
        if let Some(what) = first.what_differs(manifest) {
            bail!("{name} and {first_name} are not shards of one sweep: {what} differs");
        }
        let count = first.shard.as_ref().map_or(0, |it| it.count);
        ensure!(
            shard.count == count,
            "{name} is one of {} shards, but {first_name} is one of {count}",
            shard.count
        );
        if let Some((other, _)) = merged.iter().find(|(_, it)| it.shard.index == shard.index) {
            bail!("shard {}/{count} is doubled: it is both {other} and {name}", shard.index);
        }
        merged.push((
            name,
            MergedShard { shard, host: manifest.host.clone(), budget_bytes: manifest.budget_bytes },
        ));
    }
    let mut merged: Vec<_> = merged.into_iter().map(|(_, shard)| shard).collect();
    merged.sort_by_key(|it| it.shard.index);
    let count = merged[0].shard.count.min(crate::util::limits::SHARDS);
    let missing = (1..=count).filter(|index| merged.iter().all(|it| it.shard.index != *index));
    let missing = listed(missing.map(|index| format!("{index}/{count}")));
    ensure!(missing.is_empty(), "shard {missing} is missing: sweep it, and name its folder too");
    let mut cases: Vec<_> = merged.iter().flat_map(|it| it.shard.cases.clone()).collect();
    cases.sort_unstable();
    ensure!(
        cases.into_iter().eq(0..first.plan.cases().len()),
        "the shards do not hold each of the plan's lengths once"
    );

    let all = || shards.iter().map(|(_, manifest)| manifest);
    let base = all().min_by_key(|it| it.shard.as_ref().map(|shard| shard.index)).unwrap_or(first);
    let mut whole = Manifest { shard: None, merged, ..base.clone() };
    whole.command = without_shard_flag(&base.command);
    whole.created = all().map(|it| &it.created).min().unwrap_or(&base.created).clone();
    whole.budget_bytes = all().map(|it| it.budget_bytes).min().unwrap_or(0);
    for (index, facts) in whole.arms.iter_mut().enumerate() {
        facts.longest_fitting_tokens =
            all().map(|it| it.arms[index].longest_fitting_tokens).min().flatten();
    }
    Ok(whole)
}

fn without_shard_flag(command: &[String]) -> Vec<String> {
    let mut words = command.to_vec();
    if let Some(at) =
        words.iter().position(|word| word == "--shard" || word.starts_with("--shard="))
    {
        let length = if words[at] == "--shard" { 2 } else { 1 };
        words.drain(at..words.len().min(at + length));
    }
    words
}

/// The manifest of the whole sweep, if these are all its shards and each is finished.
pub fn check(shards: &[Archive]) -> Result<Manifest> {
    let named: Vec<_> =
        shards.iter().map(|it| (it.folder.display().to_string(), it.manifest.clone())).collect();
    let manifest = manifests(&named)?;
    for shard in shards {
        let is_whole = shard
            .manifest
            .slots()
            .map(|it| it.slot)
            .eq(shard.samples.iter().map(|it| it.slot.clone()));
        ensure!(
            is_whole && shard.is_complete(),
            "{} is unfinished: repeat its sweep with --resume",
            shard.folder.display()
        );
    }
    Ok(manifest)
}

/// Makes way for a merge to `manifest`, if `out` holds one that was cut off. Its shards have all that it held.
pub fn clear_unfinished(out: &Path, manifest: &Manifest) -> Result<bool> {
    let is_this_merge = serde_json::to_value(read_manifest(&out.join(MANIFEST))?)?
        == serde_json::to_value(manifest)?;
    // The checksums are written last.
    let is_unfinished = is_this_merge && !out.join(checksums::FILE).exists();
    if is_unfinished {
        let _lock = Lock::take(out)?;
        files::replace(&out.join(SAMPLES), "")?;
    }
    Ok(is_unfinished)
}

/// Writes the record of the whole sweep to `out`.
pub fn write(shards: &[Archive], out: &Path) -> Result<(Writer, Archive)> {
    let mut writer = if out.join(MANIFEST).exists() {
        Writer::resume(Lock::take(out)?, &Archive::open(out)?)?
    } else {
        Writer::create(out, &check(shards)?)?.0
    };
    fs::create_dir_all(out.join(SHARDS))
        .with_context(|| format!("cannot write {}", out.display()))?;
    let read = |shard: &Archive, name: &str| {
        shard.read(name).with_context(|| format!("{} lacks {name}", shard.folder.display()))
    };
    let mut samples = Vec::new();
    for shard in shards {
        let index = shard.manifest.shard.as_ref().map_or(0, |it| it.index);
        files::replace(&out.join(shard_manifest_name(index)), read(shard, MANIFEST)?)?;
        if let Some(in_f32) = &shard.in_f32 {
            for name in checksums::compute(&in_f32.folder)?.keys() {
                let path = out.join(IN_F32).join(name);
                fs::create_dir_all(path.parent().unwrap_or(out))?;
                files::replace(&path, read(in_f32, name)?)?;
            }
        }
        for (planned, sample) in shard.manifest.slots().zip(&shard.samples) {
            if sample.run.is_some() {
                files::replace(&out.join(log_name(&planned)), read(shard, &log_name(&planned))?)?;
            }
            if let Some(hash) = &sample.measured.logits_sha256 {
                writer.write_logits(&read(shard, &logits_name(hash))?)?;
            }
            samples.push((planned.case, sample));
        }
    }
    samples.sort_by_key(|(case, _)| *case);
    samples.iter().try_for_each(|(_, sample)| writer.append(sample))?;
    let mut traces: Vec<_> = shards.iter().flat_map(|shard| shard.traces.clone()).collect();
    if !traces.is_empty() {
        traces.sort_by_key(|traced| traced.cell.tokens);
        writer.write_traces(&traces)?;
    }
    Ok((writer, Archive::open(out)?))
}
