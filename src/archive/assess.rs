//! From a log to a sample: its figures and its status.

use anyhow::Result;

use super::attribution::Rules;
use super::log::{Ending, Log, Reply, Stream};
use super::plan::{Api, ArmPlan, Runner};
use super::sample::{Measured, OutputKind, Sample, Status};
use crate::worker::protocol::{self, Line, Outcome};
use crate::{files, units};

/// How Metal and MLX say that the device has no more memory.
const METAL_OUT_OF_MEMORY: [&str; 4] = [
    "kIOGPUCommandBufferCallbackErrorOutOfMemory",
    "Insufficient Memory",
    "[metal::malloc]",
    "[malloc] Unable to allocate",
];
const TEXT_CHARACTERS: usize = 2000;

/// The protocol's lines in a log.
#[derive(Default)]
pub struct Printed {
    pub measured: Measured,
    pub has_result: bool,
    pub unsupported: Option<String>,
    fault: Option<String>,
}

pub fn sample(
    arm: &ArmPlan,
    rules: &Rules,
    text: &str,
    predicted_bytes: Option<u64>,
) -> Result<Sample> {
    let log = Log::parse(text)?;
    let printed = Printed::read(arm, &log);
    let problem = failure(arm, &log, &printed)
        .or_else(|| Some((Status::Unattributed, rules.objection(&log, &printed.measured)?)));
    let (status, reason) =
        problem.map_or((Status::Ok, None), |(status, reason)| (status, Some(reason)));
    let Log { slot, run, .. } = log;
    Ok(Sample {
        slot,
        status,
        reason,
        predicted_bytes,
        log_sha256: Some(files::sha256(text)),
        measured: printed.measured,
        run: Some(run),
    })
}

impl Printed {
    pub fn read(arm: &ArmPlan, log: &Log) -> Self {
        let (mut printed, mut stdout) = (Self::default(), String::new());
        printed.measured.process_peak_bytes = log.run.peak_bytes;
        printed.measured.phases.extend(log.run.ready.clone());
        for (_, text) in log.lines.iter().filter(|(stream, _)| *stream == Stream::Out) {
            match Line::parse(text) {
                None => stdout.extend([text, "\n"]),
                Some(Err(error)) => {
                    printed.fault = Some(format!(
                        "it printed a JSON line that is not valid, as NaN is not ({error})"
                    ))
                }
                Some(Ok(Line::Phase(phase))) => printed.measured.phases.push(phase),
                Some(Ok(Line::Unsupported { reason })) => printed.unsupported = Some(reason),
                Some(Ok(Line::Result(outcome))) => printed.take_result(*outcome),
                Some(Ok(marker)) => printed.measured.markers.push(marker),
            }
        }
        let measured = &mut printed.measured;
        let phase_peaks = measured.phases.iter().filter_map(|phase| phase.allocator_peak_bytes);
        measured.allocator_peak_bytes = measured.allocator_peak_bytes.or(phase_peaks.max());
        match (&arm.runner, log.run.reply.clone()) {
            (
                Runner::Server(server),
                Some(Reply::Completed {
                    text_sha256,
                    text,
                    prompt_tokens,
                    cached_tokens,
                    prefill_seconds,
                }),
            ) => {
                let chat = server.api == Api::Chat;
                measured.output_kind =
                    Some(if chat { OutputKind::ChatText } else { OutputKind::CompletionText });
                (measured.output_sha256, measured.text) = (Some(text_sha256), Some(text));
                (measured.counted_tokens, measured.cached_tokens) = (prompt_tokens, cached_tokens);
                measured.prefill_seconds = prefill_seconds;
            }
            (Runner::Command(_), _) if measured.output_kind.is_none() && !stdout.is_empty() => {
                measured.output_kind = Some(OutputKind::Stdout);
                measured.output_sha256 = Some(log.run.stdout_sha256.clone());
                measured.text = Some(stdout.chars().take(TEXT_CHARACTERS).collect());
            }
            _ => {}
        }
        printed
    }

