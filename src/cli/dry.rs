//! The flags that describe a dry run, which `estimate`, `explain` and `fit` share.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::{parse_bits, parse_group_size};
use crate::analysis::warnings;
use crate::archive::plan::{DEFAULT_GENERATE, DEFAULT_TOKENS};
use crate::archive::trace::TracedCell;
use crate::engines::Shared;
use crate::engines::subject::{Subject, Supposing};
use crate::estimate::{Prediction, Question};
use crate::model::source::DEMO;
use crate::report::document::Block;
use crate::report::plots;
use crate::sweep::settings::Settings;
use crate::trace::Device;
use crate::trace::machine::Machine;
use crate::util::limits;
use crate::util::units::{self, Lengths, count, size};

#[derive(clap::Args)]
pub struct Flags {
    /// A folder, a config.json, a .gguf, a hub id (org/name or org/name:Q4_K_M), a preset, or `demo`
    #[arg(long, default_value = DEMO)]
    pub model: String,
    /// Built-in ones, mlx-lm, llama.cpp or transformers, with any options [default: llama.cpp for a GGUF, else quadratic,chunked,streamed]
    #[arg(long, value_delimiter = ',')]
    pub arms: Vec<String>,
    /// Prompt lengths [default: those of sweep]
    #[arg(long, value_name = "LIST", value_parser = units::parse_lengths)]
    pub tokens: Option<Lengths>,
    /// As if the weights were quantized to N bits by mlx-lm
    #[arg(long, value_name = "N", value_parser = parse_bits)]
    pub bits: Option<usize>,
    /// As if the model had only its first N layers
    #[arg(long, value_name = "N")]
    pub layers: Option<usize>,
    /// The device of MLX or llama.cpp [default: this host's. Built in: metal, but cpu in a Linux build with mlx]
    #[arg(long, value_enum, ignore_case = true)]
    pub device: Option<Device>,
    #[command(flatten)]
    pub circumstances: Circumstances,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct Circumstances {
    /// One that `machines` lists, like m4-pro-48gb, or a file with its entry [default: this host]
    #[arg(long, value_name = "NAME|FILE")]
    pub machine: Option<String>,
    /// The memory that it must fit in, in place of the machine's
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub budget: Option<u64>,
    /// Tokens in the reply [default: 8]
    #[arg(long, value_name = "N", value_parser = parse_reply)]
    pub generate: Option<usize>,
    /// The weights that share a scale, with --bits [default: 64]
    #[arg(long, value_name = "N", value_parser = parse_group_size, requires = "bits")]
    pub group_size: Option<usize>,
    #[command(flatten)]
    pub shared: Shared,
}

fn parse_reply(text: &str) -> Result<usize> {
    let tokens = units::parse_tokens(text)?;
    ensure!(tokens <= limits::GENERATE, "it is above the limit of {}", limits::GENERATE);
    Ok(tokens)
}

/// By arm.
pub type Longest = BTreeMap<String, usize>;

pub struct Predicted {
    pub question: Question,
    pub arms: Vec<Prediction>,
}

impl Circumstances {
    pub fn machine(&self) -> Result<Option<Machine>> {
        self.machine.as_deref().map(Machine::parse).transpose()
    }

    pub fn question(
        &self,
        model: &str,
        arms: &[String],
        machine: Option<Machine>,
        mut supposing: Supposing,
    ) -> Result<Question> {
        let flags = Settings {
            model: Some((model.into(), ".".into())),
            shared: self.shared.clone(),
            ..Settings::default()
        };
        let settings = flags.over(Settings::default(), arms)?;
        if let Some(machine) = &machine {
            ensure!(
                supposing.device.is_none_or(|it| it == machine.device),
                "{} computes on {}: drop --device",
                machine.name,
                machine.device.name()
            );
            supposing = supposing.on(machine);
        }
        Ok(Question {
            subject: Subject::described(
                model,
                Supposing {
                    group_size: self.group_size.filter(|_| supposing.bits.is_some()),
                    ..supposing
                },
            )?,
            workload: self.shared.load.workload(1, self.generate.unwrap_or(DEFAULT_GENERATE)),
            settings,
            machine,
            budget: self.budget,
        })
    }
}

impl Flags {
    pub fn question(&self) -> Result<Question> {
        let supposing = Supposing {
            bits: self.bits,
            layers: self.layers,
            device: self.device,
            ..Supposing::default()
        };
        self.circumstances.question(
            &self.model,
            &self.arms,
            self.circumstances.machine()?,
            supposing,
        )
    }

