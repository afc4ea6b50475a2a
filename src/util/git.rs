//! The few things that are asked of git.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub struct Repository {
    pub root: PathBuf,
}

/// Inside a hook or `git rebase --exec`, these would point any git command at the user's own index.
pub const CALLERS_REPOSITORY: [&str; 5] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"];

impl Repository {
    /// On a Mac without the developer tools, running git opens a dialog, so this only looks.
    pub fn holding(path: &Path) -> Result<Self> {
        let path =
            path.canonicalize().with_context(|| format!("cannot find {}", path.display()))?;
        let root = path.ancestors().find(|folder| folder.join(".git").exists());
        let root = root.with_context(|| {
            format!("{} is not in a git repository, so it has no revisions", path.display())
        })?;
        Ok(Self { root: root.to_owned() })
    }

    /// Whether git succeeded, what it printed, and what it said on stderr.
    pub fn try_run(&self, arguments: &[impl AsRef<OsStr>]) -> Result<(bool, String, String)> {
        let mut command = Command::new("git");
        for name in CALLERS_REPOSITORY {
            command.env_remove(name);
        }
        command.arg("-C").arg(&self.root).arg("--no-optional-locks").args(arguments);
        let output = command
            .env("LC_ALL", "C")
            .stdin(Stdio::null())
            .output()
            .context("cannot run git: install it")?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        Ok((output.status.success(), text(&output.stdout), text(&output.stderr)))
    }

    pub fn run(&self, arguments: &[impl AsRef<OsStr>]) -> Result<String> {
        let (succeeded, output, complaint) = self.try_run(arguments)?;
        ensure!(succeeded, "git failed in {}: {complaint}", self.root.display());
        Ok(output)
    }

    /// The full hash.
    pub fn commit(&self, revision: &str) -> Result<String> {
        let (found, commit, _) = self.try_run(&[
            "rev-parse",
            "--verify",
            "--quiet",
            "--end-of-options",
            &format!("{revision}^{{commit}}"),
        ])?;
        ensure!(
            found,
            "{} has no revision `{revision}`: check its spelling, or fetch it",
            self.root.display()
        );
        Ok(commit)
    }

    /// A clone with no files checked out, which borrows this repository's objects and leaves no trace in it.
    pub fn clone_to(&self, folder: &Path) -> Result<Self> {
        let folder = std::path::absolute(folder)?;
        self.run(&[OsStr::new("init"), "--quiet".as_ref(), folder.as_ref()])?;
        let common = self.root.join(self.run(&["rev-parse", "--git-common-dir"])?);
        let own = folder.join(".git");
        std::fs::create_dir_all(own.join("objects/info"))?;
        std::fs::write(
            own.join("objects/info/alternates"),
            format!("{}\n", common.join("objects").display()),
        )?;
        // A CI checkout lacks older history, which the clone must know too.
        if common.join("shallow").exists() {
            std::fs::copy(common.join("shallow"), own.join("shallow"))?;
        }
        let clone = Self { root: folder };
        // Submodules may be named relative to it.
        if let Ok(origin) = self.run(&["remote", "get-url", "origin"]) {
            clone.run(&["remote", "add", "origin", &origin])?;
            // A partial clone lacks files, which this one then fetches for itself.
            if self
                .run(&["config", "--bool", "remote.origin.promisor"])
                .is_ok_and(|it| it == "true")
            {
                clone.run(&["config", "remote.origin.promisor", "true"])?;
                clone.run(&["config", "remote.origin.partialclonefilter", "blob:none"])?;
            }
        }
        Ok(clone)
    }

    /// Whether every file of the commit that is checked out is there.
    pub fn is_whole(&self) -> bool {
        self.root.join(".git").exists()
            && self
                .run(&["diff", "--name-only", "--no-renames", "--diff-filter=D", "HEAD"])
                .is_ok_and(|it| it.is_empty())
    }

    /// The paths that differ from `HEAD`, and the new ones that git does not ignore.
    pub fn uncommitted(&self) -> Result<[Vec<String>; 2]> {
        let paths = |arguments: &[&str]| {
            anyhow::Ok(self.run(arguments)?.split_terminator('\0').map(Into::into).collect())
        };
        Ok([
            paths(&[
                "diff",
                "--name-only",
                "--no-renames",
                "--ignore-submodules=untracked",
                "-z",
                "HEAD",
            ])?,
            paths(&["ls-files", "--others", "--exclude-standard", "-z"])?,
        ])
    }

    pub fn check_out(&self, commit: &str) -> Result<()> {
        // Some versions of git report a file that they could not write, and succeed.
        let (succeeded, _, complaint) =
            self.try_run(&["checkout", "--quiet", "--detach", commit])?;
        ensure!(
            succeeded && self.is_whole(),
            "git cannot check out all of {commit}. In a partial clone its files must come from `origin`: \
             make that reachable, or clone without --filter. Git says: {complaint}"
        );
        if self.root.join(".gitmodules").exists() {
            self.run(&["submodule", "update", "--quiet", "--init", "--recursive"])?;
        }
        Ok(())
    }
}
