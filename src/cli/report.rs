use std::path::PathBuf;

use anyhow::Result;

use super::{print, print_json};
use crate::archive::Archive;
use crate::archive::writer::Lock;
use crate::report;
use crate::report::summary::{Summary, Verdict};

/// Rebuild an archive's summaries, reports, plots and checksums from its samples
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ssd-bench report results/demo")]
pub struct Args {
    #[arg(value_name = "DIR")]
    archive: PathBuf,
    /// Print summary.json as one line
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Verdict> {
    let lock = Lock::take(&args.archive)?;
    let archive = Archive::open(&args.archive)?;
    let summary = Summary::of(&archive);
    report::write(&lock, &archive, &summary)?;
    if args.json {
        print_json(&summary)?
    } else {
        print(&report::for_terminal(&summary))?
    }
    Ok(summary.verdict)
}
