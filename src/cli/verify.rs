use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;

use super::output::{print, print_json};
use crate::analysis::Verdict;
use crate::engines::Shared;
use crate::engines::builtin::Tuning;
use crate::model::encoding::Dtype;
use crate::model::source::Need;
use crate::report::document::Block;
use crate::report::terminal;
use crate::runtime::arm::ArmKind;
use crate::runtime::backend::EngineKind;
use crate::sweep::plan_file;
use crate::sweep::settings::Settings;
use crate::sweep::setup::Setup;
use crate::verify;

/// Check a scan or an engine against an f64 reference
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ssd-bench verify
  ssd-bench verify --model demo
  ssd-bench verify --arms transformers:version=5.27.1,transformers:version=5.12.1")]
pub struct Args {
    /// Check this plan's arms against the reference, through the whole model
    #[arg(value_name = "PLAN.toml")]
    plan: Option<PathBuf>,
    /// Also run the four core cases through this whole model
    #[arg(long)]
    model: Option<String>,
    /// The arms to check against the reference, through the whole model [default: the built-in ones]
    #[arg(long, value_delimiter = ',')]
    arms: Vec<String>,
    #[command(flatten)]
    python: super::flags::PythonArgs,
    /// [default: mlx in a build that has it, else cpu]
    #[arg(long, value_parser = super::flags::choice::<EngineKind>(), ignore_case = true)]
    engine: Option<EngineKind>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Verdict> {
    let (engine, mut sections) = (args.engine.unwrap_or_default(), Vec::new());
    if args.plan.is_none() {
        sections.push(verify::ssd::check(engine)?);
    }
    if args.plan.is_some() || args.model.is_some() || !args.arms.is_empty() {
        let (plan, arms) = match &args.plan {
            Some(path) => (plan_file::read(path, &Default::default())?, args.arms),
            None if !args.arms.is_empty() => (Settings::default(), args.arms),
            None => (
                Settings::default(),
                ArmKind::all_on(engine).iter().map(|arm| arm.name().into()).collect(),
            ),
        };
        let flags = Settings {
            model: args.model.as_deref().map(crate::model::ModelRef::parse),
            shared: Shared {
                tuning: Tuning {
                    engine: args.engine,
                    dtype: Some(Dtype::F32),
                    ..Tuning::default()
                },
                ..args.python.get()
            },
            ..Settings::default()
        };
        let setup = Setup::new(&flags.over(plan, &arms)?, Some(Need::Runnable))?;
        let checkpoint =
            setup.model.as_ref().context("verify needs a model")?.subject.checkpoint()?;
        sections.push(verify::model::check(checkpoint, &setup.arms, &setup.runner)?);
    }

    if args.plan.is_none() {
        sections.push(verify::delta::check(engine)?);
    }

    let failures: Vec<_> = sections.iter().flat_map(|section| section.failures.clone()).collect();
    let verdict = Verdict::of(failures.is_empty());
    if args.json {
        print_json(&json!({"verdict": verdict, "failures": failures, "sections": sections}))?;
    } else {
        let mut blocks: Vec<_> = sections.iter().flat_map(verify::Section::blocks).collect();
        blocks.extend((!failures.is_empty()).then_some(Block::List(failures)));
        blocks.push(Block::Strong(format!("Verdict: {}.", verdict.name())));
        print(&terminal::render(&blocks))?;
    }
    Ok(verdict)
}
