//! The four core cases through a whole model, on logits.
//!
//! The reference is the `cpu` engine with the oracle in place of its scan, fed the whole prompt at
//! once, so that a carried case checks the conv and KV caches too.

use anyhow::{Result, bail};

use super::{Check, CoreCase, Mark, Section, core_cases, delta, ssd};
use crate::analysis::outputs::{largest_difference, logit_tolerance};
use crate::archive::key::{CellKey, Slot};
use crate::archive::protocol::logits_from_bytes;
use crate::model::Checkpoint;
use crate::model::encoding::Dtype;
use crate::model::prompt::{Prompt, PromptMaker};
use crate::runtime::Model;
use crate::runtime::arm::{ArmKind, Strategy};
use crate::runtime::backend::cpu::Cpu;
use crate::runtime::backend::{Engine, ScanInput, ScanRule};
use crate::runtime::scanner::Scanner;
use crate::sweep::arm::ReadyArm;
use crate::sweep::judge::assess;
use crate::sweep::judge::printed::Printed;
use crate::sweep::runner::{SampleRunner, Task};

/// Stands for the chunk size in a model that has none. The long cases then span several tiles of
/// attention.
const CASES_WITHOUT_A_SCAN: usize = 160;

struct Recurrence;

impl<E: Engine> Scanner<E> for Recurrence {
    fn scan(
        &mut self,
        engine: &E,
        input: ScanInput<E>,
        state: &mut E::Tensor,
    ) -> Result<E::Tensor> {
        let (batch, tokens, inner) = (input.batch, input.tokens, input.rule.inner());
        let (channels, dt) = (engine.to_host(&input.channels)?, engine.to_host(&input.dt)?);
        let (dt_bias, a_log) = (engine.widen(input.dt_bias)?, engine.widen(input.a_log)?);
        let mut wide: Vec<_> = engine.to_host(state)?.into_iter().map(f64::from).collect();
        let y = match input.rule {
            ScanRule::Ssd { shape, d } => {
                let (xbc, d) = (channels, engine.widen(d)?);
                let inputs =
                    ssd::problem::Inputs { shape, batch, tokens, xbc, dt, dt_bias, a_log, d };
                ssd::oracle::recur(&inputs, &mut wide)
            }
            ScanRule::Delta { shape, beta } => {
                let (qkv, beta) = (channels, engine.to_host(&beta)?);
                let inputs =
                    delta::problem::Inputs { shape, tokens, qkv, dt, beta, dt_bias, a_log };
                delta::oracle::recur(&inputs, &mut wide)
            }
        };
        let narrow = |values: Vec<f64>, cols| {
            engine.tensor(values.into_iter().map(|it| it as f32).collect(), cols, Dtype::F32)
        };
        let state_cols = wide.len() / engine.rows(state);
        *state = narrow(wide, state_cols)?;
        narrow(y, inner)
    }
}

struct Reference {
    case: CoreCase,
    prompt: Prompt,
    logits: Vec<f32>,
}

impl Reference {
    fn judge(&self, arm: &str, logits: &[f32], dtype: Dtype) -> Check {
        let (difference, scale) = largest_difference(&self.logits, logits);
        // Tighter in f32 than a sweep's, since these prompts are short.
        let tolerance = if dtype == Dtype::F32 {
            1e-4 * scale.max(10.0)
        } else {
            logit_tolerance(dtype) * scale
        };
        let result = if difference <= tolerance { Mark::Right } else { Mark::Wrong };
        Check::new(self.case.name, arm, result, Some(difference))
    }
}

pub fn check(checkpoint: &Checkpoint, arms: &[ReadyArm], runner: &SampleRunner) -> Result<Section> {
    let synthetic = if checkpoint.architecture.synthetic { " (synthetic weights)" } else { "" };
    let mut section = Section::new(&format!(
        "the whole model{synthetic}: the largest difference of the last position's logits"
    ));
    let references = references(checkpoint, runner)?;
    for arm in arms {
        for reference in &references {
            section.add(check_arm(arm, runner, reference)?);
        }
    }
    if section.checks.iter().all(|check| check.result == Mark::CannotRun) {
        section.failures.push("no arm could run any case, so nothing was verified".into());
    }
    Ok(section)
}

fn references(checkpoint: &Checkpoint, runner: &SampleRunner) -> Result<Vec<Reference>> {
    let (architecture, model) =
        (&checkpoint.architecture, Model::load(Cpu::new(Dtype::F32)?, checkpoint)?);
    let cases = core_cases(architecture.chunk_size.unwrap_or(CASES_WITHOUT_A_SCAN));
    let folder = runner.model.clone().map(|(_, folder)| folder).unwrap_or_default();
    let mut prompts = PromptMaker::new(folder, None, Some(architecture.vocabulary()));
    let longest = cases.iter().map(|case| case.carried + case.tokens).max().unwrap_or(1);
    architecture.check_length(longest)?;
    prompts.prepare(longest, Vec::new())?;
    let references = cases.into_iter().map(|case| {
        let prompt = prompts.of_length(case.carried + case.tokens)?;
        let whole = Strategy::new(ArmKind::Quadratic, architecture.chunk_size, None);
        let mut session = model.session(whole, prompt.ids.len())?;
        let logits = session.logits_after(&prompt.ids, 0, &mut Recurrence)?;
        Ok(Reference { case, prompt, logits })
    });
    references.collect()
}

fn check_arm(arm: &ReadyArm, runner: &SampleRunner, reference: &Reference) -> Result<Check> {
    let (Reference { case, prompt, .. }, plan, name) = (reference, &arm.plan, arm.plan.label());
    let without_logits = |result, reason: &str| {
        Ok(Check { reason: Some(reason.into()), ..Check::new(case.name, &name, result, None) })
    };
    if plan.server().is_some() {
        return without_logits(Mark::CannotRun, "a server gives no logits");
    }
    if case.carried > 0 && arm.engine.is_none() && !plan.uses("split") {
        return without_logits(Mark::CannotRun, "its command takes no {split}");
    }
    let cell = CellKey {
        arm: plan.name.clone(),
        tokens: prompt.ids.len(),
        prompt: None,
        parameters: plan.parameters.clone(),
    };
    let task = Task { split: case.carried, ..Task::new(Slot { cell, rep: 1 }, Some(prompt), 1) };
    let Some(finished) = runner.run(arm, task)? else { bail!("interrupted") };
    let printed = Printed::read(plan, &finished.log);
    match (&printed.unsupported, assess::failure(plan, &finished.log, &printed), &finished.logits) {
        (Some(reason), ..) => without_logits(Mark::CannotRun, reason),
        (_, Some((_, reason)), _) => without_logits(Mark::Wrong, &reason),
        (_, _, None) => without_logits(Mark::CannotRun, "it printed no logits"),
        (_, _, Some(logits)) => Ok(reference.judge(
            &name,
            &logits_from_bytes(logits),
            printed.measured.dtype.unwrap_or_default(),
        )),
    }
}
