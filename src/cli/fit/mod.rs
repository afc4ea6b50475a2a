mod page;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::dry::{Circumstances, charts};
use super::{parse_bits, print, print_json, write_page};
use crate::analysis::{Verdict, warnings};
use crate::archive::writer;
use crate::engines;
use crate::engines::builtin::Tuning;
use crate::engines::spec::Spec;
use crate::engines::subject::Supposing;
use crate::estimate::Question;
use crate::estimate::fit::{Choice, Search, smallest_machine};
use crate::model::{gguf, presets};
use crate::report::document::Block;
use crate::report::terminal;
use crate::sweep::arm::ArmSettings;
use crate::trace::machine::Machine;
use crate::util::units;

/// Tried in turn, after the weights as they are stored, where those are not quantized.
const FEWER_BITS: [usize; 2] = [8, 4];
/// In --bits, this stands for the weights as they are stored.
const AS_STORED: usize = 16;
/// These flags come with those of `estimate`, but no engine's command could carry them.
const TUNING: [&str; 5] = ["engine", "dtype", "chunk-size", "window", "cache-limit"];

/// Find the settings with which a model fits a machine, and print the command
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ssd-bench fit --model qwen3.5-27b --bits 4 --machine m4-pro-48gb --tokens 128k
  ssd-bench fit --model llama-3.1-8b,gemma-4-26b-a4b --bits 4 --machine m4-24gb
  ssd-bench fit --model org/name-GGUF:Q4_K_M --machine rtx-4090 --tokens 32k

It exits 1 if nothing fits.")]
#[command(mut_args = |flag| match TUNING.contains(&flag.get_long().unwrap_or_default()) {
    true => flag.hide(true),
    false => flag,
})]
pub struct Args {
    /// One or more of: a folder, a config.json, a .gguf, a hub id, a preset
    #[arg(long, value_delimiter = ',', required = true)]
    model: Vec<String>,
    /// The prompt's length [default: the longest that fits]
    #[arg(long, value_name = "N", value_parser = units::parse_tokens)]
    tokens: Option<usize>,
    /// mlx-lm or llama.cpp, with options such as bin= or version= [default: the one that loads each model]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    engines: Vec<String>,
    /// Bits to which mlx-lm may quantize the weights; 16 is as stored [default: as stored, then 8 and 4 if need be]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_level)]
    bits: Vec<usize>,
    #[command(flatten)]
    circumstances: Circumstances,
    /// Write fit.html, one offline page with plots, and fit.json
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn parse_level(text: &str) -> Result<usize, String> {
    if text.trim() == "16" { Ok(AS_STORED) } else { parse_bits(text.trim()) }
}

#[derive(Serialize)]
struct Row {
    model: String,
    /// Absent for the weights as they are stored.
    bits: Option<usize>,
    arm: String,
    tokens: usize,
    fits: bool,
    predicted_allocator_bytes: u64,
    predicted_bytes: u64,
    upper_bytes: u64,
    /// What is left of the limit. It is negative where that is passed.
    room_bytes: i64,
    lossless: bool,
    /// What changes the outputs.
    losses: Vec<String>,
    command: Vec<String>,
    /// What a user must know or do before the command.
    notes: Vec<String>,
    /// For one that does not fit.
    smallest_machine: Option<String>,
    #[serde(skip)]
    choice: Choice,
}

#[derive(Default, Serialize)]
struct Answer {
    /// For each model, best first.
    choices: Vec<Row>,
    machine: Option<Machine>,
    generate: usize,
    cached: usize,
    concurrency: usize,
    synthetic_weights: bool,
    methods: Vec<String>,
    warnings: Vec<String>,
}

pub fn run(args: Args) -> Result<Verdict> {
    args.out.as_deref().map(writer::refuse_archives).transpose()?;
    ensure!(
        args.circumstances.shared.tuning == Tuning::default(),
        "`fit` takes none of --{}: name an engine with --engines, or ask `estimate`",
        TUNING.join(", --")
    );
    let mut answer = Answer::default();
    for model in &args.model {
        args.search(model.trim(), &mut answer).with_context(|| format!("the model {model}"))?;
    }
    let predictions = || answer.choices.iter().map(|row| &row.choice.prediction);
    let facts: Vec<_> = predictions().map(|it| (it.arm().into(), it.facts.clone())).collect();
    answer.warnings.extend(warnings::of_facts(&facts));
    answer.methods =
        engines::methods(&predictions().flat_map(|it| it.cells.clone()).collect::<Vec<_>>());
    answer.machine = predictions().find_map(|it| it.machine.clone());

    let mut document = page::describe(&answer, &args);
    if args.json {
        print_json(&answer)?
    } else {
        print(&terminal::render(&document.blocks))?
    }
    if let Some(out) = &args.out {
        document.blocks.splice(2..2, args.charts(&answer)?);
        write_page(out, "fit", &document, &answer)?;
    }
    Ok(Verdict::of(answer.choices.iter().any(|row| row.fits)))
}

impl Args {
    fn question(&self, model: &str, bits: Option<usize>) -> Result<Question> {
        let suited = engines::advised_for(model);
        let mut engine = self.engines.is_empty().then(|| suited.to_owned());
        for text in &self.engines {
            let name = engines::advised(&Spec::parse(text)?)?;
            engine = engine.or((name == suited).then(|| text.clone()));
        }
        let engine =
            engine.with_context(|| format!("only {suited} loads it: add that to --engines"))?;
        let supposing = Supposing { bits, ..Supposing::default() };
        self.circumstances.question(model, &[engine], self.circumstances.machine()?, supposing)
    }

