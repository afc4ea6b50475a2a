//! From a model, an engine, a machine and a workload to a trace. Every prediction is made here.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::search;
use crate::archive::manifest::ArmFacts;
use crate::archive::trace::Trace;
use crate::engines::subject::Subject;
use crate::engines::{Arm, Engine, Options};
use crate::trace::limits::{Limits, wired_limit_hint};
use crate::trace::machine::Machine;
use crate::trace::{DryRuns, Workload};

/// What a workload must fit in. The default is this host.
#[derive(Clone, Default)]
pub struct Target {
    pub machine: Option<Machine>,
    /// It replaces the machine's memory limit.
    pub budget: Option<u64>,
}

/// One arm and one model, ready to be asked about one workload after another.
pub struct Estimator<'a> {
    pub arm: Arm,
    pub engine: Engine,
    pub subject: &'a Subject,
    pub(super) target: &'a Target,
    pub(super) dry_runs: DryRuns<'a>,
}

/// One arm's traces at several prompt lengths.
pub struct Prediction {
    pub arm: Arm,
    /// By the prompt's length, from short to long.
    pub traces: Vec<(usize, Trace)>,
    pub facts: ArmFacts,
    pub options: Arc<dyn Options>,
    /// The target's, or else this host if it has the arm's device.
    pub machine: Option<Machine>,
    pub limits: Option<Limits>,
    pub context: Option<usize>,
    /// Searched for only where a machine or a budget is named.
    pub longest_prompt: Option<usize>,
    has_a_budget: bool,
}

impl<'a> Estimator<'a> {
    pub fn new(arm: Arm, engine: Engine, subject: &'a Subject, target: &'a Target) -> Result<Self> {
        Ok(Self { dry_runs: engine.tracer.dry_runs(subject)?, arm, engine, subject, target })
    }

    pub fn trace(&mut self, workload: Workload) -> Result<Trace> {
        (self.dry_runs)(workload)
    }

    pub fn predict(&mut self, workloads: impl IntoIterator<Item = Workload>) -> Result<Prediction> {
        let traced = workloads.into_iter().map(|it| Ok((it.tokens, self.trace(it)?)));
        let (lengths, traces): (Vec<_>, Vec<_>) = traced.collect::<Result<_>>()?;
        let first = traces.first().context("no length was given")?;
        let (mut facts, machine) = (self.engine.facts.clone(), self.machine_for(first));
        facts.add_remarks_of(&traces);
        Ok(Prediction {
            arm: self.arm.clone(),
            facts,
            options: self.engine.options.clone(),
            limits: Limits::new(self.target.budget, machine.as_ref()),
            machine,
            context: self.subject.context().or(first.context_tokens),
            traces: lengths.into_iter().zip(traces).collect(),
            longest_prompt: None,
            has_a_budget: self.target.budget.is_some(),
        })
    }

    /// The longest prompt, up to `room`, with which the rest of the `workload` fits.
    pub fn longest_prompt(
        &mut self,
        workload: Workload,
        limits: Limits,
        room: Option<usize>,
    ) -> Result<usize> {
        let stride = self.engine.tracer.stride();
        let excess = |tokens| Ok(limits.excess(&self.trace(Workload { tokens, ..workload })?));
        search::longest_prompt(excess, room, stride)
    }

    fn machine_for(&self, trace: &Trace) -> Option<Machine> {
        self.target.machine.clone().or_else(|| {
            let reported = self.engine.facts.engine.as_ref().and_then(Machine::as_reported_by);
            reported
                .into_iter()
                .chain(Machine::of_this_host())
                .find(|it| it.device == trace.device())
        })
    }
}

impl Prediction {
    /// A command that would make the trace fit, where it exceeds only the Mac's own working set.
    pub fn wired_limit_hint(&self, trace: &Trace) -> Option<String> {
        if self.has_a_budget { None } else { wired_limit_hint(self.machine.as_ref()?, trace) }
    }

    pub fn working_set_bytes(&self) -> Option<u64> {
        Some(self.machine.as_ref()?.working_set_bytes)
    }
}
