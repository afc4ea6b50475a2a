//! The flags that say what a sweep measures. An audit reads a recorded command with them too.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::settings::Settings;
use super::{parameters, plan_file, shards};
use crate::engines::Shared;
use crate::util::units::{self, Lengths};

#[derive(clap::Args)]
pub struct Flags {
    /// A plan file with arms of your own. Flags outrank its keys
    #[arg(value_name = "PLAN.toml")]
    pub plan: Option<PathBuf>,
    /// A folder, a .gguf, a hub id (org/name[@revision][:quantization]) or `demo` [default: demo]
    #[arg(long)]
    pub model: Option<String>,
    /// The arms, the baseline first [default: llama.cpp for a GGUF, else quadratic,chunked,streamed]
    #[arg(long, value_delimiter = ',')]
    pub arms: Vec<String>,
    #[command(flatten)]
    pub extent: Extent,
    /// Cut the prompts from this text
    #[arg(long, value_name = "FILE")]
    pub prompt_file: Option<PathBuf>,
    #[command(flatten)]
    pub shared: Shared,
    /// Run each arm that uses {NAME} once for each value: step=256,512
    #[arg(long, value_name = "NAME=LIST", value_parser = parameters::parse)]
    pub parameter: Vec<(String, Vec<serde_json::Value>)>,
    /// The revision of each arm that runs {checkout} and has no `rev`. `.` is the working tree
    #[arg(long, value_name = "REV")]
    pub rev: Option<String>,
    /// Also trace each cell, apart from its samples, and report the buffers at its peak
    #[arg(long)]
    pub explain: bool,
    /// Run only the Ith of N parts of the plan, for `merge` to join
    #[arg(long, value_name = "I/N", value_parser = shards::parse)]
    pub shard: Option<(usize, usize)>,
}

/// How much is measured, and within what. `bisect` takes these too.
#[derive(clap::Args)]
pub struct Extent {
    /// Prompt lengths: 1519,3019 or 1k,2k or 512..4096:512 [default: five, from 515 to 4099]
    #[arg(long, value_name = "LIST", value_parser = units::parse_lengths)]
    pub tokens: Option<Lengths>,
    /// Samples in a cell [default: 3]
    #[arg(long, value_name = "N")]
    pub reps: Option<usize>,
    /// Greedy tokens that each sample decodes [default: 8]
    #[arg(long, value_name = "N")]
    pub generate: Option<usize>,
    /// The most memory that a sample may take [default: 85% of what is available]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub budget: Option<u64>,
    /// The most time that a sample may take, like 90s or 10m
    #[arg(long, value_name = "DURATION", value_parser = units::parse_duration)]
    pub timeout: Option<Duration>,
    /// Start cells that are predicted not to fit, leaving only the watchdog
    #[arg(long)]
    pub no_admission: bool,
}

impl Extent {
    pub fn settings(self) -> Settings {
        Settings {
            tokens: self.tokens,
            reps: self.reps,
            generate: self.generate,
            budget_bytes: self.budget,
            timeout: self.timeout,
            admission: self.no_admission.then_some(false),
            ..Settings::default()
        }
    }
}

impl Flags {
    /// These flags over their plan file.
    pub fn settings(self) -> Result<Settings> {
        let flags = Settings {
            model: self.model.map(|model| (model, ".".into())),
            prompt_file: self.prompt_file,
            shared: self.shared,
            parameters: self.parameter.into_iter().collect(),
            explain: self.explain,
            shard: self.shard,
            ..self.extent.settings()
        };
        let plan = self.plan.map(|path| plan_file::read(&path, &flags.parameters)).transpose()?;
        let mut settings = flags.over(plan.unwrap_or_default(), &self.arms)?;
        if let Some(name) = &self.rev {
            settings.supply_revision(name)?;
        }
        Ok(settings)
    }
}
