use std::path::PathBuf;

use anyhow::Result;

use super::output::{print, print_json};
use crate::analysis::Verdict;
use crate::archive::Archive;
use crate::audit;
use crate::report::document::one_line;

/// Check an archive against its own checksums, plan, logs and samples, running nothing in it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ssd-bench audit results/smollm2")]
pub struct Args {
    #[arg(value_name = "DIR")]
    archive: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Verdict> {
    let audit = audit::audit(&Archive::open_damaged(&args.archive)?)?;
    let verdict = Verdict::of(audit.findings.is_empty());
    if args.json {
        let mut object = serde_json::to_value(&audit)?;
        object["verdict"] = verdict.name().into();
        return print_json(&object).map(|()| verdict);
    }
    audit.headline.iter().try_for_each(|text| print(text))?;
    for (label, lines) in [("mismatch", &audit.findings), ("note", &audit.notes)] {
        lines.iter().try_for_each(|line| print(&format!("{label}: {}", one_line(line))))?;
    }
    let (files, samples, mismatches) = (audit.files, audit.samples, audit.findings.len());
    print(&format!(
        "Audit: {}. Files: {files}; samples: {samples}; mismatches: {mismatches}.",
        verdict.name()
    ))?;
    Ok(verdict)
}
