//! A Python engine that is imported once, and answers each line that it is sent with a line.

use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail};

pub struct Process {
    child: Child,
    answers: BufReader<ChildStdout>,
    stderr: std::fs::File,
}

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        let stderr = tempfile::tempfile().context("cannot make a temporary file: check TMPDIR")?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.try_clone()?);
        let mut child = command.spawn().context("cannot start Python")?;
        let answers = BufReader::new(child.stdout.take().context("no pipe from Python")?);
        Ok(Self { child, answers, stderr })
    }

    /// Sends one line, and returns the next line that Python prints.
    pub fn exchange(&mut self, question: String) -> Result<String> {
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
}

impl Drop for Process {
    /// It ends by itself when its stdin closes, which `wait` does first.
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
