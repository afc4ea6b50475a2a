//! A sample's log: what the process printed, and last what the driver saw of it.
//!
//! A sample is a pure function of its log and the manifest, which is what lets `audit` redo it.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::plan::Slot;
use crate::probe::Pid;
use crate::probe::host::HostLoad;
use crate::worker::protocol::Phase;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Out,
    Err,
    /// The driver's note that lines were left out.
    Cut,
}

const PREFIXES: [(Stream, &str); 3] =
    [(Stream::Out, "out| "), (Stream::Err, "err| "), (Stream::Cut, "cut| ")];
const RUN_PREFIX: &str = "run| ";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Exited(i32),
    Signalled(i32),
    OverBudget,
    TimedOut,
    /// A server that the driver stopped after its request.
    #[default]
    Stopped,
    NotStarted(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Completed {
        text_sha256: String,
        /// The start of the text.
        text: String,
        prompt_tokens: Option<usize>,
        cached_tokens: Option<usize>,
        prefill_seconds: Option<f64>,
    },
    Refused {
        status: u16,
        message: String,
    },
    Broken {
        message: String,
    },
}

/// What the driver saw from outside the process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub pid: Pid,
    pub started: String,
    pub wall_seconds: f64,
    pub ending: Ending,
    pub peak_bytes: Option<u64>,
    /// Several processes were alive together, so the peak is a sampled sum.
    pub summed: bool,
    pub host_load: HostLoad,
    pub stdout_sha256: String,
    /// A server's memory once it was ready.
    pub ready: Option<Phase>,
    pub reply: Option<Reply>,
    /// The marker rules that matched only text which the log redacts.
    pub redacted_matches: Vec<String>,
    /// Each phase's name and last millisecond.
    pub phase_ends: Vec<(String, u64)>,
    /// Milliseconds and bytes.
    pub timeline: Vec<(u64, u64)>,
}

pub struct Log {
    pub lines: Vec<(Stream, String)>,
    pub slot: Slot,
    pub run: Run,
}

impl Log {
    pub fn to_text(&self) -> Result<String> {
        let mut text = String::new();
        for (stream, line) in &self.lines {
            let prefix = PREFIXES.iter().filter(|(it, _)| it == stream).map(|(_, prefix)| *prefix);
            text.extend(prefix.chain([line.as_str(), "\n"]));
        }
        Ok(text + RUN_PREFIX + &serde_json::to_string(&(&self.slot, &self.run))? + "\n")
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut lines = text.lines();
        let last = lines.next_back().and_then(|line| line.strip_prefix(RUN_PREFIX));
        let (slot, run) =
            serde_json::from_str(last.context("it does not end with the driver's record")?)?;
        let lines = lines.map(|line| {
            let known = PREFIXES.iter().find_map(|(stream, prefix)| {
                Some((*stream, line.strip_prefix(prefix)?.to_owned()))
            });
            known.context("it has a line without a prefix")
        });
        Ok(Self { lines: lines.collect::<Result<_>>()?, slot, run })
    }
}
