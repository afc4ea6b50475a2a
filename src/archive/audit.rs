//! Checking an archive against itself. Nothing in it is run.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use rayon::prelude::*;
use serde::Serialize;
use serde_json::Value;

use super::attribution::Rules;
use super::checksums::{self, Sums};
use super::plan::Slot;
use super::sample::{Sample, Status};
use super::{Archive, LOGS, SAMPLES, SUMMARY, VERSION, assess, log_name, logits_name};
use crate::report::{self, summary::Summary};

/// Sentences for people, which another version may word differently.
const PROSE: [&str; 7] =
    ["tool_version", "finding", "failures", "warnings", "reason", "detail", "absent"];

#[derive(Serialize)]
pub struct Audit {
    pub findings: Vec<String>,
    pub notes: Vec<String>,
    pub files: usize,
    pub samples: usize,
}

pub fn audit(archive: &Archive) -> Result<Audit> {
    let sums = checksums::compute(&archive.folder)?;
    let stored: Value = archive
        .read(SUMMARY)
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .unwrap_or_default();
    let (mut findings, mut notes) = (archive.damage.clone(), Vec::new());
    findings.extend(check_sums(archive, &sums));
    findings.extend(check_samples(archive, &sums, stored["complete"] != false));

    let summary = Summary::of(archive);
    let writer = stored["tool_version"].as_str().unwrap_or(VERSION);
    if stored.is_object() {
        let recomputed = serde_json::from_str(&serde_json::to_string(&summary)?)?;
        let differences = differences(&stored, &recomputed, writer != VERSION);
        findings.extend(differences.iter().map(|it| format!("{SUMMARY}: {it} by the samples")));
    }
    if writer == VERSION {
        for (name, text) in report::render(archive, &summary)? {
            match archive.read(&name) {
                None => findings.push(format!("{name} is missing: `ssd-bench report` writes it")),
                Some(bytes) if bytes != text.as_bytes() => {
                    findings.push(format!("{name} is not what the samples give"))
                }
                Some(_) => {}
            }
        }
    } else {
        notes.push(format!(
            "ssd-bench {writer} rendered the reports and this is {VERSION}, so they were checked by checksum \
             only; the figures and verdict in {SUMMARY} were recomputed"
        ));
    }
    notes.push(format!("the sweep's own verdict is {}", summary.verdict.name()));
    Ok(Audit { findings, notes, files: sums.len(), samples: archive.samples.len() })
}

fn check_sums(archive: &Archive, actual: &Sums) -> Vec<String> {
    let list = checksums::FILE;
    let Some(listed) =
        archive.read(list).map(|bytes| checksums::parse(&String::from_utf8_lossy(&bytes)))
    else {
        return vec![format!("{list} is missing: the sweep was cut off, or the file was removed")];
    };
    let changed = listed.iter().filter(|(name, _)| *name != list).filter_map(|(name, hash)| {
        match actual.get(name) {
            None => Some(format!("{name} is in {list}, but is missing")),
            Some(found) => (found != hash).then(|| format!("{name} does not match its checksum")),
        }
    });
    let unlisted = actual.keys().filter(|name| !listed.contains_key(*name));
    changed.chain(unlisted.map(|name| format!("{name} is not in {list}"))).collect()
}

