use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use super::{Lengths, note, print, print_json};
use crate::archive::plan::Slot;
use crate::archive::sample::{Sample, Status};
use crate::archive::writer;
use crate::report::summary::{Summary, Verdict};
use crate::report::{self, warnings};
use crate::sweep::settings::{Settings, Tuning};
use crate::sweep::{self, Sweep, plan_file, prepare};
use crate::{interrupt, units};

/// Measure each arm at each prompt length in fresh processes, and write an archive
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ssd-bench sweep
  ssd-bench sweep --model ./checkpoint --tokens 1519,3019 --budget 20GiB
  ssd-bench sweep --arms chunked:chunk=64,chunked:chunk=256,streamed:window=1k
  ssd-bench sweep plan.toml --out evidence --resume")]
pub struct Args {
    /// A plan file with arms of your own. Flags outrank its keys
    #[arg(value_name = "PLAN.toml")]
    plan: Option<PathBuf>,
    /// A folder, a hub id (org/name[@revision]) or `demo` [default: demo]
    #[arg(long)]
    model: Option<String>,
    /// The arms, the baseline first [default: quadratic,chunked,streamed]
    #[arg(long, value_delimiter = ',')]
    arms: Vec<String>,
    /// Prompt lengths: 1519,3019 or 1k,2k or 512..4096:512 [default: five, from 515 to 4099]
    #[arg(long, value_name = "LIST", value_parser = units::parse_lengths)]
    tokens: Option<Lengths>,
    /// Samples in a cell [default: 3]
    #[arg(long, value_name = "N")]
    reps: Option<usize>,
    /// Greedy tokens that each sample decodes [default: 8]
    #[arg(long, value_name = "N")]
    generate: Option<usize>,
    /// Cut the prompts from this text
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    #[command(flatten)]
    tuning: Tuning,
    /// The most memory that a sample may take [default: 85% of what is available]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    budget: Option<u64>,
    /// The most time that a sample may take, like 90s or 10m
    #[arg(long, value_name = "DURATION", value_parser = units::parse_duration)]
    timeout: Option<Duration>,
    /// Start cells that are predicted not to fit, leaving only the watchdog
    #[arg(long)]
    no_admission: bool,
    /// The archive's folder [default: sweeps/TIME]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Finish the sweep that this same command started in --out
    #[arg(long)]
    resume: bool,
    /// Print summary.json as one line
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Verdict> {
    ensure!(
        !args.resume || args.out.is_some(),
        "--resume needs --out, the folder of the sweep to finish"
    );
    let out = args.out.unwrap_or_else(default_folder);
    let resuming = writer::holds_archive(&out, args.resume)?;
    let flags = Settings {
        model: args.model.map(|model| (model, ".".into())),
        tokens: args.tokens,
        reps: args.reps,
        generate: args.generate,
        budget_bytes: args.budget,
        timeout: args.timeout,
        admission: args.no_admission.then_some(false),
        prompt_file: args.prompt_file,
        tuning: args.tuning,
        ..Settings::default()
    };
    let plan = args.plan.as_deref().map(plan_file::read).transpose()?.unwrap_or_default();
    let prepared = prepare::prepare(&flags.over(plan, &args.arms)?, &command_to_repeat())?;

    interrupt::catch()?;
    let mut sweep =
        if resuming { Sweep::resume(prepared, &out)? } else { Sweep::start(prepared, &out)? };
    warnings::of_plan(&sweep.archive.manifest)
        .iter()
        .for_each(|warning| note(&format!("warning: {warning}")));
    let bar = ProgressBar::new(sweep.archive.manifest.plan.slots().count() as u64)
        .with_style(ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}")?)
        .with_position(sweep.archive.samples.len() as u64);
    bar.enable_steady_tick(Duration::from_millis(500));
    let ran = sweep.run(&bar);
    bar.finish_and_clear();

    let summary = Summary::of(&sweep.archive);
    let written = report::write(&sweep.writer.lock, &sweep.archive, &summary).context(sweep::KEPT);
    ran.and(written)?;
    if args.json {
        note(&format!("Archive: {}", out.display()));
        print_json(&summary)?;
    } else {
        print(&format!(
            "{}\nArchive: {} (open report.html)",
            report::for_terminal(&summary),
            out.display()
        ))?;
    }
    if !summary.complete {
        note(&format!(
            "Interrupted. To finish, repeat the command with --resume --out {}",
            out.display()
        ));
    }
    Ok(summary.verdict)
}

fn default_folder() -> PathBuf {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(':', "");
    let names = [now.clone()].into_iter().chain((2..).map(|number| format!("{now}-{number}")));
    names
        .map(|name| PathBuf::from("sweeps").join(name))
        .find(|folder| !folder.exists())
        .unwrap_or_default()
}

/// This command line, without the flags that only say where it writes.
fn command_to_repeat() -> Vec<String> {
    let mut words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    let mut command = vec!["ssd-bench".to_owned()];
    while let Some(word) = words.next() {
        match word.as_str() {
            "--out" => drop(words.next()),
            "--resume" | "--json" => {}
            _ if word.starts_with("--out=") => {}
            _ => command.push(word),
        }
    }
    command
}

impl sweep::Progress for ProgressBar {
    fn starting(&self, slot: &Slot) {
        self.set_message(slot.to_string());
    }

    /// Where there is no terminal to draw a bar on, each sample gets a line.
    fn finished(&self, sample: &Sample) {
        self.inc(1);
        if self.is_hidden() {
            let peak = sample.measured.process_peak_bytes.filter(|_| sample.status == Status::Ok);
            let outcome = peak.map_or(sample.status.name().into(), units::size);
            note(&format!(
                "[{}/{}] {}: {outcome}",
                self.position(),
                self.length().unwrap_or(0),
                sample.slot
            ));
        }
    }
}
