use std::path::PathBuf;

use anyhow::Result;

use super::output::{print, print_json};
use crate::analysis::{Summary, Verdict};
use crate::archive::writer::Lock;
use crate::archive::{Archive, VERSION};
use crate::audit;
use crate::report::document::one_line;
use crate::report::{self, export};
use crate::util::console::note;

/// Rebuild an archive's summaries, reports, plots and checksums from its samples
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ssd-bench report results/smollm2")]
pub struct Args {
    #[arg(value_name = "DIR")]
    archive: PathBuf,
    /// Print the memory figures for this service, and write nothing
    #[arg(long, value_parser = super::flags::choice::<export::Service>(), ignore_case = true, value_name = "SERVICE")]
    export: Option<export::Service>,
    /// Print summary.json as one line
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Verdict> {
    if let Some(service) = args.export {
        let archive = Archive::open(&args.archive)?;
        let summary = Summary::of(&archive);
        return print_json(&export::render(service, &summary)).map(|()| summary.verdict);
    }
    let lock = Lock::take(&args.archive)?;
    let archive = Archive::open(&args.archive)?;
    let summary = Summary::of(&archive);
    let stored = audit::stored_summary(&archive);
    if stored["tool_version"] != VERSION {
        audit::earlier::changes(&stored, &summary)
            .iter()
            .for_each(|change| note(&format!("note: {}", one_line(change))));
    }
    report::write(&lock, &archive.manifest, &summary)?;
    if args.json {
        print_json(&summary)?
    } else {
        print(&report::for_terminal(&archive.manifest, &summary))?
    }
    Ok(summary.verdict)
}
