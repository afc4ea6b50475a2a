//! Will it fit? A model, an arm, a machine and a load, answered by dry runs.

pub mod bound;
pub mod fit;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use crate::archive::key::CellKey;
use crate::archive::manifest::ArmFacts;
use crate::archive::trace::{Trace, TracedCell};
use crate::engines::subject::Subject;
use crate::sweep::arm::{ArmSettings, ReadyArm};
use crate::sweep::settings::Settings;
use crate::trace::limits::{Limits, raising_the_wired_limit};
use crate::trace::machine::Machine;
use crate::trace::{Device, DryRuns, Workload, search};
use crate::util::console::note;
use crate::util::units;

/// Where there is no terminal for a spinner, a line is printed each time that this has passed.
const PATIENCE: Duration = Duration::from_secs(3);
static SILENT_SINCE: LazyLock<Mutex<Instant>> = LazyLock::new(|| Mutex::new(Instant::now()));

pub struct Question {
    pub subject: Subject,
    pub settings: Settings,
    /// With the prompt's length left open.
    pub workload: Workload,
    pub machine: Option<Machine>,
    pub budget: Option<u64>,
}

/// One arm, ready to be asked about one prompt after another.
pub struct Oracle<'a> {
    question: &'a Question,
    pub ready: ReadyArm,
    dry_runs: DryRuns<'a>,
    spinner: ProgressBar,
}

pub struct Prediction {
    /// From short to long. Each has its trace.
    pub cells: Vec<TracedCell>,
    pub facts: ArmFacts,
    /// The one that was named, or else this host if it has the arm's device.
    pub machine: Option<Machine>,
    pub limits: Option<Limits>,
    pub context: Option<usize>,
    /// Searched for only where a machine or a budget is named.
    pub longest_prompt: Option<usize>,
}

impl Question {
    /// The same on another machine, whose own limits hold.
    pub fn move_to(&mut self, machine: &Machine) {
        self.subject.supposing = self.subject.supposing.on(machine);
        (self.machine, self.budget) = (Some(machine.clone()), None);
    }

    /// Runs `ask` on an oracle of each arm, several at a time.
    pub fn ask_each<T: Send>(
        &self,
        arms: &[ArmSettings],
        ask: impl Fn(&mut Oracle) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        // An engine that is missing is installed first, with the terminal to itself.
        let ready: Vec<_> = arms.iter().map(|arm| arm.make_ready(&self.settings, false)).collect();
        let spinner = ProgressBar::new_spinner()
            .with_style(ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}")?)
            .with_finish(ProgressFinish::AndClear);
        spinner.enable_steady_tick(Duration::from_millis(200));
        let answer = |ready: ReadyArm| {
            let dry_runs = ready.arm.dry_runs(&self.subject, &ready.place)?;
            ask(&mut Oracle { question: self, ready, dry_runs, spinner: spinner.clone() })
        };
        let answers = ready.into_par_iter().zip(arms).with_max_len(1);
        let answers = answers.map(|(ready, arm)| {
            ready.and_then(answer).with_context(|| format!("the arm {}", arm.plan.name))
        });
        // A thread mostly waits for its engine, and no arm should have to start when the others end.
        let threads = 2 * std::thread::available_parallelism()?.get();
        ThreadPoolBuilder::new().num_threads(threads).build()?.install(|| answers.collect())
    }

    /// A command that would make the trace fit, where the machine's own limit is all that it passes.
    pub fn cure(&self, prediction: &Prediction, trace: &Trace) -> Option<String> {
        raising_the_wired_limit(
            prediction.machine.as_ref().filter(|_| self.budget.is_none())?,
            trace,
        )
    }

    /// For a plot of each of `arms`, up to the longest of the `lengths`.
    pub fn curves(&self, arms: &[ArmSettings], lengths: &[usize]) -> Result<Vec<Prediction>> {
        let longest = lengths.iter().copied().max().unwrap_or(1);
        let between = [1, 2, 4, 8, 12].map(|sixteenths| (longest * sixteenths).div_ceil(16));
        let all: BTreeSet<_> = lengths.iter().copied().chain(between).collect();
        self.ask_each(arms, |oracle| oracle.predict(&Vec::from_iter(all.clone())))
    }

    pub fn predict(&self, lengths: &[usize]) -> Result<Vec<Prediction>> {
        let is_limited = self.machine.is_some() || self.budget.is_some();
        self.ask_each(&self.settings.arms, |oracle| {
            let prediction = oracle.predict(lengths)?;
            let limits = prediction.limits.filter(|_| is_limited);
            let longest_prompt =
                limits.map(|it| oracle.longest_prompt(it, prediction.context)).transpose()?;
            Ok(Prediction { longest_prompt, ..prediction })
        })
    }
}

impl Oracle<'_> {
    pub fn trace(&mut self, workload: Workload) -> Result<Trace> {
        let doing =
            format!("Tracing {} at {}", self.ready.plan.name, units::tokens(workload.tokens));
        if let Ok(mut since) = SILENT_SINCE.lock()
            && self.spinner.is_hidden()
            && since.elapsed() > PATIENCE
        {
            note(&doing);
            *since = Instant::now();
        }
        self.spinner.set_message(doing);
        (self.dry_runs)(workload)
    }

    pub fn at(&mut self, tokens: usize) -> Result<Trace> {
        self.trace(Workload { tokens, ..self.question.workload })
    }

    pub fn predict(&mut self, lengths: &[usize]) -> Result<Prediction> {
        let traces: Vec<_> =
            lengths.iter().map(|&tokens| self.at(tokens)).collect::<Result<_>>()?;
        let first = traces.first().context("no length was given")?;
        let mut facts = self.ready.facts.clone();
        facts.add_remarks_of(&traces);
        let machine = self.machine_for(first)?;
        let context = self.question.subject.context().or(first.context_tokens);
        let cells = lengths.iter().zip(traces).map(|(&tokens, trace)| TracedCell {
            cell: CellKey {
                arm: self.ready.plan.name.clone(),
                tokens,
                prompt: None,
                parameters: BTreeMap::new(),
            },
            spec: self.ready.arm.spec().map(ToString::to_string),
            manifest_sha256: None,
            trace: Some(trace),
            reason: None,
        });
        let limits = Limits::of(self.question.budget, machine.as_ref());
        Ok(Prediction {
            cells: cells.collect(),
            facts,
            machine,
            limits,
            context,
            longest_prompt: None,
        })
    }

    pub fn longest_prompt(&mut self, limits: Limits, context: Option<usize>) -> Result<usize> {
        let room = context.map(|it| it.saturating_sub(self.question.workload.cached));
        let stride = self.ready.arm.stride();
        search::longest_prompt(|tokens| Ok(limits.excess(&self.at(tokens)?)), room, stride)
    }

    fn machine_for(&self, trace: &Trace) -> Result<Option<Machine>> {
        if let Some(named) = &self.question.machine {
            return Ok(Some(named.clone()));
        }
        let device = Device::of(trace);
        let reported = self.ready.facts.engine.as_ref().and_then(Machine::as_reported_by);
        Ok(reported.into_iter().chain(Machine::of_this_host()).find(|it| it.device == device))
    }
}

impl Prediction {
    pub fn traces(&self) -> impl Iterator<Item = (&TracedCell, &Trace)> {
        self.cells.iter().filter_map(|cell| Some((cell, cell.trace.as_ref()?)))
    }

    pub fn arm(&self) -> &str {
        self.cells.first().map_or("", |it| &it.cell.arm)
    }
}
