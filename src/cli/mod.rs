//! The command line: one file for each subcommand, which parses, calls the library and prints.

mod audit;
mod bisect;
mod compare;
mod doctor;
mod dry;
mod estimate;
mod explain;
mod fit;
mod machines;
mod merge;
mod prefill;
mod report;
mod sweep;
mod synth;
mod verify;

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use serde::Serialize;

use crate::analysis::{Summary, Verdict};
use crate::archive::Archive;
use crate::model::encoding::BITS;
use crate::report::document::Document;
use crate::report::html;
use crate::util::console::note;
use crate::util::files;

/// Measure, archive and audit what prefill costs in memory
#[derive(Parser)]
#[command(
    name = "ssd-bench",
    version,
    after_help = "\
Examples:
  ssd-bench fit --model qwen3.5-27b --bits 4 --machine m4-pro-48gb --tokens 128k
  ssd-bench sweep
  ssd-bench sweep --model org/name --tokens 1k..8k:1k
  ssd-bench sweep plan.toml
  ssd-bench explain --model org/name --arms transformers --tokens 1k,2k,4k
  ssd-bench estimate --model nemotron-3-nano-30b-a3b --bits 4 --budget 48GiB

Exit status: 0 the evidence holds, 1 it does not, 2 bad usage or input."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Fit(fit::Args),
    Sweep(sweep::Args),
    Prefill(prefill::Args),
    Verify(verify::Args),
    Estimate(estimate::Args),
    Explain(explain::Args),
    Machines(machines::Args),
    Synth(synth::Args),
    Report(report::Args),
    Audit(audit::Args),
    Compare(compare::Args),
    Bisect(bisect::Args),
    Merge(merge::Args),
    Doctor(doctor::Args),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  ssd-bench completions zsh > ~/.zfunc/_ssd-bench")]
    Completions {
        shell: clap_complete::Shell,
    },
}

pub fn run() -> Result<Verdict> {
    match Cli::parse().command {
        Command::Fit(args) => fit::run(args),
        Command::Sweep(args) => sweep::run(args),
        Command::Prefill(args) => prefill::run(args),
        Command::Verify(args) => verify::run(args),
        Command::Estimate(args) => estimate::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Machines(args) => machines::run(args),
        Command::Synth(args) => synth::run(args),
        Command::Report(args) => report::run(args),
        Command::Audit(args) => audit::run(args),
        Command::Compare(args) => compare::run(args),
        Command::Bisect(args) => bisect::run(args),
        Command::Merge(args) => merge::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "ssd-bench", &mut script);
            print(&String::from_utf8_lossy(&script)).map(|()| Verdict::Pass)
        }
    }
}

/// A line of results. A reader that has gone, as `head` does, is no error.
fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write to stdout"))
        }
        _ => Ok(()),
    }
}

fn print_json(value: &impl Serialize) -> Result<()> {
    print(&serde_json::to_string(value)?)
}

/// Writes `name`.html and `name`.json into `out`.
fn write_page(out: &Path, name: &str, document: &Document, json: &impl Serialize) -> Result<()> {
    std::fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let page = out.join(name).with_extension("html");
    files::replace(&page, html::render(document)?)?;
    files::replace(&page.with_extension("json"), serde_json::to_string_pretty(json)? + "\n")?;
    note(&format!("The page is {}", page.display()));
    Ok(())
}

/// The summary of an archive that has just been written.
fn print_summary(archive: &Archive, summary: &Summary, json: bool) -> Result<()> {
    let folder = archive.folder.display();
    if json {
        note(&format!("Archive: {folder}"));
        return print_json(summary);
    }
    print(&format!(
        "{}\nArchive: {folder} (open report.html)",
        crate::report::for_terminal(&archive.manifest, summary)
    ))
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

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().trim_end_matches('%').trim().parse::<f64>().ok();
    percent.filter(|it| it.is_finite() && *it >= 0.0).map(|it| it / 100.0).ok_or("write it like 5%")
}

fn parse_bits(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|bits| BITS.contains(bits))
        .ok_or(format!("it must be one of {BITS:?}"))
}

fn parse_group_size(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|size| [32, 64, 128].contains(size)).ok_or("it must be 32, 64 or 128")
}
