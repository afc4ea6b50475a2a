//! A Python engine that traces one workload after another on shapes alone, and is imported once.

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use crate::archive::trace::Trace;
use crate::trace::ledger::Book;
use crate::trace::machine::Chip;
use crate::trace::mlx::attention::{Attention, Version};
use crate::trace::mlx::exported::{self, Step};
use crate::trace::{Workload, limits};

/// What a tracer in Python says that its engine did.
#[derive(Deserialize)]
pub struct Traced {
    facts: Trace,
    #[serde(default)]
    pub ledger: Book,
    /// From an engine on MLX, in place of a ledger: indices among all the graphs that it has sent.
    steps: Option<Vec<usize>>,
    /// The caches that a server holds throughout those steps.
    #[serde(default)]
    kept_bytes: usize,
    /// Those that it had not sent before.
    #[serde(default)]
    graphs: Vec<Step>,
}

pub struct DryProcess {
    child: Child,
    answers: BufReader<ChildStdout>,
    stderr: std::fs::File,
    graphs: Vec<Step>,
}

/// What a tracer may print in place of its answer.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Interjection {
    Error(String),
    /// A question, after whose reply it goes on.
    IsFused(Attention, Version),
}

impl Traced {
    pub fn summarize(self, dry: bool) -> Result<Trace> {
        let trace = self.ledger.summarize(Trace { dry, ..self.facts })?;
        Ok(Trace { margin_bytes: trace.margin_bytes + limits::margin_bytes(&trace), ..trace })
    }
}

impl DryProcess {
    pub fn start(command: &mut Command) -> Result<Self> {
        let stderr = tempfile::tempfile().context("cannot make a temporary file: check TMPDIR")?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.try_clone()?);
        let mut child = command.spawn().context("cannot start Python")?;
        let answers = BufReader::new(child.stdout.take().context("no pipe from Python")?);
        Ok(Self { child, answers, stderr, graphs: Vec::new() })
    }

    /// Sends one line, and returns the next line that Python prints.
    fn exchange(&mut self, question: String) -> Result<String> {
        // If it has ended, the missing answer says so.
        let _ = self.child.stdin.as_ref().map(|mut stdin| writeln!(stdin, "{question}"));
        let mut line = String::new();
        if self.answers.read_line(&mut line)? == 0 {
            let (status, mut said) = (self.child.wait()?, Vec::new());
            self.stderr.rewind().and_then(|()| self.stderr.read_to_end(&mut said))?;
            let said = String::from_utf8_lossy(&said);
            bail!("Python ended ({status}): {}", said.trim().lines().last().unwrap_or_default());
        }
        Ok(line)
    }

    pub fn answer(&mut self, workload: Workload, chip: Chip) -> Result<Trace> {
        let mut line = self.exchange(serde_json::to_string(&workload)?)?;
        while let Ok(interjection) = serde_json::from_str(&line) {
            line = match interjection {
                Interjection::Error(error) => bail!(error),
                Interjection::IsFused(attention, version) => {
                    let fusion = (
                        attention.is_fused(chip, version),
                        attention.longest_unfused(chip, version),
                    );
                    self.exchange(serde_json::to_string(&fusion)?)?
                }
            };
        }
        let mut traced: Traced =
            serde_json::from_str(&line).context("the tracer's answer is not a ledger")?;
        self.graphs.append(&mut traced.graphs);
        if let Some(steps) = &traced.steps {
            let steps = steps.iter().map(|&index| self.graphs.get(index));
            traced.ledger =
                exported::replay(steps, traced.kept_bytes, traced.facts.device(), chip)?;
        }
        traced.summarize(true)
    }
}

impl Drop for DryProcess {
    /// It ends by itself when its stdin closes, which `wait` does first.
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
