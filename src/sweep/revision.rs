//! An arm that is a revision of the repository that holds the plan.
//!
//! Each is built once, in a clone in the user's cache. The user's own tree is only ever read.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::archive::manifest::{Revision, shell_line};
use crate::arms::Place;
use crate::git::Repository;
use crate::launch::keeper;
use crate::sweep::placeholders;
use crate::{console, embedded, files, interrupt};

const LOG_LINES: usize = 20;

#[derive(Clone)]
pub struct RevisionSettings {
    /// Absent until `--rev` or `bisect` supplies it.
    pub name: Option<String>,
    pub build: Vec<String>,
}

/// The error for a revision that cannot be built, which `bisect` steps past.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BuildFailed(String);

impl RevisionSettings {
    /// Checks the revision out below `home`, or in the cache, and builds it there unless that is done.
    pub fn check_out(
        &self,
        base: &Path,
        env: &BTreeMap<String, String>,
        home: Option<&Path>,
    ) -> Result<(Revision, PathBuf)> {
        let name = self
            .name
            .clone()
            .context("it uses {checkout} or `build`, but has no `rev`: add one, or give --rev")?;
        let repository = Repository::holding(base)?;
        let revision =
            Revision { commit: repository.commit(&name)?, name, build: self.build.clone() };
        let identity = files::sha256(serde_json::to_vec(&(
            &repository.root,
            &revision.commit,
            &self.build,
            env,
        ))?);
        let cache = embedded::cache_folders().next().unwrap_or_default().join("checkouts");
        let folder =
            home.unwrap_or(&cache).join(format!("{}-{}", &revision.commit[..12], &identity[..8]));
        let (checkout, built) = (folder.join("checkout"), folder.join("built"));

        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        // Another sweep, or another shard of this one, may be building the same.
        let turn = File::open(&folder)?;
        let _ = turn.lock();
        if !built.exists() {
            let _ = fs::remove_dir_all(&checkout);
            console::note(&format!("Building {} ({})", revision.name, &revision.commit[..12]));
            repository.clone_to(&checkout)?.check_out(&revision.commit)?;
            build(&revision, &checkout, env, &folder.join("build.log"))?;
            files::replace(&built, "")?;
        }
        Ok((revision, checkout))
    }
}

fn build(
    revision: &Revision,
    checkout: &Path,
    env: &BTreeMap<String, String>,
    log_path: &Path,
) -> Result<()> {
    let values = [("checkout".to_owned(), checkout.display().to_string())];
    let words: Vec<_> =
        revision.build.iter().map(|word| placeholders::fill(word, &values)).collect();
    let Some((program, arguments)) = words.split_first() else { return Ok(()) };
    let failed = |how: String| {
        let (name, commit, command) =
            (&revision.name, &revision.commit[..12], shell_line(&revision.build));
        BuildFailed(format!("the build of {name} ({commit}), `{command}`, {how}"))
    };
    let Some(program) = (Place { folder: checkout.into(), env: env.clone() }).find(program) else {
        bail!(failed("is not an executable on the PATH or in the checkout".into()));
    };
    let log = File::create(log_path)?;
    let mut command = Command::new(program);
    // One target folder for all revisions would put each one's binary over the last.
    command.args(arguments).current_dir(checkout).env_remove("CARGO_TARGET_DIR");
    command.envs(env.iter().map(|(name, value)| (name, placeholders::fill(value, &values))));
    crate::git::forget_the_callers_repository(&mut command);
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
    let mut child = command
        .spawn()
        .map_err(|error| anyhow::Error::msg(failed(format!("could not start: {error}"))))?;
    let status = loop {
        if interrupt::requested() {
            keeper::signal(-(child.id() as i32), libc::SIGKILL);
            child.wait()?;
            bail!(interrupt::Interrupted);
        }
        match child.try_wait()? {
            Some(status) => break status,
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    if !status.success() {
        let log = String::from_utf8_lossy(&fs::read(log_path)?).into_owned();
        let lines: Vec<_> = log.lines().collect();
        let end = lines[lines.len().saturating_sub(LOG_LINES)..].join("\n");
        bail!(failed(format!("failed ({status}). Its log, {}, ends:\n{end}", log_path.display())));
    }
    Ok(())
}
