//! Sweeping one commit, or finding that it has been swept or cannot be.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::Search;
use crate::analysis::Summary;
use crate::archive::plan::DEFAULT_REPS;
use crate::archive::{Archive, writer};
use crate::sweep::arm::ArmSettings;
use crate::sweep::revision::BuildFailed;
use crate::sweep::runner::NoProgram;
use crate::sweep::settings::Settings;
use crate::sweep::{Progress, Sweep};
use crate::{files, interrupt, limits, report};

/// Names the plan that the folder's archives were swept with.
const IDENTITY: &str = "search.txt";

pub enum Outcome {
    Measured(Box<Archive>),
    /// It does not build or does not run.
    Unusable(String),
}

pub struct Measurer<'a> {
    search: &'a Search<'a>,
    /// Those of the plan's arms that run a revision.
    arms: Vec<ArmSettings>,
    checkouts: PathBuf,
}

impl<'a> Measurer<'a> {
    pub fn new(search: &'a Search<'a>) -> Result<Self> {
        let mut arms: Vec<ArmSettings> = Vec::new();
        for arm in search.settings.arms.iter().filter(|arm| arm.revision.is_some()) {
            // "main against my branch" is one arm twice, once the search gives both the same commit.
            let build = |arm: &ArmSettings| arm.revision.as_ref().map(|it| it.build.clone());
            if !arms.iter().any(|it| {
                it.plan.fingerprint(None) == arm.plan.fingerprint(None) && build(it) == build(arm)
            }) {
                arms.push(arm.clone());
            }
        }
        ensure!(
            !arms.is_empty(),
            "no arm of the plan runs a revision: write {{checkout}} in its command, and give it a `build`"
        );
        let identity = claim_folder(search, &arms)?;
        let cache = crate::embedded::cache_folders().next().unwrap_or_default();
        Ok(Self {
            search,
            arms,
            checkouts: cache.join("checkouts").join(format!("bisect-{}", &identity[..12])),
        })
    }

    /// With `more_samples`, for a result that was too near the threshold.
    pub fn measure(&self, commit: &str, more_samples: bool) -> Result<Outcome> {
        let mut settings =
            self.settings(self.arms.iter().map(|arm| at_commit(arm, commit)).collect());
        if more_samples {
            settings.reps = Some((2 * settings.reps.unwrap_or(DEFAULT_REPS) + 3).min(limits::REPS));
        }
        self.sweep(
            &settings,
            &format!("commits/{commit}{}", if more_samples { "-again" } else { "" }),
        )
    }

    /// One archive in which each commit is an arm, under its label.
    pub fn measure_together(&self, commits: [(&str, &str); 2], folder: &str) -> Result<Outcome> {
        let mut arms = Vec::new();
        for arm in &self.arms {
            for (label, commit) in commits {
                let mut arm = at_commit(arm, commit);
                arm.plan.name =
                    format!("{} ({label})", arm.plan.name.chars().take(80).collect::<String>());
                arms.push(arm);
            }
        }
        self.sweep(&self.settings(arms), folder)
    }

    pub fn remove_checkouts(&self) {
        let _ = fs::remove_dir_all(&self.checkouts);
    }

    fn settings(&self, arms: Vec<ArmSettings>) -> Settings {
        let mut settings = Settings {
            arms,
            checkouts: Some(self.checkouts.clone()),
            ..self.search.settings.clone()
        };
        let is_used = |name: &str| {
            self.arms.iter().any(|arm| arm.uses(name))
                || !self.search.settings.arms.iter().any(|arm| arm.uses(name))
        };
        settings.parameters.retain(|name, _| is_used(name));
        settings
    }

    fn sweep(&self, settings: &Settings, name: &str) -> Result<Outcome> {
        let folder = self.search.out.join(name);
        let skipped = folder.with_extension("skipped");
        if skipped.exists() {
            return Ok(Outcome::Unusable(files::read_text(&skipped)?));
        }
        let is_whole = |archive: &Archive| archive.is_complete();
        let is_reported = folder.join(crate::archive::checksums::FILE).exists();
        if let Some(archive) =
            Archive::open(&folder).ok().filter(|archive| is_reported && is_whole(archive))
        {
            return Ok(usable(archive));
        }
        let resuming = writer::holds_archive(&folder, true)?;
        let mut sweep = match Sweep::open(settings, self.search.command, &folder, resuming) {
            Err(error) if error.is::<BuildFailed>() || error.is::<NoProgram>() => {
                let reason = format!("{error:#}");
                fs::create_dir_all(folder.parent().context("the folder has no parent")?)?;
                files::replace(&skipped, &reason)?;
                return Ok(Outcome::Unusable(reason));
            }
            opened => opened?,
        };
        sweep.run(&Progress::default())?;
        report::write(&sweep.writer.lock, &sweep.archive.manifest, &Summary::of(&sweep.archive))?;
        if interrupt::requested() {
            bail!(interrupt::Interrupted);
        }
        Ok(usable(sweep.archive))
    }
}

fn at_commit(arm: &ArmSettings, commit: &str) -> ArmSettings {
    let mut arm = arm.clone();
    arm.revision.iter_mut().for_each(|revision| revision.name = Some(commit.into()));
    arm
}

/// A commit that passes the budget did run. One that crashes says nothing about memory.
fn usable(archive: Archive) -> Outcome {
    let summary = Summary::of(&archive);
    let failure =
        summary.all_cells().find(|cell| cell.status.is_a_fault()).map(|cell| cell.explained());
    failure.map_or_else(|| Outcome::Measured(Box::new(archive)), Outcome::Unusable)
}

/// Makes sure that the folder is new or holds a search with the same plan, and returns a name for that.
fn claim_folder(search: &Search, arms: &[ArmSettings]) -> Result<String> {
    let (out, settings) = (search.out, &search.settings);
    let arms: Vec<_> = arms
        .iter()
        .map(|arm| (&arm.plan, &arm.concurrency, arm.revision.as_ref().map(|it| &it.build)))
        .collect();
    let plan = (
        arms,
        &settings.tokens,
        settings.reps,
        settings.generate,
        settings.budget_bytes,
        &settings.parameters,
        &settings.model,
    );
    let identity = files::sha256(serde_json::to_vec(&plan)?);
    let is_empty = fs::read_dir(out).map_or(!out.exists(), |mut listing| listing.next().is_none());
    if !is_empty {
        let stored = files::read_text(&out.join(IDENTITY)).unwrap_or_default();
        ensure!(
            stored.trim() == identity,
            "{} holds something other than a search with this plan: choose another --out",
            out.display()
        );
    }
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    files::replace(&out.join(IDENTITY), format!("{identity}\n"))?;
    Ok(files::sha256(format!("{identity} {}", std::path::absolute(out)?.display())))
}
