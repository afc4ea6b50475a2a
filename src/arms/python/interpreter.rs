//! Whether an interpreter has an arm's library.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Library, harness};
use crate::archive::manifest::{ArmFacts, LibraryCopy, shell_line};
use crate::archive::protocol::EngineFacts;
use crate::arms::Place;
use crate::files;

/// What `find_engine.py` prints.
#[derive(Deserialize)]
struct Found {
    name: String,
    folder: PathBuf,
    engine: Option<EngineFacts>,
}

/// The interpreter, as the arm's samples will find it.
pub fn command(interpreter: &str, place: &Place) -> Result<Command> {
    let mut command = Command::new(place.find(interpreter).context("the interpreter has gone")?);
    command.current_dir(&place.folder).envs(&place.env);
    Ok(command)
}

/// Which copy it imports, and the limits of its device. Fails with the one command that installs what is missing.
pub fn examine(interpreter: &str, library: &Library, place: &Place) -> Result<ArmFacts> {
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
    let said = String::from_utf8_lossy(&output.stdout);
    let found: Found = serde_json::from_str(said.lines().last().unwrap_or_default())
        .with_context(|| format!("{interpreter} does not answer as Python does"))?;
    let is_source = |name: &str| name.ends_with(".py") || !name.contains('.');
    let sha256 =
        files::sha256(serde_json::to_vec(&files::sha256_of_files(&found.folder, is_source)?)?);
    let library =
        LibraryCopy { name: found.name, folder: found.folder.display().to_string(), sha256 };
    Ok(ArmFacts { engine: found.engine, library: Some(library), ..ArmFacts::default() })
}
