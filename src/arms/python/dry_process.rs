//! A Python engine that traces one workload after another on shapes alone, and is imported once.

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use crate::archive::trace::Trace;
use crate::predict::exported::{self, Step};
use crate::predict::ledger::Book;
use crate::predict::{Device, Workload};
use crate::units::MIB;

/// On a CPU, an outside engine's process holds more than its tensors and its interpreter: its
/// kernels' scratch, and freed memory that malloc keeps. `docs/estimates.md` has the measurements
/// that this size and this part of the peak above the weights cover.
const UNSEEN_BYTES: u64 = 128 * MIB;
const UNSEEN_PART: u64 = 10;

/// What a tracer in Python says that its engine did.
#[derive(Deserialize)]
pub struct Traced {
    facts: Trace,
    #[serde(default)]
    pub ledger: Book,
    /// From an engine on MLX, in place of a ledger.
    steps: Option<Vec<Step>>,
}

pub struct DryProcess {
    child: Child,
    answers: BufReader<ChildStdout>,
    stderr: std::fs::File,
}

#[derive(Deserialize)]
struct Refusal {
    error: String,
}

impl Traced {
    pub fn summarize(self, dry: bool) -> Result<Trace> {
        let Self { facts, ledger, steps } = self;
        let device =
            if facts.engine.device == Device::Metal.name() { Device::Metal } else { Device::Cpu };
        let book = steps.map_or(Ok(ledger), |steps| exported::replay(&steps, device))?;
        let mut trace = book.summarize(Trace { dry, ..facts })?;
        let interpreter = trace.predicted_bytes() - trace.allocator_bytes();
        trace.margin_bytes = interpreter + UNSEEN_BYTES + trace.peak_bytes / UNSEEN_PART;
        Ok(trace)
    }
}

impl DryProcess {
    pub fn start(mut command: Command) -> Result<Self> {
        let stderr = tempfile::tempfile().context("cannot make a temporary file: check TMPDIR")?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.try_clone()?);
        let mut child = command.spawn().context("cannot start Python")?;
        let answers = BufReader::new(child.stdout.take().context("no pipe from Python")?);
        Ok(Self { child, answers, stderr })
    }

    pub fn answer(&mut self, workload: Workload) -> Result<Traced> {
        let question = serde_json::to_string(&workload)?;
        // If it has ended, the missing answer says so.
        let _ = self.child.stdin.as_ref().map(|mut stdin| writeln!(stdin, "{question}"));
        let mut line = String::new();
        if self.answers.read_line(&mut line)? == 0 {
            let (status, mut said) = (self.child.wait()?, Vec::new());
            self.stderr.rewind().and_then(|()| self.stderr.read_to_end(&mut said))?;
            let said = String::from_utf8_lossy(&said);
            bail!("Python ended ({status}): {}", said.trim().lines().last().unwrap_or_default());
        }
        if let Ok(Refusal { error }) = serde_json::from_str(&line) {
            bail!("it cannot be traced on shapes alone: {error}");
        }
        serde_json::from_str(&line).context("the tracer's answer is not a ledger")
    }
}

impl Drop for DryProcess {
    /// It ends by itself when its stdin closes, which `wait` does first.
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