/// Holds the samples against the plan, and each against its log.
fn check_samples(archive: &Archive, sums: &Sums, claims_complete: bool) -> Vec<String> {
    let (manifest, mut findings) = (&archive.manifest, Vec::new());
    let planned: Vec<_> = manifest.plan.slots().collect();
    let places: HashMap<&Slot, usize> =
        planned.iter().enumerate().map(|(place, (_, _, slot))| (slot, place)).collect();
    let (mut found, mut processes, mut logs, mut started) =
        (HashSet::new(), HashMap::new(), HashSet::new(), Vec::new());
    let mut furthest = 0;
    for sample in &archive.samples {
        let slot = &sample.slot;
        let Some(&place) = places.get(slot) else {
            findings.push(format!("{slot} is in {SAMPLES}, but not in the plan"));
            continue;
        };
        if !found.insert(place) {
            findings.push(format!("{slot} is doubled in {SAMPLES}"));
        } else if place < furthest {
            findings.push(format!("{slot} is out of the plan's order in {SAMPLES}"));
        }
        furthest = furthest.max(place);
        let Some(run) = &sample.run else {
            if *sample
                != Sample::not_admitted(
                    slot.clone(),
                    sample.reason.clone().unwrap_or_default(),
                    sample.predicted_bytes,
                )
            {
                findings.push(format!(
                    "{slot} was never started, yet is not a bare {}",
                    Status::NotAdmitted.name()
                ));
            }
            continue;
        };
        // Process ids come round again, but not within a second.
        let second = run.started.split('.').next();
        if let Some(other) = processes.insert((run.pid, second), slot).filter(|_| run.pid != 0) {
            findings.push(format!("process {} is used twice: for {other} and for {slot}", run.pid));
        }
        let (case, arm, _) = planned[place];
        logs.insert(log_name(case, arm, slot));
        started.push((sample, case, arm));
    }
    let expected = if claims_complete { planned.len() } else { furthest };
    let dropped = (0..expected).filter(|place| !found.contains(place));
    findings.extend(dropped.map(|place| format!("{} is missing from {SAMPLES}", planned[place].2)));
    let orphans = sums.keys().filter(|name| name.starts_with(LOGS) && !logs.contains(*name));
    findings.extend(orphans.map(|name| format!("{name} belongs to no sample")));

    let rules = Rules::of(manifest);
    let against_logs = started.par_iter().flat_map_iter(|&(sample, case, arm)| {
        let mut problems =
            check_log(archive, sample, &log_name(case, arm, &sample.slot), arm, &rules[arm]);
        let logits = sample
            .measured
            .logits_sha256
            .as_ref()
            .filter(|hash| sums.get(&logits_name(hash)) != Some(hash));
        problems.extend(
            logits.map(|hash| format!("its logits, {}, are missing or changed", logits_name(hash))),
        );
        problems.into_iter().map(|problem| format!("{}: {problem}", sample.slot))
    });
    findings.par_extend(against_logs);
    findings
}

fn check_log(
    archive: &Archive,
    sample: &Sample,
    name: &str,
    arm: usize,
    rules: &Rules,
) -> Vec<String> {
    let Some(bytes) = archive.read(name) else {
        return vec![format!("its log, {name}, is missing")];
    };
    let text = String::from_utf8_lossy(&bytes);
    match assess::sample(&archive.manifest.plan.arms[arm], rules, &text, sample.predicted_bytes) {
        Err(error) => vec![format!("its log, {name}, cannot be read: {error}")],
        Ok(redone) if redone == *sample => Vec::new(),
        Ok(redone) if redone.slot != sample.slot => {
            vec![format!("{name} is the log of {}", redone.slot)]
        }
        Ok(redone) => {
            let [stored, redone] =
                [sample, &redone].map(|it| serde_json::to_value(it).unwrap_or_default());
            let differences =
                differences(&stored, &redone, archive.manifest.tool_version != VERSION);
            differences.iter().map(|it| format!("{it} by its log, {name}")).collect()
        }
    }
}

/// Where `stored` departs from `recomputed`. Fields that only `recomputed` has are a later
/// version's, and are passed over.
fn differences(stored: &Value, recomputed: &Value, skip_prose: bool) -> Vec<String> {
    let (mut found, mut pending) = (Vec::new(), vec![(String::new(), stored, recomputed)]);
    while let Some((path, stored, recomputed)) = pending.pop() {
        match (stored, recomputed) {
            _ if stored == recomputed => {}
            (Value::Object(fields), Value::Object(_)) => {
                let compared =
                    fields.iter().filter(|(key, _)| !(skip_prose && PROSE.contains(&key.as_str())));
                pending.extend(
                    compared
                        .rev()
                        .map(|(key, value)| (format!("{path}.{key}"), value, &recomputed[key])),
                );
            }
            (Value::Array(items), Value::Array(others)) if items.len() == others.len() => {
                let pairs = items.iter().zip(others).enumerate().rev();
                pending.extend(
                    pairs.map(|(index, (item, other))| (format!("{path}[{index}]"), item, other)),
                );
            }
            _ => {
                let short = |value: &Value| value.to_string().chars().take(80).collect::<String>();
                found.push(format!(
                    "{} is {}, but is {}",
                    path.trim_start_matches('.'),
                    short(stored),
                    short(recomputed)
                ));
            }
        }
    }
    found
}
