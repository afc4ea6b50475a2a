//! What an arm is. Nothing outside this folder asks which engine an arm runs.

pub mod builtin;
pub mod llama_cpp;
mod memo;
mod mlx_lm;
pub mod own;
pub mod python;
pub mod remedy;
pub mod spec;
pub mod subject;
pub mod tier;
mod transformers;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::builder::RangedU64ValueParser;

use crate::archive::manifest::ArmFacts;
use crate::archive::plan::ArmPlan;
use crate::archive::trace::{Trace, TracedCell};
use crate::model::gguf;
use crate::model::prompt::Encoder;
use crate::model::source::Need;
use crate::trace::{DryRuns, Workload};
use crate::util::spelling::position;
use crate::util::{limits, units};
use builtin::Tuning;
use remedy::{Remedy, Symptom};
use spec::Spec;
use subject::Subject;
use tier::Tier;

type Reader = fn(&Spec, &Shared) -> Result<Box<dyn Arm>>;

/// Every arm that this tool provides.
const PROVIDED: [(&str, Reader); 7] = [
    ("quadratic", builtin::read),
    ("chunked", builtin::read),
    ("streamed", builtin::read),
    ("chunked-lazy", builtin::read),
    ("transformers", transformers::read),
    (OF_SAFETENSORS, mlx_lm::read),
    (OF_A_GGUF, llama_cpp::read),
];
const OF_A_GGUF: &str = "llama.cpp";
const OF_SAFETENSORS: &str = "mlx-lm";
/// The engines that `fit` has commands for, each with the options that a user may give it. `fit`
/// chooses the others itself, or the engine's command has no flag for them.
const ADVISED: [(&str, &[&str]); 2] = [
    (OF_SAFETENSORS, &["version", "mlx", "python", "trust_remote_code"]),
    (OF_A_GGUF, &["bin", "attention", "swa_full"]),
];

/// The name of the engine in a `spec` that `fit` can start from.
pub fn advised(spec: &Spec) -> Result<&'static str> {
    let (name, keys) = ADVISED[position(&spec.name, "an engine of fit", &ADVISED.map(|it| it.0))?];
    if let Some((key, _)) = spec.options.iter().find(|(key, _)| !keys.contains(&key.as_str())) {
        bail!(
            "`fit` chooses the settings of {name}, and takes only its options {}: drop `{key}`, or ask `estimate --arms {spec}`",
            units::listed(keys.iter().map(ToString::to_string))
        );
    }
    Ok(name)
}

/// The one of those that loads this model.
pub fn advised_for(model: &str) -> &'static str {
    if gguf::is_named_by(model) { OF_A_GGUF } else { OF_SAFETENSORS }
}

/// The arms that run where none is named.
pub fn by_default(model: Option<&str>) -> &'static [&'static str] {
    match model.is_some_and(gguf::is_named_by) {
        true => &[OF_A_GGUF],
        false => &["quadratic", "chunked", "streamed"],
    }
}

/// The error for an engine's program that is not there, which `bisect` steps past.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoEngine(String);

/// What a command or a plan sets for all its arms. An arm's own options outrank it.
#[derive(Clone, Default, clap::Args)]
pub struct Shared {
    #[command(flatten)]
    pub tuning: Tuning,
    #[command(flatten)]
    pub load: Load,
    /// The interpreter of the transformers and mlx-lm arms [default: one that has the engine, else one that is made]
    #[arg(long, value_name = "PATH")]
    pub python: Option<String>,
    /// Never install an engine that is missing
    #[arg(long, env = "SSD_BENCH_NO_INSTALL", value_parser = clap::builder::FalseyValueParser::new())]
    pub no_install: bool,
}

/// What a server's load adds to a lone prompt.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Load {
    /// Tokens that the cache already holds when the prompt arrives [default: 0]
    #[arg(long, value_name = "N", value_parser = parse_cached)]
    pub cached: Option<usize>,
    /// Such requests in flight together [default: 1]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=limits::CONCURRENCY as u64))]
    pub concurrency: Option<usize>,
}

fn parse_cached(text: &str) -> Result<usize> {
    if text.trim() == "0" { Ok(0) } else { units::parse_tokens(text) }
}

impl Load {
    pub fn workload(self, tokens: usize, generate: usize) -> Workload {
        Workload {
            tokens,
            generate,
            cached: self.cached.unwrap_or(0),
            concurrency: self.concurrency.unwrap_or(1),
        }
    }

