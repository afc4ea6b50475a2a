//! Which bytes an arm runs, and where they came from.

use std::path::{Component, Path};

use anyhow::Result;

use super::arm::ReadyArm;
use super::runner::SampleRunner;
use crate::archive::manifest::{ArmFacts, Checkout, LibraryCopy, Program};
use crate::engines::revision::working_tree::is_script;
use crate::util::files;
use crate::util::git::Repository;

/// How the folders start into which build tools put a repository's own programs.
const BUILD_FOLDERS: [&str; 9] =
    ["target", "build", ".build", "_build", "cmake-build", "bazel-", "zig-out", "dist", "out"];

pub fn of(arm: &ReadyArm, runner: &SampleRunner) -> Result<ArmFacts> {
    let (filled, scrubber) = (runner.without_a_sample(arm), &runner.scrubber);
    let mut programs = Vec::new();
    let mut surroundings = arm.facts.revision.as_ref().map(|revision| {
        format!(
            "{} {:?}{}",
            revision.commit,
            revision.build,
            revision.diff_sha256.as_deref().unwrap_or_default()
        )
    });
    for (index, (word, as_run)) in arm.plan.command().iter().zip(filled.command()).enumerate() {
        let path = if index == 0 { runner.program(&filled)? } else { runner.base.join(as_run) };
        if index == 0 || is_script(&path) {
            programs.push(Program {
                name: scrubber.text(word),
                sha256: files::sha256_of_file(&path)?,
                git: checkout(&path),
            });
        }
        // Two virtual environments share their interpreter's bytes, and differ in their packages.
        let environment = path
            .parent()
            .and_then(Path::parent)
            .filter(|it| index == 0 && it.join("pyvenv.cfg").exists());
        surroundings = surroundings.or(environment.map(|folder| folder.display().to_string()));
    }
    // Two copies of one program are the same arm, wherever they lie.
    let by_hash = |word: &str| {
        programs.iter().find(|it| it.name == word).map_or(word, |it| &it.sha256).to_owned()
    };
    Ok(ArmFacts {
        fingerprint: scrubber
            .arm(&arm.plan)
            .map_text(&by_hash)
            .fingerprint(surroundings.as_deref()),
        programs,
        revision: arm.facts.revision.clone().map(|mut revision| {
            revision.build.iter_mut().for_each(|word| *word = scrubber.text(word));
            revision.subject = revision.subject.map(|it| scrubber.secrets_and_paths(&it));
            revision
        }),
        library: arm
            .facts
            .library
            .clone()
            .map(|it| LibraryCopy { folder: scrubber.text(&it.folder), ..it }),
        remarks: arm.facts.remarks.iter().map(|remark| scrubber.text(remark)).collect(),
        ..arm.facts.clone()
    })
}

/// The commit of the repository that tracks `file` or built it. One that merely lies around it, as
/// pyenv's or Homebrew's does around what they install, says nothing about it.
fn checkout(file: &Path) -> Option<Checkout> {
    let file = file.canonicalize().ok()?;
    let repository = Repository::holding(&file).ok()?;
    let inside = file.strip_prefix(&repository.root).ok()?;
    let is_tracked = repository
        .run(&["ls-files".as_ref(), "--error-unmatch".as_ref(), "--".as_ref(), inside.as_os_str()])
        .is_ok();
    if !is_tracked && !was_built_in(&repository.root, inside) {
        return None;
    }
    let dirty =
        !repository.run(&["status", "--porcelain", "--untracked-files=no"]).ok()?.is_empty();
    Some(Checkout { commit: repository.commit("HEAD").ok()?, dirty })
}

fn was_built_in(root: &Path, inside: &Path) -> bool {
    let folder = inside.parent().unwrap_or(Path::new(""));
    let is_installed = |folder: &Path| {
        ["pyvenv.cfg", "conda-meta"].iter().any(|sign| root.join(folder).join(sign).exists())
    };
    let is_for_builds = |part: Component| {
        BUILD_FOLDERS.iter().any(|name| part.as_os_str().to_string_lossy().starts_with(name))
    };
    !folder.ancestors().any(is_installed) && folder.components().any(is_for_builds)
}
