//! The four core cases through an arm that only runs samples: a built-in one, or a plan's command.

use anyhow::Result;

use super::reference::Reference;
use super::{USUAL_CHUNK, limit};
use crate::analysis::outputs::largest_difference;
use crate::archive::key::{CellKey, Slot};
use crate::archive::protocol::logits_from_bytes;
use crate::model::Checkpoint;
use crate::model::prompt::{Prompt, PromptMaker};
use crate::sweep::arm::ReadyArm;
use crate::sweep::judge::assess;
use crate::sweep::judge::printed::Printed;
use crate::sweep::runner::{SampleRunner, Task};
use crate::util::interrupt::Interrupted;
use crate::verify::{Check, Mark, excess};

struct Case {
    name: &'static str,
    /// The tokens that go through first. They end inside a chunk.
    carried: usize,
    prompt: Prompt,
    logits: Vec<f32>,
}

/// The `runner` has the `checkpoint` as its model.
pub fn check(
    checkpoint: &Checkpoint,
    arms: &[&ReadyArm],
    runner: &SampleRunner,
    mut add: impl FnMut(Check),
) -> Result<()> {
    let (architecture, mut reference) = (&checkpoint.architecture, Reference::load(checkpoint)?);
    let chunk = architecture.chunk_size.unwrap_or(USUAL_CHUNK);
    let (short, long, carried) = (chunk.div_ceil(8), 2 * chunk + 5, chunk / 2 + 3);
    architecture.check_length(carried + long)?;
    let folder = runner.model.clone().map(|(_, folder)| folder).unwrap_or_default();
    let mut prompts = PromptMaker::new(folder, None, Some(architecture.vocabulary()));
    prompts.prepare(carried + long, Vec::new())?;
    for (name, carried, tokens) in [
        ("short, empty state", 0, short),
        ("long, empty state", 0, long),
        ("short, carried state", carried, short),
        ("long, carried state", carried, long),
    ] {
        let prompt = prompts.of_length(carried + tokens)?;
        let case = Case {
            name,
            carried,
            logits: reference.logits(&prompt.ids, &[], None)?.remove(0),
            prompt,
        };
        for arm in arms {
            add(check_arm(arm, runner, &case)?);
        }
    }
    Ok(())
}

fn check_arm(arm: &ReadyArm, runner: &SampleRunner, case: &Case) -> Result<Check> {
    let plan = &arm.plan;
    let marked = |result, reason: Option<&str>| Check {
        reason: reason.map(Into::into),
        ..Check::new(case.name, &plan.label(), case.name, result)
    };
    if plan.server().is_some() {
        return Ok(marked(Mark::CannotRun, Some("a server gives no logits")));
    }
    if case.carried > 0 && arm.engine.is_none() && !plan.uses("split") {
        return Ok(marked(Mark::CannotRun, Some("its command takes no {split}")));
    }
    let cell = CellKey {
        arm: plan.name.clone(),
        tokens: case.prompt.ids.len(),
        prompt: None,
        parameters: plan.parameters.clone(),
    };
    let task =
        Task { split: case.carried, ..Task::new(Slot { cell, rep: 1 }, Some(&case.prompt), 1) };
    let finished = runner.run(arm, task)?.ok_or(Interrupted)?;
    let printed = Printed::read(plan, &finished.log);
    Ok(
        match (
            &printed.unsupported,
            assess::failure(plan, &finished.log, &printed),
            &finished.logits,
        ) {
            (Some(reason), ..) => marked(Mark::CannotRun, Some(reason)),
            (_, Some((_, reason)), _) => marked(Mark::Wrong, Some(&reason)),
            (_, _, None) => marked(Mark::CannotRun, Some("it printed no logits")),
            (_, _, Some(logits)) => {
                let (error, scale) = largest_difference(&case.logits, &logits_from_bytes(logits));
                let limit = limit(printed.measured.dtype.unwrap_or_default(), scale);
                let reason = format!("in the last position's logits, {}", excess(error, limit));
                let check = if error <= limit {
                    marked(Mark::Right, None)
                } else {
                    marked(Mark::Wrong, Some(&reason))
                };
                Check { output_error: Some(error), limit: Some(limit), ..check }
            }
        },
    )
}