    /// For an arm that runs one prompt from an empty cache.
    pub fn refuse(self) -> Result<()> {
        let Workload { cached, concurrency, .. } = self.workload(0, 0);
        for (flag, is_given) in [("--cached", cached > 0), ("--concurrency", concurrency > 1)] {
            ensure!(
                !is_given,
                "it cannot do {flag}: use the arm mlx-lm, llama.cpp or transformers, or a server with `concurrency` in its plan"
            );
        }
        Ok(())
    }
}

pub type Variables = BTreeMap<String, String>;

/// Where an arm's processes start, and with which variables.
#[derive(Clone, Debug)]
pub struct Place {
    pub folder: PathBuf,
    pub env: Variables,
}

impl Place {
    /// A program, from this folder and on this `PATH`.
    pub fn find(&self, program: &str) -> Option<PathBuf> {
        let search = self.env.get("PATH").map(Into::into).or_else(|| std::env::var_os("PATH"));
        which::which_in(program, search, &self.folder).ok()
    }
}

/// An arm with its options read.
pub trait Arm: Send {
    /// As `--arms` would take it, if this tool provides it.
    fn spec(&self) -> Option<&Spec>;

    /// How much of the model its samples read, beyond what their placeholders show.
    fn need(&self) -> Option<Need>;

    /// Finds its engine, or says how to get it. This comes before any download of a model.
    /// It `will_run` samples, or only dry runs.
    fn find_engine(&mut self, place: &Place, will_run: bool) -> Result<ArmFacts>;

    /// Fills in how a sample starts, and which markers it owes.
    fn fill_plan(&self, plan: &mut ArmPlan, subject: &Subject) -> Result<()>;

    /// What tokenizes a text for it, where the model has no `tokenizer.json`.
    fn encoder(&self, _subject: &Subject) -> Option<Encoder> {
        None
    }

    fn dry_runs<'a>(&self, subject: &'a Subject, place: &Place) -> Result<DryRuns<'a>>;

    /// The tokens by which its work or its cache goes on at a time, where that is fixed.
    fn stride(&self) -> Option<usize> {
        None
    }

    /// The variables that make a sample write its ledger, beside the one that says where. `None`
    /// if only its dry run is traced.
    fn tracing_variables(&self, _own: &Variables) -> Result<Option<Variables>> {
        Ok(None)
    }

    /// How the trace was made, how that was checked, and what it leaves out.
    fn method(&self, trace: &Trace) -> String;

    /// Whether its prediction of the process peak is tested never to be below a measured one.
    fn is_calibrated(&self, _trace: &Trace) -> bool {
        false
    }

    fn remedy(&self, symptom: &Symptom) -> Option<Remedy>;

    /// From the most to the least preferred. It is empty for an engine that has no command of its own.
    fn tiers(&self, _subject: &Subject) -> Vec<Tier> {
        Vec::new()
    }

    /// The engine's own command for a `model` of this name, which needs what its `trace` does.
    /// It fails where this copy of the engine has no flag for one of the arm's settings.
    fn command(
        &self,
        _model: &str,
        _: &Subject,
        _: Workload,
        _trace: &Trace,
    ) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// For a peak that is mostly the KV cache.
    fn smaller_cache(&self) -> Option<Remedy> {
        None
    }
}

pub fn read(spec: &Spec, shared: &Shared) -> Result<Box<dyn Arm>> {
    let index = position(&spec.name, "an arm", &PROVIDED.map(|(name, _)| name))?;
    PROVIDED[index].1(spec, shared)
}

/// The arm that a record names. One that has no spec, or that of a later release, is a user's own.
pub fn recorded(spec: Option<&str>) -> Box<dyn Arm> {
    let provided = spec.and_then(|text| read(&Spec::parse(text).ok()?, &Shared::default()).ok());
    provided.unwrap_or(Box::new(own::Own))
}

/// A line for each engine among the cells, on how its traces were made.
pub fn methods(cells: &[TracedCell]) -> Vec<String> {
    let mut lines = Vec::new();
    for (cell, trace) in cells.iter().filter_map(|cell| Some((cell, cell.trace.as_ref()?))) {
        let (engine, method) = (&trace.engine, recorded(cell.spec.as_deref()).method(trace));
        let mut line = format!("{} {} ({}): {method}.", engine.name, engine.version, engine.device);
        if !trace.assumptions.is_empty() {
            line += &format!(" It assumes {}.", trace.assumptions.join("; and "));
        }
        if !lines.contains(&line) {
            lines.push(line);
        }
    }
    lines
}