    pub fn predict(&self) -> Result<Predicted> {
        let question = self.question()?;
        let arms = question.predict(self.tokens.as_deref().unwrap_or(&DEFAULT_TOKENS))?;
        Ok(Predicted { question, arms })
    }
}

impl Predicted {
    /// From short to long.
    pub fn cells(&self) -> Vec<TracedCell> {
        let mut cells: Vec<_> = self.arms.iter().flat_map(|arm| arm.cells.clone()).collect();
        cells.sort_by_key(|it| it.cell.tokens);
        cells
    }

    pub fn longest(&self) -> Longest {
        self.arms.iter().filter_map(|it| Some((it.arm().into(), it.longest_prompt?))).collect()
    }

    pub fn context(&self) -> Option<usize> {
        self.arms.iter().find_map(|arm| arm.context)
    }

    pub fn warnings(&self) -> Vec<String> {
        let facts: Vec<_> =
            self.arms.iter().map(|it| (it.arm().into(), it.facts.clone())).collect();
        warnings::of_facts(&facts)
    }

    /// Whether each cell fits, below each limit that applies, and then the longest prompts.
    pub fn fitting(&self) -> Vec<Block> {
        let mut blocks = Vec::new();
        let heading = |arm: &Prediction| match (&arm.machine, self.question.budget) {
            (_, Some(budget)) => Some(format!("In {}", size(budget))),
            (Some(it), None) => Some(format!(
                "On {}, where {} may use {} of {}",
                it.name,
                it.device.name(),
                size(it.working_set_bytes),
                size(it.memory_bytes)
            )),
            (None, None) => None,
        };
        for arms in self.arms.chunk_by(|a, b| {
            heading(a).is_some() == heading(b).is_some()
                && a.machine.as_ref().map(|it| it.device) == b.machine.as_ref().map(|it| it.device)
        }) {
            let Some(heading) = heading(&arms[0]) else { continue };
            blocks.extend([
                Block::Heading(heading),
                Block::List(arms.iter().flat_map(|arm| self.verdicts(arm)).collect()),
            ]);
        }
        let room = self.context().map(|it| it.saturating_sub(self.question.workload.cached));
        let memory = self.arms.iter().find_map(|arm| Some(arm.limits?.memory_bytes));
        blocks.extend(longest_prompts(&self.longest(), memory, room));
        blocks
    }

    /// Of the cells that fit, only the longest has a line.
    fn verdicts(&self, arm: &Prediction) -> Vec<String> {
        let Some(limits) = arm.limits else { return Vec::new() };
        let all_fit = arm.traces().all(|(_, trace)| limits.excess(trace) <= 0.0);
        let shown = arm.traces().skip(if all_fit { arm.cells.len() - 1 } else { 0 });
        let lines = shown.map(|(cell, trace)| {
            let cure = self.question.cure(arm, trace).map(|it| format!(" It would after `{it}`."));
            format!(
                "{} at {} {}.{}",
                arm.arm(),
                units::tokens(cell.cell.tokens),
                limits.verdict(trace),
                cure.unwrap_or_default()
            )
        });
        lines.collect()
    }
}

/// Of `arms`, each with its name in the legend.
pub fn charts(arms: &[(String, Prediction)], is_synthetic: bool) -> Vec<Block> {
    let mut charts = plots::predicted::all(arms);
    charts.iter_mut().for_each(|chart| chart.label_synthetic(is_synthetic));
    charts.into_iter().map(Block::Chart).collect()
}

/// `room` is what the model's context has left for a prompt.
pub fn longest_prompts(longest: &Longest, memory: Option<u64>, room: Option<usize>) -> Vec<Block> {
    let Some(memory) = memory.filter(|_| !longest.is_empty()) else { return Vec::new() };
    let lines = longest.iter().map(|(arm, &tokens)| match tokens {
        0 => format!("{arm}: not even one token"),
        _ if Some(tokens) == room => {
            format!("{arm}: {} tokens, the model's whole context", count(tokens))
        }
        _ if room.is_none() => format!(
            "{arm}: {}, by memory alone, since the model's context is not known",
            units::tokens(tokens)
        ),
        _ => format!("{arm}: {}", units::tokens(tokens)),
    });
    vec![
        Block::Heading(format!("The longest prompt that fits in {}", size(memory))),
        Block::List(lines.collect()),
    ]
}
