//! The flags that `estimate` and `explain` share, and the dry runs that both make.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::parse_bits;
use crate::analysis::warnings;
use crate::archive::key::CellKey;
use crate::archive::manifest::ArmFacts;
use crate::archive::plan::{DEFAULT_GENERATE, DEFAULT_TOKENS};
use crate::archive::trace::TracedCell;
use crate::arms::Shared;
use crate::arms::subject::{Subject, Supposing};
use crate::checkpoint::source::DEMO;
use crate::predict::search::Limits;
use crate::predict::{Device, Workload};
use crate::report::document::Block;
use crate::sweep::arm::ArmSettings;
use crate::sweep::settings::Settings;
use crate::units::{self, Lengths, count, size};

#[derive(clap::Args)]
pub struct Flags {
    /// A folder, a config.json, a hub id, one of synth's presets, or `demo`
    #[arg(long, default_value = DEMO)]
    pub model: String,
    /// Built-in ones, transformers or mlx-lm, with any options [default: quadratic,chunked,streamed]
    #[arg(long, value_delimiter = ',')]
    pub arms: Vec<String>,
    /// Prompt lengths [default: those of sweep]
    #[arg(long, value_name = "LIST", value_parser = units::parse_lengths)]
    pub tokens: Option<Lengths>,
    /// Also give the longest prompt that fits in this much memory
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub budget: Option<u64>,
    /// As if the weights were quantized to N bits by mlx-lm
    #[arg(long, value_name = "N", value_parser = parse_bits)]
    pub bits: Option<usize>,
    /// As if the model had only its first N layers
    #[arg(long, value_name = "N")]
    pub layers: Option<usize>,
    #[command(flatten)]
    pub shared: Shared,
    /// MLX's device [default: this host's for mlx-lm. Built in: metal, but cpu in a Linux build with mlx]
    #[arg(long, value_enum, ignore_case = true)]
    pub device: Option<Device>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

/// By arm.
pub type Longest = BTreeMap<String, usize>;

pub struct Predicted {
    pub subject: Subject,
    /// From short to long. Each has its trace.
    pub cells: Vec<TracedCell>,
    pub max_tokens: Longest,
    pub warnings: Vec<String>,
}

impl Flags {
    /// One arm after another, since each outside engine is a large process.
    pub fn predict(&self) -> Result<Predicted> {
        let flags = Settings { shared: self.shared.clone(), ..Settings::default() };
        let settings = flags.over(Settings::default(), &self.arms)?;
        let supposing = Supposing { bits: self.bits, layers: self.layers, device: self.device };
        let subject = Subject::described(&self.model, supposing)?;
        let mut predicted = Predicted {
            subject,
            cells: Vec::new(),
            max_tokens: Longest::new(),
            warnings: Vec::new(),
        };
        let mut arms = Vec::new();
        for arm in &settings.arms {
            let facts = self.predict_arm(arm, &settings, &mut predicted);
            arms.push((
                arm.plan.label(),
                facts.with_context(|| format!("the arm {}", arm.plan.name))?,
            ));
        }
        predicted.warnings = warnings::of_facts(&arms);
        predicted.cells.sort_by_key(|it| it.cell.tokens);
        Ok(predicted)
    }

    fn predict_arm(
        &self,
        arm: &ArmSettings,
        settings: &Settings,
        predicted: &mut Predicted,
    ) -> Result<ArmFacts> {
        let Predicted { subject, cells, max_tokens, .. } = predicted;
        let (mut ready, name) = (arm.make_ready(settings, false)?, &arm.plan.name);

        let mut dry_runs = ready.arm.dry_runs(subject, &ready.place)?;
        let workload = |tokens| Workload { tokens, generate: DEFAULT_GENERATE };
        let lengths = self.tokens.as_deref().unwrap_or(&DEFAULT_TOKENS);
        let traces: Vec<_> =
            lengths.iter().map(|&tokens| dry_runs(workload(tokens))).collect::<Result<_>>()?;
        ready.facts.add_remarks_of(&traces);
        for (&tokens, trace) in lengths.iter().zip(traces) {
            cells.push(TracedCell {
                cell: CellKey {
                    arm: name.clone(),
                    tokens,
                    prompt: None,
                    parameters: BTreeMap::new(),
                },
                spec: ready.arm.spec().map(ToString::to_string),
                manifest_sha256: None,
                trace: Some(trace),
                reason: None,
            });
        }
        if let Some(budget) = self.budget {
            let limits = Limits::of(budget, ready.facts.engine.as_ref());
            max_tokens.insert(
                name.clone(),
                limits.longest_prompt(&mut dry_runs, workload(1), subject.context())?,
            );
        }
        Ok(ready.facts)
    }
}

pub fn longest_prompts(
    longest: &Longest,
    budget: Option<u64>,
    context: Option<usize>,
) -> Vec<Block> {
    let Some(budget) = budget.filter(|_| !longest.is_empty()) else { return Vec::new() };
    let lines = longest.iter().map(|(arm, &tokens)| match tokens {
        0 => format!("{arm}: not even one token"),
        _ if Some(tokens) == context => {
            format!("{arm}: {} tokens, the model's whole context", count(tokens))
        }
        _ => format!("{arm}: {}", units::tokens(tokens)),
    });
    vec![
        Block::Heading(format!("The longest prompt that fits in {}", size(budget))),
        Block::List(lines.collect()),
    ]
}
