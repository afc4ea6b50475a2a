//! From settings to a plan with every default filled in.

use anyhow::{Context, Result, ensure};

use super::prompts::Prompts;
use super::settings::Settings;
use super::setup::{Setup, check_names};
use crate::archive::plan::{DEFAULT_GENERATE, DEFAULT_REPS, DEFAULT_TOKENS, NamedPrompt, Plan};
use crate::model::architecture::check_length;
use crate::trace::Workload;
use crate::util::{limits, units};

/// What can be refused before a model is fetched or a revision built.
pub fn check(settings: &Settings) -> Result<()> {
    let reps = settings.reps.unwrap_or(DEFAULT_REPS);
    ensure!(
        (1..=limits::REPS).contains(&reps),
        "reps is {reps}, but must be from 1 to the limit of {}",
        limits::REPS
    );
    for count in settings.prompts.iter().map(|prompt| prompt.generate).chain(settings.generate) {
        let most = limits::GENERATE;
        ensure!(
            (1..=most).contains(&count),
            "generate is {count}, but must be from 1 to the limit of {most}"
        );
    }
    check_names("prompt", settings.prompts.iter().map(|prompt| &prompt.name), limits::LENGTHS)
}

/// Those that were asked for, or the default ones that the model's context holds.
pub fn lengths(settings: &Settings, setup: &Setup) -> Result<Vec<usize>> {
    let workload = settings.shared.load.workload(0, settings.generate.unwrap_or(DEFAULT_GENERATE));
    let check = |tokens| check_room(Workload { tokens, ..workload }, setup);
    let fits = |tokens: &usize| *tokens == DEFAULT_TOKENS[0] || check(*tokens).is_ok();
    let lengths = settings
        .tokens
        .clone()
        .unwrap_or_else(|| DEFAULT_TOKENS.into_iter().filter(fits).collect());
    lengths.iter().try_for_each(|&tokens| check(tokens))?;
    Ok(lengths)
}

fn check_room(workload: Workload, setup: &Setup) -> Result<()> {
    check_length(workload.tokens, setup.context())?;
    let room = setup.room(workload);
    ensure!(
        workload.tokens <= room,
        "beside the history and the reply, the model's context has room for a prompt of {}: ask for fewer --tokens, --cached or --generate",
        units::tokens(room)
    );
    Ok(())
}

pub fn plan(
    settings: &Settings,
    setup: &Setup,
    tokens: Vec<usize>,
    prompts: &Prompts,
) -> Result<Plan> {
    let mut named = Vec::new();
    for (asked, prompt) in settings.prompts.iter().zip(&prompts.named) {
        check_room(settings.shared.load.workload(prompt.ids.len(), asked.generate), setup)
            .with_context(|| format!("the prompt \"{}\"", asked.name))?;
        ensure!(!prompt.ids.is_empty(), "the prompt \"{}\" has no tokens", asked.name);
        named.push(NamedPrompt {
            name: asked.name.clone(),
            tokens: prompt.ids.len(),
            generate: asked.generate,
        });
    }
    Ok(Plan {
        f32_tokens: super::in_f32::lengths(settings, setup, &tokens),
        tokens,
        reps: settings.reps.unwrap_or(DEFAULT_REPS),
        generate: settings.generate.unwrap_or(DEFAULT_GENERATE),
        budget_bytes: settings.budget_bytes,
        timeout_seconds: settings.timeout.map(|timeout| timeout.as_secs_f64()),
        admission: settings.admission.unwrap_or(true),
        arms: setup.arms.iter().map(|arm| setup.runner.scrubber.arm(&arm.plan)).collect(),
        prompts: named,
        explain: settings.explain,
    })
}
