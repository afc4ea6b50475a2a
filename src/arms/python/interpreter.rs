//! Whether an interpreter has an arm's library.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::{Library, harness};
use crate::archive::manifest::shell_line;
use crate::archive::protocol::EngineFacts;
use crate::arms::Place;

/// The interpreter, as the arm's samples will find it.
pub fn command(interpreter: &str, place: &Place) -> Result<Command> {
    let mut command = Command::new(place.find(interpreter).context("the interpreter has gone")?);
    command.current_dir(&place.folder).envs(&place.env);
    Ok(command)
}

/// The limits of its device, if that has any. Fails with the one command that installs what is missing.
pub fn examine(interpreter: &str, library: &Library, place: &Place) -> Result<Option<EngineFacts>> {
    let packages = shell_line(library.packages);
    let mut command = command(interpreter, place).ok().with_context(|| {
        format!(
            "it needs Python, and there is no `{interpreter}`: run `uv venv && uv pip install {packages}`, \
             and add --python .venv/bin/python"
        )
    })?;
    command
        .arg(harness::folder()?.join("find_engine.py"))
        .args(library.modules)
        .stdin(Stdio::null());
    let output = command.output().with_context(|| format!("cannot run {interpreter}"))?;
    ensure!(
        output.status.success(),
        "{interpreter} lacks {}: run `{} -m pip install {packages}`, or name another interpreter with --python",
        library.modules.join(" or "),
        shell_line(&[interpreter])
    );
    serde_json::from_slice(&output.stdout)
        .with_context(|| format!("{interpreter} does not answer as Python does"))
}
