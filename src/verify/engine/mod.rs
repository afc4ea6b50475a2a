//! Checking arms on whole models.

mod models;
mod reference;
mod requests;
mod samples;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{Check, Mark, Section};
use crate::analysis::outputs::logit_tolerance;
use crate::engines::generation::Generate;
use crate::engines::subject::Subject;
use crate::model::encoding::Dtype;
use crate::model::source::Need;
use crate::sweep::arm::ReadyArm;
use crate::sweep::settings::Settings;
use crate::sweep::setup::Setup;
use crate::util::console::note;
use crate::util::files::temporary_folder;
use crate::util::interrupt;
use models::Variant;
use reference::Reference;
use requests::Trial;

/// Stands for the chunk size in a model that has none, or whose own is not known.
const USUAL_CHUNK: usize = 128;

/// How far logits or log-probabilities of this `scale` may be off. In f32 that is tighter than in a
/// sweep, since these prompts are short.
fn limit(dtype: Dtype, scale: f64) -> f64 {
    if dtype == Dtype::F32 { 1e-4 * scale.max(10.0) } else { logit_tolerance(dtype) * scale }
}

/// A section for each engine that has entry points of its own, and one for all the other arms. The
/// synthetic models that fail are kept below `out`.
pub fn check(settings: &Settings, out: Option<&Path>) -> Result<Vec<Section>> {
    let (mut sections, mut others) = (Vec::new(), Vec::new());
    for arm in Setup::ready_arms(settings)? {
        match arm.engine.as_ref().and_then(|it| Some((it.generation.clone()?, it.sampler.need()))) {
            Some((generation, need)) => {
                sections.push(through_entry_points(&arm, &*generation, need, settings, out)?)
            }
            None => others.push(arm),
        }
    }
    if !others.is_empty() {
        sections.push(through_samples(Setup::of(others, settings, Some(Need::Runnable))?, out)?);
    }
    Ok(sections)
}

/// Runs `trial` on the `given` model and on the variants, until Ctrl-C.
fn on_each_model(
    section: &mut Section,
    given: Option<&Subject>,
    variants: &[Variant],
    out: Option<&Path>,
    mut trial: impl FnMut(&Subject, bool, &mut dyn FnMut(Check)) -> Result<()>,
) -> Result<()> {
    let scratch = temporary_folder()?;
    let (all, original) = (variants.len() + given.iter().len(), given.map(|it| &*it.folder));
    for (index, variant) in
        given.map(|_| None).into_iter().chain(variants.iter().map(Some)).enumerate()
    {
        let (folder, first) = (scratch.path().join(index.to_string()), section.checks.len());
        let mut run = || {
            let written = variant.map(|it| it.write(&folder, original)).transpose()?;
            let subject = written.as_ref().or(given).context("verify needs a model")?;
            let (family, config) =
                (family_of(subject), variant.map(|it| it.config.to_python_json()).transpose()?);
            note(&format!(
                "[{}/{all}] {family}, {}",
                index + 1,
                variant.map_or("as given", |it| it.name)
            ));
            trial(subject, variant.is_some(), &mut |check| {
                let case =
                    variant.map_or(check.case.clone(), |it| format!("{}, {}", it.name, check.case));
                section.checks.push(Check {
                    case,
                    family: Some(family.clone()),
                    config: config.clone(),
                    ..check
                })
            })?;
            let failed = section.checks[first..].iter().any(|it| it.result == Mark::Wrong);
            if let (Some(out), Some(variant), true) = (out, variant, failed) {
                let kept: PathBuf =
                    out.join("models").join(format!("{family} {}", variant.name).replace(' ', "-"));
                let _ = std::fs::remove_dir_all(&kept);
                variant.write(&kept, original)?;
            }
            anyhow::Ok(())
        };
        let ran = run();
        if interrupt::requested() {
            return Ok(());
        }
        ran?;
        let _ = std::fs::remove_dir_all(folder);
    }
    if !variants.is_empty() || given.is_some_and(Subject::is_synthetic) {
        section.notes.push("The weights are synthetic.".into());
    }
    Ok(())
}

fn family_of(subject: &Subject) -> String {
    let of_config = || Some(subject.config()?.get("model_type")?.as_str()?.to_owned());
    let of_gguf = || Some(subject.gguf.as_ref()?.parts[0].text("general.architecture")?.to_owned());
    let known = || Some(subject.checkpoint().ok()?.architecture.family.to_owned());
    of_config().or_else(of_gguf).or_else(known).unwrap_or("unknown".into())
}

