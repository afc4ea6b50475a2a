//! `ssd-bench` measures, archives and audits what prefill costs in memory.
//!
//! Its interface is the command line and the files that it writes. This library promises only
//! [`main`].

mod analysis;
mod archive;
mod audit;
mod cli;
mod engines;
mod estimate;
mod model;
mod process;
mod report;
mod runtime;
mod sweep;
mod trace;
mod util;
mod verify;

use std::process::ExitCode;

use analysis::Verdict;
use model::prompt;
use process::launch;
#[doc(hidden)]
pub use runtime::microbench;
use sweep::doctor;
use util::console;

/// Runs the command line of this process, which it also starts again for each sample.
pub fn main() -> ExitCode {
    // The helpers come before the parser, so that the keeper stays as small as it can.
    let outcome = match std::env::args_os().nth(1) {
        Some(first) if first == launch::keeper::SUBCOMMAND => {
            launch::keeper::keep().map(|()| Verdict::Pass)
        }
        Some(first) if first == prompt::SUBCOMMAND => prompt::serve().map(|()| Verdict::Pass),
        Some(first) if first == doctor::holder::SUBCOMMAND => {
            doctor::holder::hold().map(|()| Verdict::Pass)
        }
        _ => cli::run(),
    };
    match outcome {
        Ok(Verdict::Pass) => ExitCode::SUCCESS,
        Ok(Verdict::NotSettled | Verdict::Fail) => ExitCode::from(1),
        Err(error) => {
            console::note(&report::document::lines_as_text(&format!("error: {error:#}")));
            ExitCode::from(2)
        }
    }
}
