//! The best settings of an engine with which a load fits a machine.

use anyhow::{Context, Result};

use crate::archive::trace::Trace;
use crate::engines::tier::Tier;
use crate::engines::{Arm, Spec};
use crate::estimate::{Estimator, Prediction, Question, Target};
use crate::model::ModelRef;
use crate::trace::limits::Limits;
use crate::trace::machine::Machine;
use crate::trace::{Device, Workload};
use crate::util::limits;

/// A setting that changes the outputs is not offered for a prompt that is longer by less than this.
const LEAST_GAIN: f64 = 1.05;

/// One setting of an engine, at one prompt length.
pub struct Choice {
    pub tokens: usize,
    pub trace: Trace,
    pub limits: Limits,
    pub prediction: Prediction,
    pub command: Result<Vec<String>>,
    /// What in its settings changes the outputs.
    pub loss: Option<String>,
    pub is_slow: bool,
}

/// For one model in one format.
pub struct Search<'a> {
    pub question: &'a Question,
    /// As the engine's command is to name it.
    pub model: &'a ModelRef,
    /// The engine, with the user's own options.
    pub arm: &'a Arm,
    /// Without it, the longest prompt is searched for.
    pub tokens: Option<usize>,
}

#[derive(Default)]
pub struct Findings {
    /// Best first.
    pub fitting: Vec<Choice>,
    /// Of those that do not fit.
    pub closest: Option<Choice>,
    /// Whether no setting with a greater loss could do better.
    pub is_settled: bool,
    /// Why the settings that change the outputs could not be tried.
    pub refusal: Option<String>,
}

impl Choice {
    pub fn excess(&self) -> f64 {
        self.limits.excess(&self.trace)
    }

    pub fn fits(&self) -> bool {
        self.limits.fit(&self.trace)
    }

    /// This, unless the `earlier` one is about as close to fitting.
    fn or_earlier(self, earlier: Option<Self>) -> Self {
        let noise = self.trace.upper_bytes() as f64 / 100.0;
        earlier.filter(|it| it.excess() < self.excess() + noise).unwrap_or(self)
    }
}