fn through_entry_points(
    arm: &ReadyArm,
    generation: &dyn Generate,
    need: Need,
    settings: &Settings,
    out: Option<&Path>,
) -> Result<Section> {
    let (label, mut generator) = (arm.plan.label(), generation.generator());
    let library =
        arm.facts.library.as_ref().map(|it| {
            it.versions.iter().map(|(name, version)| format!("{name} {version}")).join(", ")
        });
    let version =
        library.or(arm.facts.engine.as_ref().map(|it| format!("{} {}", it.name, it.version)));
    let commit = arm.facts.revision.as_ref().map(|it| format!(" at {}", &it.commit[..12]));
    let mut section = Section::new(format!(
        "{label} ({}{}) through its own entry points, with the largest error of a log-probability",
        version.unwrap_or_default(),
        commit.unwrap_or_default()
    ));
    let locate = |it: &crate::model::ModelRef| {
        Subject::stored(it.locate(if it.is_gguf() { need } else { Need::Weights })?.folder)
    };
    let given = settings.model.as_ref().map(locate).transpose()?;
    given.iter().try_for_each(|it| generation.check_format(it))?;
    let variants = match &given {
        Some(subject) if generation.loads_safetensors() => models::of_a_users_model(subject)?,
        Some(_) => Vec::new(),
        None => models::of_every_family()?,
    };
    note(&format!("Checking {label}"));
    let (mut only_itself, mut has_recurrence) = (None, given.is_some());
    on_each_model(&mut section, given.as_ref(), &variants, out, |subject, _, add| {
        let checkpoint = subject.checkpoint();
        let reference = checkpoint.as_ref().ok().map(|it| Reference::load(it)).transpose()?;
        let is_recurrent =
            checkpoint.as_ref().is_ok_and(|it| it.architecture.scans().next().is_some());

        only_itself = only_itself.or(checkpoint.is_err().then(|| generator.precision(subject)));
        let mut trial = Trial {
            label: &label,
            generator: &mut *generator,
            subject,
            reference,
            alone: Default::default(),
        };
        trial.run(
            subject.vocabulary().context("the model does not state the size of its vocabulary")?,
            |check| {
                has_recurrence |= is_recurrent && check.result != Mark::CannotRun;
                add(check)
            },
        )
    })?;
    if let Some(precision) = only_itself {
        let rounding = if precision == Dtype::F32 {
            ""
        } else {
            ", nor one that is as small as the rounding of its weights' kernels"
        };
        section.notes.push(format!(
            "We have no reference for this model, so {label} was only compared with itself, on each prompt alone and whole. \
             That cannot show a mistake that it makes every time{rounding}."
        ));
    }
    if given.is_none() {
        let control = section.checks.first().and_then(|it| it.family.clone());
        let failed = section.marked(Mark::Wrong).any(|it| it.family == control);
        section.notes.extend(control.filter(|_| failed).map(|it| {
            format!("{it} has attention alone and fails too, so look outside the recurrent layers first.")
        }));
    }
    let ran = has_recurrence && section.checks.iter().any(|it| it.result != Mark::CannotRun);
    if !ran && !interrupt::requested() {
        section
            .problems
            .push(format!("{label} could not run any case that matters, so nothing was verified"));
    }
    Ok(section)
}

fn through_samples(
    Setup { arms, model, mut runner }: Setup,
    out: Option<&Path>,
) -> Result<Section> {
    let mut section = Section::new(
        "The whole model, with the largest error of the last position's logits".into(),
    );
    let model = model.context("verify needs a model")?;
    model.subject.checkpoint()?;
    let variants = models::of_a_users_model(&model.subject)?;
    on_each_model(
        &mut section,
        Some(&model.subject),
        &variants,
        out,
        |subject, is_a_variant, add| {
            // A command that names its model itself cannot be given another.
            let takes_it =
                |arm: &&ReadyArm| !is_a_variant || arm.engine.is_some() || arm.plan.uses("model");
            runner.model = Some((model.name.clone(), subject.folder.clone()));
            samples::check(
                subject.checkpoint()?,
                &arms.iter().filter(takes_it).collect::<Vec<_>>(),
                &runner,
                add,
            )
        },
    )?;
    if section.checks.iter().all(|check| check.result == Mark::CannotRun) && !interrupt::requested()
    {
        section.problems.push("no arm could run any case, so nothing was verified".into());
    }
    Ok(section)
}
