//! The traced run of one cell, which is apart from its samples: tracing changes memory and time.

use std::fs;

use anyhow::{Context, Result, bail};

use super::arm::ReadyArm;
use super::runner::{SampleRunner, Task};
use crate::archive::trace::Trace;
use crate::engines::Variables;
use crate::engines::python::{self, Traced};
use crate::sweep::judge::assess;
use crate::sweep::judge::printed::Printed;

/// Names the folder into which each traced process writes its ledger.
const FOLDER_VARIABLE: &str = "SSD_BENCH_TRACES";

/// `case` is the cell's index in the plan. A cell that `was_measured` is safe to run again.
pub fn trace(
    runner: &SampleRunner,
    arm: &ReadyArm,
    case: usize,
    task: Task,
    was_measured: bool,
) -> Result<Trace> {
    let variables = match &arm.engine {
        _ if !was_measured => None,
        Some(engine) => engine.sampler.traces_real_runs().then(Variables::new),
        None => Some([python::path_with_hooks(&arm.place.env)?].into()),
    };
    match (variables, arm.dry_traces.get(case)) {
        _ if arm.plan.server().is_some() && arm.engine.is_none() => bail!("a server is not traced"),
        (Some(variables), _) => run_traced(runner, arm, Task { variables, ..task }),
        (None, Some(trace)) => Ok(trace.clone()),
        (None, None) if arm.engine.is_some() => bail!("{}", arm.facts.remarks.join("; ")),
        (None, None) => bail!("it was not measured, so it is not run again"),
    }
}

fn run_traced(runner: &SampleRunner, arm: &ReadyArm, mut task: Task) -> Result<Trace> {
    let folder = tempfile::tempdir_in(&runner.scratch)?;
    task.variables.insert(FOLDER_VARIABLE.into(), folder.path().display().to_string());
    let finished = runner.run(arm, task)?.context(crate::util::interrupt::Interrupted)?;
    let printed = Printed::read(&arm.plan, &finished.log);
    if let Some((_, reason)) = assess::failure(&arm.plan, &finished.log, &printed) {
        bail!("its traced run did not finish: {reason}");
    }
    let mut traces = Vec::new();
    for entry in fs::read_dir(&folder)? {
        let traced: Traced = serde_json::from_slice(&fs::read(entry?.path())?)?;
        traces.extend(
            (!traced.ledger.events.is_empty()).then(|| traced.summarize(false)).transpose()?,
        );
    }
    if traces.len() > 1 {
        bail!("{} processes made tensors, and a trace of one would not be whole", traces.len());
    }
    traces.pop().context(
        "it made no PyTorch tensor in Python's main thread, and only those are traced in a command",
    )
}
