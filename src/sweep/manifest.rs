//! Gathering what is known before the first sample: the host, the model, and each arm's estimates.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use rayon::prelude::*;

use super::arm::ReadyArm;
use super::prompts::Prompts;
use super::settings::Settings;
use super::setup::{Model, Setup};
use super::{provenance, shards};
use crate::archive::manifest::{LedgerPeak, Manifest, ModelFacts, ModelShape};
use crate::archive::plan::{Case, Plan};
use crate::archive::trace::Purpose;
use crate::archive::{FORMAT, VERSION};
use crate::engines::Load;
use crate::engines::subject::Subject;
use crate::model::prompt;
use crate::model::{self, Checkpoint, gguf};
use crate::process::probe::host;
use crate::trace::limits::{Limits, footprint_bytes};
use crate::trace::machine::Machine;
use crate::trace::{Workload, search};
use crate::util::{files, units};

/// `command` is the command line that repeats the sweep.
pub fn gather(
    settings: &Settings,
    setup: &mut Setup,
    plan: Plan,
    prompts: &Prompts,
    command: &[String],
) -> Result<Manifest> {
    let runner = &setup.runner;
    let Workload { cached, concurrency, .. } = settings.shared.load.workload(0, 0);
    for arm in setup.arms.iter_mut().filter(|_| cached > 0 || concurrency > 1) {
        arm.facts.remarks.push(format!(
            "a sample is {} with {} in the cache, which the load phase puts there",
            units::counted(concurrency, "request"),
            units::tokens(cached)
        ));
    }
    for (arm, model) in setup.arms.iter_mut().zip(setup.model.iter().cycle()) {
        // An arm whose markers are checked against the model's shape must have its dry runs too.
        let is_required = arm.plan.builtin().is_some();
        let is_wanted = arm.arm.spec().is_some() && (plan.admission || plan.explain);
        if !is_required && !is_wanted {
            continue;
        }
        // The search for the longest prompt costs an outside engine many seconds.
        let search_within =
            (is_required || plan.budget_bytes.is_some()).then_some(runner.budget_bytes);
        match add_dry_runs(arm, &model.subject, &plan, settings.shared.load, search_within) {
            Err(error) if is_required => return Err(error),
            Err(error) => arm.facts.remarks.push(format!(
                "its dry run failed, so it is admitted as any command is: {error:#}"
            )),
            Ok(()) => {}
        }
    }
    let arms = setup.arms.iter().map(|arm| provenance::of(arm, runner)).collect::<Result<_>>()?;
    Ok(Manifest {
        format: FORMAT,
        tool_version: VERSION.into(),
        tool_sha256: files::sha256_of_file(&runner.executable)?,
        created: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        command: command.iter().map(|word| runner.scrubber.argument(word)).collect(),
        host: host::describe(),
        budget_bytes: runner.budget_bytes,
        shard: settings.shard.map(|shard| shards::assign(&plan, shard)),
        merged: Vec::new(),
        plan,
        model: setup.model.as_ref().map(|model| model_facts(setup, model)).transpose()?,
        prompts: prompts.facts.clone(),
        arms,
    })
}

fn add_dry_runs(
    arm: &mut ReadyArm,
    subject: &Subject,
    plan: &Plan,
    load: Load,
    search_within: Option<u64>,
) -> Result<()> {
    let (mut dry_runs, cases) = (arm.arm.dry_runs(subject, &arm.place)?, plan.cases());
    let workload = |case: &Case| load.workload(case.tokens, arm.plan.generate(case));
    arm.dry_traces = cases.iter().map(|case| dry_runs(workload(case))).collect::<Result<_>>()?;
    arm.facts.add_remarks_of(&arm.dry_traces);
    // The budget guards the host, and says nothing about what fits on a GPU.
    if arm.dry_traces.iter().any(|trace| trace.is_apart_from_the_host()) {
        return Ok(());
    }
    let (facts, first) = (&mut arm.facts, workload(&cases[0]));
    let machine = facts.engine.as_ref().and_then(Machine::as_reported_by);
    for trace in &arm.dry_traces {
        facts.estimated_bytes.push(footprint_bytes(trace, machine.as_ref()));
        facts.ledgers.push(LedgerPeak {
            allocator_bytes: trace.allocator_bytes(),
            kv_cache_bytes: trace.bytes_for(Purpose::KvCache),
            largest_buffer_bytes: trace.largest_buffer_bytes,
        });
    }
    if let Some(limits) =
        search_within.and_then(|budget| Limits::of(Some(budget), machine.as_ref()))
    {
        // A sweep's budget is for the whole process.
        let excess = |tokens| {
            let trace = dry_runs(Workload { tokens, ..first })?;
            Ok(limits
                .excess(&trace)
                .max(footprint_bytes(&trace, machine.as_ref()) as f64 - limits.memory_bytes as f64))
        };
        facts.longest_fitting_tokens =
            Some(search::longest_prompt(excess, subject.context(), arm.arm.stride())?);
    }
    Ok(())
}

fn model_facts(setup: &Setup, Model { name, commit, subject }: &Model) -> Result<ModelFacts> {
    Ok(ModelFacts {
        name: setup.runner.scrubber.argument(name),
        commit: commit.clone(),
        synthetic: subject.is_synthetic(),
        files: hash_model(&subject.folder)?,
        shape: subject.checkpoint().ok().map(shape),
        context_tokens: setup.context(),
    })
}

fn shape(checkpoint: &Checkpoint) -> ModelShape {
    let architecture = &checkpoint.architecture;
    let scans: Vec<_> =
        architecture.network.mixers().filter_map(|mixer| mixer.scan_heads()).collect();
    let attention: Vec<_> =
        architecture.network.mixers().filter_map(|mixer| mixer.attention_heads()).collect();
    ModelShape {
        family: architecture.family.into(),
        parameters: architecture.parameters() as u64,
        weights_bytes: checkpoint.weights_bytes,
        scan_layers: scans.len(),
        scan_heads: scans.first().copied().unwrap_or(0),
        attention_layers: attention.len(),
        attention_heads: attention.first().copied().unwrap_or(0),
    }
}

fn hash_model(folder: &Path) -> Result<BTreeMap<String, String>> {
    let mut paths =
        if folder.is_file() { gguf::part_paths(folder) } else { model::weight_files(folder) };
    paths.extend(["config.json", prompt::TOKENIZER].map(|name| folder.join(name)));
    let hashes = paths.par_iter().filter(|path| path.is_file()).map(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok((name, files::sha256_of_file(path)?))
    });
    hashes.collect()
}
