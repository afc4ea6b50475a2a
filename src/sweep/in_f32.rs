//! Running a half-precision sweep's arms once more in f32, where rounding hides no broken scan.

use super::arm::ArmSettings;
use super::settings::Settings;
use super::setup::Setup;
use crate::archive::plan::DEFAULT_GENERATE;
use crate::model::encoding::Dtype;

/// The chunks in use divide this.
const CHUNK: usize = 256;
/// A prompt ends this far past a chunk, where a broken carry shows most.
const PAST_A_CHUNK: usize = 3;

/// The type of each arm that can compute in f32, by its name.
fn widenable(setup: &Setup) -> impl Iterator<Item = (&str, Dtype)> {
    setup.arms.iter().filter(|arm| arm.plan.compare_output).filter_map(|arm| {
        let subject = &setup.model.as_ref()?.subject;
        Some((&*arm.plan.name, arm.engine.as_ref()?.sampler.widenable_dtype(subject)?))
    })
}

/// A prompt of three chunks, and one about as long as the sweep's longest, since an arm's own chunk
/// may be longer. None where no arm that can compute in f32 is in a half type.
pub fn lengths(settings: &Settings, setup: &Setup, measured: &[usize]) -> Vec<usize> {
    if settings.skips_f32 || widenable(setup).all(|(_, dtype)| dtype == Dtype::F32) {
        return Vec::new();
    }
    let workload = settings.shared.load.workload(0, settings.generate.unwrap_or(DEFAULT_GENERATE));
    let room = setup.room(workload);
    let chunks = measured.iter().max().map_or(0, |it| it.saturating_sub(PAST_A_CHUNK) / CHUNK);
    let mut lengths = [3, chunks.max(3)].map(|it| (it * CHUNK + PAST_A_CHUNK).min(room)).to_vec();
    lengths.dedup();
    lengths
}

/// The user's markers and assertions are about the measured samples, so these arms have none.
pub fn settings(settings: &Settings, setup: &Setup, lengths: &[usize]) -> Settings {
    let widen = |arm: &ArmSettings| {
        let mut arm =
            ArmSettings { spec: Some(arm.spec.as_ref()?.with("dtype", "f32")), ..arm.clone() };
        (arm.plan.require, arm.plan.forbid, arm.plan.assertions) = Default::default();
        widenable(setup).any(|(name, _)| name == arm.plan.name).then_some(arm)
    };
    let arms: Vec<_> = settings.arms.iter().filter_map(widen).collect();
    Settings {
        parameters: super::settings::for_picked_arms(
            settings.parameters.clone(),
            &settings.arms,
            &arms,
        ),
        arms,
        tokens: Some(lengths.into()),
        reps: Some(1),
        prompt_file: None,
        prompts: Vec::new(),
        explain: false,
        shard: None,
        skips_f32: true,
        plan_file: None,
        ..settings.clone()
    }
}
