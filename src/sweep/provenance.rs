//! Which bytes an arm runs, and where they came from.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::scrub::Scrubber;
use crate::archive::manifest::{ArmFacts, Checkout, Program};
use crate::archive::plan::ArmPlan;
use crate::files;

const SCRIPT_EXTENSIONS: [&str; 11] =
    ["py", "sh", "bash", "zsh", "js", "mjs", "ts", "rb", "pl", "lua", "jl"];

/// The arm's program, looked up from the plan's folder on the arm's own PATH.
pub fn executable(arm: &ArmPlan, base: &Path) -> Result<PathBuf> {
    let program = arm.command().first().context("the arm has no command")?;
    let search = arm.env.get("PATH").map(Into::into).or_else(|| std::env::var_os("PATH"));
    which::which_in(program, search, base).ok().with_context(|| {
        format!(
            "the arm {} runs `{program}`, which is not an executable on the PATH or from the plan's folder: install it, or give its path",
            arm.name
        )
    })
}

pub fn of(arm: &ArmPlan, base: &Path, scrubber: &Scrubber) -> Result<ArmFacts> {
    let mut programs = Vec::new();
    for (index, word) in arm.command().iter().enumerate() {
        let path = if index == 0 { executable(arm, base)? } else { base.join(word) };
        if index == 0 || is_script(&path) {
            programs.push(Program {
                name: scrubber.text(word),
                sha256: files::sha256_of_file(&path)?,
                git: checkout(&path),
            });
        }
    }
    // Two copies of one program are the same arm, wherever they lie.
    let by_hash = |word: &str| {
        programs.iter().find(|it| it.name == word).map_or(word, |it| &it.sha256).to_owned()
    };
    let same = scrubber.arm(arm).map_text(&by_hash);
    let fingerprint =
        files::sha256(serde_json::to_vec(&(&same.runner, &same.env, environment_of(arm, base)))?);
    let engine = arm.builtin().map(|builtin| builtin.engine.facts()).transpose()?;
    Ok(ArmFacts { engine, programs, fingerprint, estimated_bytes: Vec::new() })
}

/// Two virtual environments share their interpreter's bytes, and differ in their packages.
fn environment_of(arm: &ArmPlan, base: &Path) -> Option<PathBuf> {
    let environment = executable(arm, base).ok()?.parent()?.parent()?.to_owned();
    environment.join("pyvenv.cfg").exists().then_some(environment)
}

fn is_script(path: &Path) -> bool {
    let Some(metadata) = path.metadata().ok().filter(|metadata| metadata.is_file()) else {
        return false;
    };
    let mut start = [0; 2];
    metadata.permissions().mode() & 0o111 != 0
        || path
            .extension()
            .is_some_and(|it| SCRIPT_EXTENSIONS.iter().any(|known| it.eq_ignore_ascii_case(known)))
        || (File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == *b"#!")
}

fn checkout(file: &Path) -> Option<Checkout> {
    let file = file.canonicalize().ok()?;
    // On a Mac without the developer tools, running git opens a dialog: only do so in a checkout.
    let root = file.ancestors().find(|folder| folder.join(".git").exists())?;
    let git = |args: &[&str]| {
        let output = Command::new("git")
            .arg("-C")
            .arg(root)
            .args(args)
            .stdin(Stdio::null())
            .output()
            .ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    let dirty =
        !git(&["--no-optional-locks", "status", "--porcelain", "--untracked-files=no"])?.is_empty();
    Some(Checkout { commit: git(&["rev-parse", "HEAD"])?, dirty })
}
