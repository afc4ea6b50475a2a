//! The recorded command against the plan that it is said to have given.

use clap::{Args, Command, FromArgMatches};

use super::earlier;
use crate::archive::manifest::Manifest;
use crate::archive::plan::{DEFAULT_GENERATE, DEFAULT_REPS, DEFAULT_TOKENS};
use crate::archive::stored_name;
use crate::model::source::DEMO;
use crate::sweep::arm::ArmSettings;
use crate::sweep::flags::Flags;

pub fn check(manifest: &Manifest) -> Vec<String> {
    let parse = |words| {
        Flags::from_arg_matches(
            &Flags::augment_args(Command::new("sweep")).try_get_matches_from(words)?,
        )
    };
    let flags = match &manifest.command[..] {
        [program, command, ..] if program == "ssd-bench" && command == "bisect" => {
            return Vec::new();
        }
        [program, command, ..] if program == "ssd-bench" && command == "sweep" => {
            parse(&manifest.command[1..]).ok()
        }
        _ => None,
    };
    let Some(flags) = flags else {
        return vec!["its command is not one that writes an archive".into()];
    };
    let (plan, tuning, extent) = (&manifest.plan, flags.shared.tuning, flags.extent);
    // Without a plan file, which may set anything, a flag that is left out has its default.
    let is_alone = flags.plan.is_none();
    let seconds = extent.timeout.map(|timeout| Some(timeout.as_secs_f64()));
    let mut arms: Vec<_> = plan.arms.iter().map(|arm| arm.name.clone()).collect();
    arms.dedup();
    let asked_arms = match is_alone {
        true => ArmSettings::parse_all(&flags.arms, flags.model.as_deref())
            .map(|all| all.into_iter().map(|arm| arm.plan.name).collect())
            .ok(),
        false => (!flags.arms.is_empty())
            .then(|| flags.arms.iter().map(|name| name.trim().to_owned()).collect()),
    };
    let mut plain_arms = plan
        .arms
        .iter()
        .filter(|arm| is_alone && !arm.name.contains(':'))
        .filter_map(|arm| arm.builtin());
    let is_tuned = plain_arms.all(|builtin| {
        tuning.engine.is_none_or(|it| it.name() == stored_name(builtin.engine))
            && tuning.dtype.is_none_or(|it| it.name() == stored_name(builtin.dtype))
            && tuning.chunk_size.zip(builtin.strategy.chunk_size).is_none_or(|(a, b)| a == b)
            && tuning.window.zip(builtin.strategy.window).is_none_or(|(a, b)| a == b)
    });
    let model = manifest.model.as_ref().map(|model| model.name.as_str());
    let checks = [
        (
            "--tokens",
            extent
                .tokens
                .map_or(!is_alone || are_default_lengths(manifest), |it| it == plan.tokens),
        ),
        ("--reps", gives(extent.reps, is_alone, DEFAULT_REPS, plan.reps)),
        ("--generate", gives(extent.generate, is_alone, DEFAULT_GENERATE, plan.generate)),
        ("--budget", gives(extent.budget.map(Some), is_alone, None, plan.budget_bytes)),
        ("--timeout", gives(seconds, is_alone, None, plan.timeout_seconds)),
        (
            "--no-admission",
            gives(extent.no_admission.then_some(false), is_alone, true, plan.admission),
        ),
        ("--explain", gives(flags.explain.then_some(true), is_alone, false, plan.explain)),
        ("--model", model.is_none_or(|name| gives(flags.model.as_deref(), is_alone, DEMO, name))),
        ("--shard", flags.shard == manifest.shard.as_ref().map(|shard| (shard.index, shard.count))),
        ("--arms", asked_arms.map_or(!is_alone, |asked: Vec<String>| asked == arms)),
        ("--engine, --dtype, --chunk-size or --window", is_tuned),
    ];
    let broken = checks.into_iter().filter(|(_, agrees)| !agrees);
    broken.map(|(flag, _)| format!("its plan is not what its command gives for {flag}")).collect()
}

fn gives<T: PartialEq>(flag: Option<T>, has_default: bool, default: T, stored: T) -> bool {
    flag.or(has_default.then_some(default)).is_none_or(|asked| asked == stored)
}

/// All of them that the model's context holds.
fn are_default_lengths(manifest: &Manifest) -> bool {
    let (tokens, context) = (&manifest.plan.tokens, manifest.context_tokens());
    let next_fits =
        DEFAULT_TOKENS.get(tokens.len()).is_some_and(|&next| context.is_none_or(|it| next <= it));
    DEFAULT_TOKENS.starts_with(tokens) && (!next_fits || earlier::is_first_format(manifest))
}
