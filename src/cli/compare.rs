use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::flags::parse_percent;
use super::output::print_answer;
use crate::analysis::Verdict;
use crate::analysis::compare::{Comparison, Side};
use crate::archive::{Archive, writer};
use crate::audit;
use crate::report::{self, compare};
use crate::util::console::note;
use crate::util::files;

/// Compare two archives, and optionally fail on a regression
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ssd-bench compare main branch --fail-above 5%")]
pub struct Args {
    /// The baseline's archive
    old: PathBuf,
    /// The archive to compare with it
    new: PathBuf,
    /// Exit 1 if the work's, the load's or the whole process's memory rose by more than this, a growth class got worse, a
    /// cell no longer runs, an output changed or a server began to grow, or if the samples do not settle that
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_above: Option<f64>,
    /// Where compare.md, compare.html and the plot go
    #[arg(long, value_name = "DIR", default_value = "sweeps/comparison")]
    out: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Verdict> {
    let out = args.out.display();
    writer::refuse_archives(&args.out)?;
    let (old, new) = (Archive::open(&args.old)?, Archive::open(&args.new)?);
    [&old, &new].into_iter().try_for_each(audit::check_files)?;
    let (old, new) = (Side::of(&old), Side::of(&new));
    let comparison = Comparison::of(&old, &new, args.fail_above);
    let document = compare::document(&old, &new, &comparison, args.fail_above);
    print_answer(&document, &comparison, args.json)?;
    fs::create_dir_all(&args.out)
        .with_context(|| format!("cannot create {out}: choose another --out"))?;
    for (name, text) in report::render_document(&document, "compare")? {
        files::replace(&args.out.join(name), text)?;
    }
    note(&format!("The plot and the pages are in {out}"));
    Ok(comparison.verdict)
}
