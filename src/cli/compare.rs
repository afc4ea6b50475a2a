use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::{note, print, print_json};
use crate::archive::{Archive, MANIFEST};
use crate::files;
use crate::report::summary::Verdict;
use crate::report::{self, compare, terminal};

/// Set two archives side by side
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ssd-bench compare main branch --fail-above 5%")]
pub struct Args {
    old: PathBuf,
    new: PathBuf,
    /// Exit 1 if memory above the weights rose by more than this and more than the noise, a
    /// growth class got worse, a cell no longer runs, or an output changed
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_above: Option<f64>,
    /// Where compare.md, compare.html and the plot go
    #[arg(long, value_name = "DIR", default_value = "sweeps/comparison")]
    out: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().trim_end_matches('%').trim().parse::<f64>().ok();
    percent.filter(|it| it.is_finite() && *it >= 0.0).map(|it| it / 100.0).ok_or("write it like 5%")
}

pub fn run(args: Args) -> Result<Verdict> {
    let out = args.out.display();
    ensure!(
        !args.out.join(MANIFEST).exists(),
        "{out} is an archive, which must not change: choose another --out"
    );
    let comparison =
        compare::compare(&Archive::open(&args.old)?, &Archive::open(&args.new)?, args.fail_above);
    if args.json {
        print_json(&comparison)?
    } else {
        print(&terminal::render(&comparison.document.blocks))?
    }
    fs::create_dir_all(&args.out)
        .with_context(|| format!("cannot create {out}: choose another --out"))?;
    for (name, text) in report::render_document(&comparison.document, "compare")? {
        files::replace(&args.out.join(name), text)?;
    }
    note(&format!("The plot and the pages are in {out}"));
    Ok(comparison.verdict)
}
