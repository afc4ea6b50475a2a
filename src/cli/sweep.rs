use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use super::{command_to_repeat, print_summary};
use crate::analysis::{Summary, Verdict, warnings};
use crate::archive::writer;
use crate::report;
use crate::sweep::flags::Flags;
use crate::sweep::{self, Progress, Sweep};
use crate::util::console::note;
use crate::util::interrupt;

/// Measure each arm at each prompt length in fresh processes, and write an archive
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ssd-bench sweep
  ssd-bench sweep --model ./checkpoint --tokens 1519,3019 --budget 20GiB
  ssd-bench sweep --arms chunked:chunk=64,chunked:chunk=256,streamed:window=1k
  ssd-bench sweep --arms 'streamed:window={step}' --parameter step=256,512
  ssd-bench sweep plan.toml --out evidence --resume")]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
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
    let settings = args.flags.settings()?;
    // A build runs in a process group of its own, which must be ended too.
    if settings.arms.iter().any(|arm| arm.revision.is_some()) {
        interrupt::catch()?;
    }
    let mut sweep = Sweep::open(&settings, &command_to_repeat(), &out, resuming)?;

    interrupt::catch()?;
    warnings::of_plan(&sweep.archive.manifest)
        .iter()
        .for_each(|warning| note(&format!("warning: {warning}")));
    let ran = sweep.run(&Progress::shown(&sweep.archive)?);

    let summary = Summary::of(&sweep.archive);
    let written =
        report::write(&sweep.writer.lock, &sweep.archive.manifest, &summary).context(sweep::KEPT);
    ran.and(written)?;
    print_summary(&sweep.archive, &summary, args.json)?;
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
