use std::path::PathBuf;

use anyhow::{Result, bail};

use super::output::print_summary;
use crate::analysis::{Summary, Verdict};
use crate::archive::{Archive, merge, writer};
use crate::audit;
use crate::report;

/// Join the archives of `sweep --shard` into one
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ssd-bench merge shard-1 shard-2 shard-3 --out evidence")]
pub struct Args {
    #[arg(value_name = "DIR", required = true)]
    shards: Vec<PathBuf>,
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Print summary.json as one line
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Verdict> {
    let is_taken = writer::holds_archive(&args.out, true)?;
    let shards: Vec<_> =
        args.shards.iter().map(|folder| Archive::open(folder)).collect::<Result<_>>()?;
    let manifest = merge::check(&shards)?;
    if is_taken && !merge::clear_unfinished(&args.out, &manifest)? {
        bail!("{} already holds an archive: choose another --out", args.out.display());
    }
    for shard in &shards {
        if let Some(finding) = audit::audit(shard)?.findings.first() {
            bail!("{} does not pass its audit: {finding}", shard.folder.display());
        }
    }
    let (writer, archive) = merge::write(&shards, &args.out)?;
    let summary = Summary::of(&archive);
    report::write(&writer.lock, &archive.manifest, &summary)?;
    print_summary(&archive, &summary, args.json)?;
    Ok(summary.verdict)
}