impl Search<'_> {
    pub fn run(&self) -> Result<Findings> {
        let (question, mut found) = (self.question, Findings::default());
        let advisor = question.locate(self.arm)?.advisor.context("it has no command of its own")?;
        for tier in advisor.tiers(&question.subject, question.scenario.workload(1)) {
            // A smaller cache is of no use where the weights alone do not fit.
            let is_too_heavy = |it: &Choice| it.trace.weights_bytes > it.limits.memory_bytes;
            if tier.loss.is_some() && found.closest.as_ref().is_some_and(is_too_heavy) {
                break;
            }
            let reached = found.fitting.iter().filter(|it| !it.is_slow).map(|it| it.tokens).max();
            let choice = match self.tokens {
                Some(tokens) => self.best_of(&tier, tokens),
                None => self.longest_of(&tier, reached),
            };
            match choice {
                Err(error) if tier.loss.is_some() => found.refusal = Some(format!("{error:#}")),
                Err(error) => return Err(error),
                Ok(choice) if !choice.fits() => {
                    found.closest = Some(choice.or_earlier(found.closest))
                }
                Ok(choice) => {
                    let is_whole = self.tokens.is_some() || choice.tokens == self.room(&choice);
                    found.is_settled = is_whole && !choice.is_slow;
                    found.fitting.push(choice);
                }
            }
            if found.is_settled || found.refusal.is_some() {
                break;
            }
        }
        Ok(found)
    }

    /// The longest prompt that the model takes. llama.cpp stops a reply at the end of the context.
    pub fn room(&self, choice: &Choice) -> usize {
        let Workload { cached, generate, .. } = self.question.scenario.workload(1);
        let reply = if self.question.subject.gguf.is_some() { generate } else { 0 };
        choice.prediction.context.map_or(limits::TOKENS, |it| it.saturating_sub(cached + reply))
    }

    fn ask<T: Send>(
        &self,
        arms: &[&Spec],
        ask: impl Fn(&mut Estimator) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let arms: Vec<_> = arms.iter().map(|&spec| spec.clone().into()).collect();
        self.question.ask_each(&arms, ask)
    }

    fn choice(&self, estimator: &mut Estimator, tier: &Tier, tokens: usize) -> Result<Choice> {
        let workload = self.question.scenario.workload(tokens);
        let (prediction, trace) = (estimator.predict([workload])?, estimator.trace(workload)?);
        let advisor = estimator.engine.advisor.as_ref().context("it has no command of its own")?;
        Ok(Choice {
            tokens,
            limits: prediction
                .limits
                .context("its device's limits are not known: add --machine or --budget")?,
            command: advisor.command(self.model, estimator.subject, workload, &trace),
            trace,
            prediction,
            loss: tier.loss.clone(),
            is_slow: tier.is_slow,
        })
    }

    /// The first of the tier that fits, or else the closer of its ends.
    fn best_of(&self, tier: &Tier, tokens: usize) -> Result<Choice> {
        let at = |indices: &[usize]| {
            let arms: Vec<_> = indices.iter().map(|&index| &tier.arms[index]).collect();
            self.ask(&arms, |estimator| self.choice(estimator, tier, tokens))
        };
        let (mut too_large, mut fitting) = (0, tier.arms.len() - 1);
        let mut ends = at(&[too_large, fitting])?;
        let (first, mut best) = (ends.remove(0), ends.remove(0));
        if first.fits() || !best.fits() {
            return Ok(if first.fits() { first } else { best.or_earlier(Some(first)) });
        }
        while fitting - too_large > 1 {
            let middle = too_large.midpoint(fitting);
            match at(&[middle])?.remove(0) {
                choice if choice.fits() => (fitting, best) = (middle, choice),
                _ => too_large = middle,
            }
        }
        Ok(best)
    }

    /// It does not fit unless it takes a clearly longer prompt than the one that has been `reached`.
    fn longest_of(&self, tier: &Tier, reached: Option<usize>) -> Result<Choice> {
        let longest = |estimator: &mut Estimator| {
            let shortest = self.choice(estimator, tier, 1)?;
            let room = self.room(&shortest).max(1);
            let least =
                reached.map_or(1, |it| ((it as f64 * LEAST_GAIN).ceil() as usize).min(room));
            let choice = self.choice(estimator, tier, least)?;
            if !choice.fits() {
                return Ok(Err(choice));
            }
            let workload = self.question.scenario.workload(1);
            Ok(Ok(estimator.longest_prompt(workload, choice.limits, Some(room))?.max(least)))
        };
        match self.ask(&[&tier.arms[tier.arms.len() - 1]], longest)?.remove(0) {
            Ok(tokens) => self.best_of(tier, tokens),
            Err(too_large) => Ok(too_large),
        }
    }
}

/// The known machine with the least memory on which `choice` would fit, and with its kind of GPU.
/// The question is left on another machine.
pub fn smallest_machine(question: &mut Question, choice: &Choice) -> Result<Option<Machine>> {
    let device = if choice.trace.device() == Device::Cuda { Device::Cuda } else { Device::Metal };
    let own_chip = choice.prediction.machine.as_ref().and_then(|it| it.chip).unwrap_or_default();
    let mut machines = Machine::known()?;
    machines.retain(|it| it.device == device && it.working_set_bytes > choice.trace.weights_bytes);
    // Of those with the same memory, the nearest to the user's own, and then the newest.
    let distance = |it: &Machine| it.chip.map(|chip| strsim::levenshtein(&chip.0, &own_chip.0));
    machines.reverse();
    machines.sort_by_key(|it| (it.memory_bytes, distance(it)));
    machines.dedup_by_key(|it| it.memory_bytes);
    let (arm, mut trace) = ([choice.prediction.arm.clone()], choice.trace.clone());
    for machine in machines {
        let fits =
            |trace: &Trace| Limits::new(None, Some(&machine)).is_some_and(|it| it.fit(trace));
        // The chip changes the peak, so a machine that may do is traced itself.
        if trace.device() != device || fits(&trace) {
            question.subject.overrides = question.subject.overrides.on(&machine);
            question.scenario.target = Target { machine: Some(machine.clone()), budget: None };
            let workload = question.scenario.workload(choice.tokens);
            trace = question.ask_each(&arm, |estimator| estimator.trace(workload))?.remove(0);
            if fits(&trace) {
                return Ok(Some(machine));
            }
        }
    }
    Ok(None)
}
