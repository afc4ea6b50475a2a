//! `ssd-bench` measures, archives and audits what prefill costs in memory.
//!
//! Its interface is the command line and the files that it writes. This library promises only
//! [`main`].

mod analysis;
mod answer;
mod archive;
mod arms;
mod audit;
mod bisect;
mod checkpoint;
mod cli;
mod console;
mod doctor;
mod embedded;
mod engine;
mod files;
mod git;
mod interrupt;
mod judge;
mod launch;
mod law;
mod limits;
#[doc(hidden)]
pub mod microbench;
mod model;
mod predict;
mod probe;
mod prompt;
mod report;
mod spelling;
mod sweep;
mod units;
mod verify;
mod worker;

use std::process::ExitCode;

use analysis::Verdict;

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
