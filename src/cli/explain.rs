use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::dry::{self, Flags, Longest};
use super::{command_to_repeat, print, print_json, write_page};
use crate::analysis::buffers::Explanation;
use crate::analysis::{Summary, Verdict, warnings};
use crate::archive::plan::{ArmPlan, Runner};
use crate::archive::{Archive, writer};
use crate::model::{gguf, presets};
use crate::report::document::{Block, Document};
use crate::report::{buffers, terminal};
use crate::sweep::arm::ArmSettings;
use crate::sweep::settings::Settings;
use crate::sweep::{Progress, Sweep};
use crate::util::interrupt;

/// List the buffers that are alive at the peak, and the lines that make them
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ssd-bench explain --tokens 512,1k,2k
  ssd-bench explain --model org/name --arms transformers:attention=eager --tokens 512,1k,2k
  ssd-bench explain --dry --model qwen3.5-27b --bits 4 --arms mlx-lm --device metal --tokens 128k
  ssd-bench explain --tokens 512,1k,2k -- python3 my_script.py --length {tokens}")]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    /// Trace on shapes alone, from the config: no weights are loaded and nothing is measured
    #[arg(long, conflicts_with = "command")]
    dry: bool,
    /// Write explain.html, one offline page with plots, and explain.json
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Your own PyTorch program, with {tokens} where it takes the prompt's length
    #[arg(last = true, conflicts_with = "arms")]
    command: Vec<String>,
}

#[derive(Serialize)]
struct Answer<'a> {
    #[serde(flatten)]
    explanation: &'a Explanation<'a>,
    synthetic_weights: bool,
    /// Samples that did not run as they should.
    failures: Vec<String>,
    warnings: Vec<String>,
    max_tokens: Longest,
}

pub fn run(args: Args) -> Result<Verdict> {
    args.out.as_deref().map(writer::refuse_archives).transpose()?;
    if args.dry {
        let predicted = args.flags.predict()?;
        return show(
            &args,
            &Answer {
                explanation: &Explanation::of(&predicted.cells(), &[]),
                synthetic_weights: predicted.question.subject.is_synthetic(),
                failures: Vec::new(),
                warnings: predicted.warnings(),
                max_tokens: predicted.longest(),
            },
            predicted.fitting(),
        );
    }
    let scratch = tempfile::tempdir().context("cannot make a temporary folder: check TMPDIR")?;
    let archive = measure(&args, scratch.path())?;
    let summary = Summary::of(&archive);
    let failed = summary.cells.iter().filter(|cell| cell.status.is_a_fault());
    let reaches = summary
        .longest_prompts
        .iter()
        .zip(&archive.manifest.arms)
        .filter(|_| args.flags.circumstances.budget.is_some());
    let longest = reaches.map(|(reach, facts)| {
        let tokens = reach
            .predicted_tokens
            .or(facts.longest_fitting_tokens.filter(|_| reach.measured_tokens.is_none()));
        (reach.arm.into(), tokens.or(reach.measured_tokens).unwrap_or(0))
    });
    let answer = Answer {
        explanation: summary
            .explanation
            .as_ref()
            .filter(|_| summary.complete)
            .context(interrupt::Interrupted)?,
        synthetic_weights: summary.synthetic_weights,
        failures: failed.map(|cell| cell.explained()).collect(),
        warnings: warnings::of_arms(&archive.manifest),
        max_tokens: longest.collect(),
    };
    let fitting = dry::longest_prompts(
        &answer.max_tokens,
        args.flags.circumstances.budget,
        archive.manifest.context_tokens(),
    );
    show(&args, &answer, fitting)
}

/// A sweep of one sample a cell, with its traced runs.
fn measure(Args { flags, command, .. }: &Args, folder: &Path) -> Result<Archive> {
    let (model, is_shape) = (Path::new(&flags.model), flags.bits.or(flags.layers).is_some());
    let has_no_weights = (model.is_file() && !gguf::is_named_by(&flags.model))
        || (!model.exists() && presets::config(&flags.model).is_some());
    ensure!(
        !is_shape
            && !has_no_weights
            && flags.device.is_none()
            && flags.circumstances.machine.is_none(),
        "a config, --bits, --layers, --device and --machine describe what cannot be run here: add --dry"
    );
    let mut plan = Settings::default();
    if !command.is_empty() {
        let arm = ArmPlan::new("script".into(), Runner::Command(command.clone()));
        let takes_a_length = arm.uses("tokens") || arm.needs_prompt();
        ensure!(
            takes_a_length || flags.tokens.as_ref().is_some_and(|it| it.len() == 1),
            "the program would do the same at every length: write {{tokens}} among its arguments"
        );
        plan.arms.push(ArmSettings::new(arm));
    }
    let settings = Settings {
        model: Some((flags.model.clone(), ".".into())),
        tokens: flags.tokens.clone(),
        reps: Some(1),
        generate: flags.circumstances.generate,
        budget_bytes: flags.circumstances.budget,
        shared: flags.circumstances.shared.clone(),
        explain: true,
        ..Settings::default()
    };
    let mut sweep =
        Sweep::open(&settings.over(plan, &flags.arms)?, &command_to_repeat(), folder, false)?;
    interrupt::catch()?;
    sweep.run(&Progress::shown(&sweep.archive)?)?;
    Ok(sweep.archive)
}

fn show(args: &Args, answer: &Answer, fitting: Vec<Block>) -> Result<Verdict> {
    let subject = if args.command.is_empty() { &args.flags.model } else { &args.command.join(" ") };
    let mut document =
        Document { title: format!("The buffers at the peak of {subject}"), blocks: Vec::new() };
    let remarks = [
        (args.dry, "These figures are predictions, not measurements."),
        (answer.synthetic_weights, "The weights are synthetic."),
    ];
    document.blocks.extend(remarks.iter().filter(|it| it.0).map(|it| Block::Subtitle(it.1.into())));
    buffers::add(&mut document, answer.explanation, answer.synthetic_weights);
    document.blocks.extend(fitting);
    document.section("Warnings", [Block::List(answer.warnings.clone())]);
    document.section("Failures", [Block::List(answer.failures.clone())]);
    if args.flags.json {
        print_json(answer)?
    } else {
        print(&terminal::render(&document.blocks))?
    }
    if let Some(out) = &args.out {
        write_page(out, "explain", &document, answer)?;
    }
    Ok(Verdict::of(answer.failures.is_empty() && answer.explanation.untraced.is_empty()))
}