    fn take_result(&mut self, outcome: Outcome) {
        self.has_result = true;
        if outcome.non_finite_logits {
            self.fault = Some("its logits are not finite".into());
        }
        let has_output = !outcome.generated.is_empty() || outcome.logits_sha256.is_some();
        self.measured = Measured {
            allocator_peak_bytes: outcome.allocator_peak_bytes,
            weights_bytes: outcome.weights_bytes,
            prefill_seconds: outcome.prefill_seconds,
            counted_tokens: outcome.tokens,
            output_kind: has_output.then_some(OutputKind::TokenIds),
            output_sha256: has_output.then(|| protocol::ids_sha256(&outcome.generated)),
            logits_sha256: outcome.logits_sha256,
            generated: outcome.generated,
            top_two: outcome.top_two,
            dtype: outcome.dtype,
            engine: outcome.engine,
            peak_block: outcome.peak_block,
            ..std::mem::take(&mut self.measured)
        };
    }
}

/// Why the process did not do its work, if it did not.
pub fn failure(arm: &ArmPlan, log: &Log, printed: &Printed) -> Option<(Status, String)> {
    let run = &log.run;
    let peak = run
        .peak_bytes
        .map_or(String::new(), |bytes| format!(", at a peak of {} so far", units::size(bytes)));
    let unready = matches!(arm.runner, Runner::Server(_)) && run.ready.is_none();
    let when = if unready { " before it was ready" } else { "" };
    let crash = |how: String| {
        let metal = log
            .lines
            .iter()
            .any(|(_, line)| METAL_OUT_OF_MEMORY.iter().any(|sign| line.contains(sign)));
        let (status, cause) = if metal {
            (Status::OverBudget, "the device ran out of memory: ")
        } else {
            (Status::Failed, "")
        };
        Some((status, format!("{cause}{how}{when}{peak}{}", last_words(log))))
    };
    let failed = |reason: &str| Some((Status::Failed, reason.to_owned()));
    match (&run.ending, &run.reply) {
        (Ending::OverBudget, _) => {
            Some((Status::OverBudget, format!("it passed the budget{when}{peak}")))
        }
        (Ending::TimedOut, _) => Some((
            Status::TimedOut,
            format!("it ran out of time{when}, after {:.1} s{peak}", run.wall_seconds),
        )),
        (Ending::NotStarted(message), _) => failed(&format!("it could not be started: {message}")),
        (_, Some(Reply::Refused { status, message })) => {
            Some((Status::Rejected, format!("HTTP {status}: {message}")))
        }
        (_, Some(Reply::Completed { .. })) => None,
        (Ending::Signalled(signal), _) => {
            crash(format!("it was ended by {}", signal_name(*signal)))
        }
        (Ending::Exited(code), _) if *code != 0 || unready => {
            crash(format!("it exited with status {code}"))
        }
        (_, Some(Reply::Broken { message })) => crash(message.clone()),
        _ if printed.unsupported.is_some() => {
            failed(&format!("it cannot run this: {}", printed.unsupported.as_ref()?))
        }
        _ if printed.fault.is_some() => failed(printed.fault.as_ref()?),
        _ => match arm.runner {
            Runner::Command(_) => None,
            Runner::Builtin(_) if printed.has_result => None,
            _ => crash("it ended without a result".into()),
        },
    }
}

fn signal_name(signal: i32) -> String {
    // Only the numbers that Linux and macOS share, so that any host reads an archive alike.
    let name = match signal {
        4 => " (SIGILL)",
        6 => " (SIGABRT)",
        9 => " (SIGKILL, which the kernel sends when memory runs out)",
        11 => " (SIGSEGV)",
        15 => " (SIGTERM)",
        _ => "",
    };
    format!("signal {signal}{name}")
}

fn last_words(log: &Log) -> String {
    let said = log
        .lines
        .iter()
        .map(|(_, line)| line.trim())
        .filter(|line| !line.is_empty() && Line::parse(line).is_none());
    let mut last: Vec<String> =
        said.rev().take(3).map(|line| line.chars().take(300).collect()).collect();
    last.reverse();
    if last.is_empty() { String::new() } else { format!("; its log ends: {}", last.join(" / ")) }
}
