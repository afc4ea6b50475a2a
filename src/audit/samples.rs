//! The samples against the plan, their logs, and the decisions of admission.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use super::{differences, earlier};
use crate::archive::checksums::Sums;
use crate::archive::key::Slot;
use crate::archive::manifest::Manifest;
use crate::archive::plan::PlannedSlot;
use crate::archive::sample::{Sample, Status};
use crate::archive::{Archive, LOGS, SAMPLES, VERSION, log_name, logits_name};
use crate::sweep::judge::admission::{Decision, History};
use crate::sweep::judge::assess::Assessor;
use crate::util::units::{self, size};

/// The samples that ran under one manifest: all of an archive's, or one shard's.
pub struct Part<'a> {
    pub archive: &'a Archive,
    pub manifest: &'a Manifest,
    pub manifest_sha256: Option<&'a String>,
    pub samples: Vec<&'a Sample>,
}

impl Part<'_> {
    /// Each sample that the plan has a place for, with that place.
    pub fn placed(&self) -> Vec<(PlannedSlot, &Sample)> {
        let mut places: HashMap<Slot, PlannedSlot> =
            self.manifest.slots().map(|it| (it.slot.clone(), it)).collect();
        self.samples
            .iter()
            .filter_map(|sample| Some((places.remove(&sample.slot)?, *sample)))
            .collect()
    }
}

/// None is dropped, doubled, foreign or out of order, and no process or log is used twice or left over.
pub fn against_the_plan(archive: &Archive, sums: &Sums, claims_complete: bool) -> Vec<String> {
    let planned: Vec<_> = archive.manifest.slots().collect();
    let places: HashMap<&Slot, usize> =
        planned.iter().enumerate().map(|(place, it)| (&it.slot, place)).collect();
    let mut findings = Vec::new();
    let (mut found, mut processes, mut logs, mut furthest) =
        (HashSet::new(), HashMap::new(), HashSet::new(), 0);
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
            let bare = Sample::not_admitted(
                slot.clone(),
                sample.reason.clone().unwrap_or_default(),
                sample.predicted_bytes,
            );
            if *sample != (Sample { probes: sample.probes.clone(), ..bare }) {
                findings.push(format!(
                    "{slot} was never started, yet has a status or figures of a run"
                ));
            }
            continue;
        };
        // Process ids come round again, but not within a second on one host.
        let second = run.started.split('.').next();
        if let Some(other) =
            processes.insert((run.pid, second, &run.manifest_sha256), slot).filter(|_| run.pid != 0)
        {
            findings.push(format!("process {} is used twice: for {other} and for {slot}", run.pid));
        }
        logs.insert(log_name(&planned[place]));
    }
    let expected = if claims_complete { planned.len() } else { furthest };
    let dropped = (0..expected).filter(|place| !found.contains(place));
    findings
        .extend(dropped.map(|place| format!("{} is missing from {SAMPLES}", planned[place].slot)));
    let orphans = sums.keys().filter(|name| name.starts_with(LOGS) && !logs.contains(*name));
    findings.extend(orphans.map(|name| format!("{name} belongs to no sample")));
    findings
}

pub fn against_their_logs(part: &Part, sums: &Sums) -> Vec<String> {
    let (assessors, placed) = (Assessor::all(part.manifest), part.placed());
    let started = placed.par_iter().filter(|(_, sample)| sample.run.is_some());
    let findings = started.flat_map_iter(|(planned, sample)| {
        let mut problems =
            against_its_log(part, sample, &log_name(planned), &assessors[planned.arm]);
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
    findings.collect()
}

fn against_its_log(part: &Part, sample: &Sample, name: &str, assessor: &Assessor) -> Vec<String> {
    let Some(bytes) = part.archive.read(name) else {
        return vec![format!("its log, {name}, is missing")];
    };
    let derived = match assessor.sample(&String::from_utf8_lossy(&bytes)) {
        Ok(derived) => Sample {
            predicted_bytes: sample.predicted_bytes,
            probes: sample.probes.clone(),
            ..derived
        },
        Err(error) => return vec![format!("its log, {name}, cannot be read: {error}")],
    };
    if derived == *sample {
        return Vec::new();
    }
    if derived.slot != sample.slot {
        return vec![format!("{name} is the log of {}", derived.slot)];
    }
    let mut found = if part.manifest.tool_version == VERSION {
        differences::between(sample, &derived)
    } else {
        earlier::sample_differences(part.manifest, sample, derived.clone())
    };
    // A list that is stored only when it has entries would not be missed.
    found.extend(
        (sample.measured.choices != derived.measured.choices)
            .then(|| "its log-probabilities are others".into()),
    );
    found.iter().map(|it| format!("{it} by its log, {name}")).collect()
}

pub fn groundless_refusal(manifest: &Manifest) -> String {
    let budget = size(manifest.budget_bytes);
    format!(
        "it is recorded as not admitted, but nothing shows that it would pass the budget of {budget}"
    )
}

/// Decides about every sample again, from those before it.
pub fn against_admission(part: &Part) -> Vec<String> {
    let manifest = part.manifest;
    let mut histories: Vec<_> = manifest.plan.arms.iter().map(|_| History::default()).collect();
    let mut findings = Vec::new();
    for (planned, sample) in part.placed() {
        let history = &mut histories[planned.arm];
        let mut report = |problem: String| findings.push(format!("{}: {problem}", sample.slot));
        if manifest.tool_version != VERSION {
            sample.probes.iter().for_each(|probe| history.add_probe(*probe));
            earlier::admission_problem(history, manifest, &planned, sample)
                .into_iter()
                .for_each(report);
            history.add(sample);
            continue;
        }
        for (done, probe) in sample.probes.iter().enumerate() {
            if !matches!(history.decide(manifest, &planned, &sample.probes[..done]), Decision::Probe(tokens) if tokens == probe.tokens)
            {
                report(format!(
                    "admission had no reason to probe at {}",
                    units::tokens(probe.tokens)
                ));
            }
            history.add_probe(*probe);
        }
        let predicted = history.predict(manifest, &planned);
        if sample.predicted_bytes != predicted {
            let show = |bytes: Option<u64>| {
                bytes.map_or("nothing".into(), |bytes| format!("{bytes} bytes"))
            };
            report(format!(
                "its prediction is {}, but the earlier samples give {}",
                show(sample.predicted_bytes),
                show(predicted)
            ));
        }
        let refused = sample.status == Status::NotAdmitted;
        match history.decide(manifest, &planned, &sample.probes) {
            Decision::Refuse(reason) if !refused => {
                report(format!("it was started, but admission refuses it: {reason}"))
            }
            Decision::Refuse(reason) if sample.reason != Some(reason.clone()) => {
                report(format!("its reason is not that of admission, which is: {reason}"));
            }
            Decision::Start | Decision::Probe(_) if refused => report(groundless_refusal(manifest)),
            Decision::Probe(tokens) => {
                report(format!("its probe at {} is missing", units::tokens(tokens)))
            }
            _ => {}
        }
        history.add(sample);
    }
    findings
}
