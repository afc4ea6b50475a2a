//! The driver: from a plan to an archive of samples. It never loads weights.

mod admission;
pub mod bench;
mod placeholders;
pub mod plan_file;
pub mod prepare;
mod provenance;
mod scrub;
pub mod settings;

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::archive::attribution::Rules;
use crate::archive::manifest::Manifest;
use crate::archive::plan::Slot;
use crate::archive::sample::Sample;
use crate::archive::writer::{Lock, Writer};
use crate::archive::{Archive, assess, log_name};
use crate::interrupt;
use admission::History;
use bench::Trial;
use prepare::Prepared;

pub struct Sweep {
    prepared: Prepared,
    pub writer: Writer,
    pub archive: Archive,
}

/// Told of each sample before and after it runs.
pub trait Progress {
    fn starting(&self, slot: &Slot);
    fn finished(&self, sample: &Sample);
}

impl Sweep {
    pub fn start(prepared: Prepared, out: &Path) -> Result<Self> {
        let (writer, archive) = Writer::create(out, &prepared.manifest)?;
        Ok(Self { prepared, writer, archive })
    }

    pub fn resume(mut prepared: Prepared, out: &Path) -> Result<Self> {
        let lock = Lock::take(out)?;
        let archive = Archive::open(out)?;
        if let Some(what) = what_changed(&archive.manifest, &prepared.manifest) {
            bail!(
                "cannot resume {}: {what} has changed. It was started by `{}`; repeat that with --resume, or choose another --out",
                out.display(),
                archive.manifest.command_line()
            );
        }
        // One archive has one budget, whatever is available now.
        prepared.stage.bench.budget_bytes = archive.manifest.budget_bytes;
        Ok(Self { prepared, writer: Writer::resume(lock, &archive)?, archive })
    }

    /// Runs every slot that has no sample yet, until Ctrl-C.
    pub fn run(&mut self, progress: &dyn Progress) -> Result<()> {
        let Self { prepared: Prepared { stage, plan, prompts, .. }, writer, archive } = self;
        let (rules, cases) = (Rules::of(&archive.manifest), plan.cases());
        let done: HashSet<Slot> =
            archive.samples.iter().map(|sample| sample.slot.clone()).collect();
        let mut histories: Vec<_> = plan.arms.iter().map(|_| History::default()).collect();
        for (history, arm) in histories.iter_mut().zip(&plan.arms) {
            archive
                .samples
                .iter()
                .filter(|sample| sample.slot.arm == arm.name)
                .for_each(|sample| history.add(sample));
        }
        for (case, arm, slot) in plan.slots().filter(|(_, _, slot)| !done.contains(slot)) {
            if interrupt::requested() {
                break;
            }
            progress.starting(&slot);
            let decision = histories[arm].decide(&archive.manifest, case, arm, &slot);
            let sample = match decision.refusal {
                Some(reason) => Sample::not_admitted(slot, reason, decision.predicted_bytes),
                None => {
                    let name = log_name(case, arm, &slot);
                    let trial = Trial {
                        slot,
                        prompt: prompts.get(case),
                        generate: cases[case].generate,
                        split: 0,
                    };
                    let Some(finished) = stage.bench.run(&plan.arms[arm], trial)? else { break };
                    let text = finished.log.to_text()?;
                    finished
                        .logits
                        .map(|logits| writer.write_logits(&logits))
                        .transpose()
                        .context(KEPT)?;
                    writer.write_log(&name, &text).context(KEPT)?;
                    assess::sample(
                        &archive.manifest.plan.arms[arm],
                        &rules[arm],
                        &text,
                        decision.predicted_bytes,
                    )?
                }
            };
            if let Err(error) = writer.append(&sample) {
                // A log without its sample would look like a deleted sample to `audit`.
                let _ =
                    std::fs::remove_file(archive.folder.join(log_name(case, arm, &sample.slot)));
                return Err(error.context(KEPT));
            }
            histories[arm].add(&sample);
            progress.finished(&sample);
            archive.samples.push(sample);
        }
        Ok(())
    }
}

pub const KEPT: &str =
    "the samples so far are kept; if the disk is full, free some space and add --resume";

fn what_changed(then: &Manifest, now: &Manifest) -> Option<&'static str> {
    let programs = |manifest: &Manifest| -> Vec<String> {
        manifest
            .arms
            .iter()
            .flat_map(|arm| &arm.programs)
            .map(|program| program.sha256.clone())
            .collect()
    };
    let model = |manifest: &Manifest| manifest.model.as_ref().map(|model| model.files.clone());
    let engines = |manifest: &Manifest| {
        manifest.arms.iter().map(|arm| arm.engine.clone()).collect::<Vec<_>>()
    };
    let changes = [
        (model(then) != model(now), "the checkpoint"),
        (then.plan != now.plan, "the plan"),
        (then.tool_sha256 != now.tool_sha256, "the ssd-bench binary"),
        (programs(then) != programs(now), "an arm's binary or script"),
        (then.prompts != now.prompts, "the prompt"),
        (engines(then) != engines(now), "the engine's device or threads"),
    ];
    changes.into_iter().find_map(|(changed, what)| changed.then_some(what))
}
