//! A helper program, such as a build, that nothing measures and that must not outlive the driver.

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::mpsc::{self, RecvTimeoutError};

use anyhow::{Result, bail};

use super::POLL;
use super::keeper::{self, Report, Spec};
use crate::util::interrupt;

/// Runs it below a keeper, without the `unset` variables and with all its output in `log`. The inner
/// error is why it could not start.
pub fn run(spec: &Spec, unset: &[&str], log: OwnedFd) -> Result<Result<ExitStatus, String>> {
    let mut command = Command::new(std::env::current_exe()?);
    command.stdout(log.try_clone()?).stderr(log);
    for name in unset {
        command.env_remove(name);
    }
    let (mut keeper, socket) = keeper::start(command, spec)?;
    let (lines, (sender, reports)) = (BufReader::new(socket.try_clone()?).lines(), mpsc::channel());
    std::thread::spawn(move || {
        lines
            .map_while(|line| serde_json::from_str(&line.ok()?).ok())
            .all(|it| sender.send(it).is_ok())
    });
    let ended = loop {
        match reports.recv_timeout(POLL) {
            Ok(Report::Ended { wait_status, .. }) => break Ok(ExitStatus::from_raw(wait_status)),
            Ok(Report::NotStarted(error)) => break Err(error),
            Err(RecvTimeoutError::Disconnected) => break Err("its keeper was killed".into()),
            _ if interrupt::requested() => drop(socket.shutdown(std::net::Shutdown::Write)),
            _ => {}
        }
    };
    keeper.wait()?;
    if interrupt::requested() {
        bail!(interrupt::Interrupted);
    }
    Ok(ended)
}