    /// The formats to try, from the most bits down.
    fn levels(&self, model: &str) -> Vec<Option<usize>> {
        let mut levels = self.bits.clone();
        if gguf::is_named_by(model)
            && (levels.is_empty() || !self.model.iter().all(|it| gguf::is_named_by(it)))
        {
            return vec![None];
        }
        if levels.is_empty() {
            levels = [&[AS_STORED][..], &FEWER_BITS].concat();
        }
        levels.sort_by(|a, b| b.cmp(a));
        levels.dedup();
        levels.into_iter().map(|bits| (bits != AS_STORED).then_some(bits)).collect()
    }

    /// Adds the choices that fit, or else the one that comes closest.
    fn search(&self, model: &str, answer: &mut Answer) -> Result<()> {
        let (mut rows, mut closest) = (Vec::new(), None);
        for (index, bits) in self.levels(model).into_iter().enumerate() {
            let (question, name) = (self.question(model, bits)?, name_in_a_command(model, bits));
            let search = Search { question: &question, model: &name, tokens: self.tokens };
            let found = search.run()?;
            let any =
                found.fitting.first().or(found.closest.as_ref()).context("no setting was tried")?;
            let (room, trace) = (search.room(any), &any.trace);
            ensure!(
                any.tokens <= room,
                "its context leaves room for a prompt of {}: ask for fewer --tokens, --cached or --generate",
                units::tokens(room)
            );
            let is_quantized = bits.is_none()
                && trace.parameters.is_some_and(|it| 2 * trace.weights_bytes < 3 * it);
            let row = |choice| Row::of(&question, model, bits, index > 0, choice);
            rows.extend(found.fitting.into_iter().map(row).collect::<Result<Vec<_>>>()?);
            let failing = found.closest.map(row).transpose()?;
            answer.warnings.extend(
                found
                    .refusal
                    .map(|it| format!("A quantized cache is not offered for {model}: {it}")),
            );
            let workload = question.workload;
            (answer.generate, answer.cached, answer.concurrency) =
                (workload.generate, workload.cached, workload.concurrency);
            answer.synthetic_weights |= question.subject.is_synthetic();
            closest = failing.map(|row| (row, question)).or(closest);
            if self.bits.is_empty() && (found.is_settled || is_quantized) {
                break;
            }
        }
        rows.sort_by_key(|row| !row.lossless);
        if let Some((mut row, mut question)) = closest.filter(|_| rows.is_empty()) {
            row.smallest_machine = smallest_machine(&mut question, &row.choice)?.map(|it| it.name);
            rows.push(row);
        }
        answer.choices.extend(rows);
        Ok(())
    }

    /// Of each choice. That of one model also has the engine's default settings beside it.
    fn charts(&self, answer: &Answer) -> Result<Vec<Block>> {
        let mut curves = Vec::new();
        for row in &answer.choices {
            let question = self.question(&row.model, row.bits)?;
            let mut arms = vec![ArmSettings::parse(&row.arm)?];
            let is_first = curves.is_empty() && self.model.len() == 1;
            arms.extend(
                question
                    .settings
                    .arms
                    .iter()
                    .filter(|it| is_first && it.plan.name != row.arm)
                    .cloned(),
            );
            for curve in question.curves(&arms, &[row.tokens])? {
                let model = (self.model.len() > 1).then(|| format!("{}, ", row.model));
                let bits = row.bits.map(|bits| format!("{bits}-bit, "));
                curves.push((
                    format!(
                        "{}{}{}",
                        model.unwrap_or_default(),
                        bits.unwrap_or_default(),
                        curve.arm()
                    ),
                    curve,
                ));
            }
        }
        Ok(charts(&curves, answer.synthetic_weights))
    }
}

/// Whether it is a preset or a config, for which there are no weights to name.
fn is_only_a_shape(model: &str) -> bool {
    let path = Path::new(model);
    (path.is_file() && !gguf::is_named_by(model))
        || (!path.exists() && presets::config(model).is_some())
}

/// The model itself, or a folder that is to hold it in that many bits.
fn name_in_a_command(model: &str, bits: Option<usize>) -> String {
    let name = Path::new(model).file_name().unwrap_or_default().to_string_lossy();
    match (bits, name.trim_end_matches(".json")) {
        (Some(bits), name) => format!("./{name}-{bits}bit"),
        (None, name) if is_only_a_shape(model) => format!("./{name}"),
        (None, _) => model.into(),
    }
}

impl Row {
    fn of(
        question: &Question,
        model: &str,
        bits: Option<usize>,
        has_fewer_bits: bool,
        choice: Choice,
    ) -> Result<Self> {
        let command = match &choice.command {
            Err(error) if choice.fits() => bail!("{} would fit, but {error}", choice.arm()),
            command => command.as_ref().cloned().unwrap_or_default(),
        };
        let of_weights =
            bits.filter(|_| has_fewer_bits).map(|bits| format!("weights in {bits} bits"));
        let losses: Vec<_> = of_weights.into_iter().chain(choice.loss.clone()).collect();
        Ok(Self {
            model: model.into(),
            bits,
            arm: choice.arm().into(),
            tokens: choice.tokens,
            fits: choice.fits(),
            predicted_allocator_bytes: choice.trace.allocator_bytes(),
            predicted_bytes: choice.trace.predicted_bytes(),
            upper_bytes: choice.trace.upper_bytes(),
            room_bytes: choice.limits.memory_bytes as i64 - choice.trace.upper_bytes() as i64,
            lossless: losses.is_empty(),
            losses,
            command,
            notes: page::notes(question, model, bits, &choice),
            smallest_machine: None,
            choice,
        })
    }
}
