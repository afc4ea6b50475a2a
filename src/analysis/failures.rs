//! Why a sweep fails. It passes if there is no such reason.

use super::Summary;
use super::cells::Cell;
use super::figures::{DEVICE_PEAK, PROCESS_PEAK};
use super::growth::Growth;
use super::outputs::Likeness;
use crate::archive::Archive;
use crate::archive::plan::{ArmPlan, Class};
use crate::archive::sample::Status;
use crate::judge::assess::cut_short;
use crate::units::{count, listed, size};

pub fn of(archive: &Archive, summary: &Summary) -> Vec<String> {
    let manifest = &archive.manifest;
    let mut failures = Vec::new();
    for cell in summary.all_cells() {
        failures.extend(of_status(cell, summary).or_else(|| of_output(cell)));
        let cut =
            cell.counted_tokens.and_then(|counted| cut_short(cell.arm, cell.key.tokens, counted));
        failures.extend(cut.map(|reason| format!("For {}, {reason}", cell.key)));
    }
    for (index, arm) in manifest.plan.arms.iter().enumerate() {
        failures.extend(summary.cells_of(index).filter_map(of_assertions));
        // One shard has too few lengths to say. The merged archive is held to it.
        if manifest.shard.is_none() {
            let laws = summary.growth.iter().filter(|growth| growth.arm_index == index);
            failures.extend(laws.filter_map(|growth| of_growth(arm, growth)));
        }
    }
    let measured_nothing = summary.cells.iter().all(|cell| cell.samples == 0);
    if !summary.complete {
        failures.push(format!(
            "The sweep is unfinished, with {} of {} samples: repeat its command with --resume.",
            archive.samples.len(),
            manifest.slots().count()
        ));
    } else if measured_nothing && manifest.shard.is_none() {
        failures.push("No cell was measured: use shorter prompts or a larger --budget.".into());
    }
    failures
}

fn of_status(cell: &Cell, summary: &Summary) -> Option<String> {
    // A server may refuse what would not fit. One that answers nothing at all is set up wrongly.
    let never_answered =
        || summary.all_cells().all(|other| other.arm_index != cell.arm_index || other.samples == 0);
    let failed = cell.status.is_a_fault() || (cell.status == Status::Rejected && never_answered());
    failed.then(|| cell.explained())
}

fn of_output(cell: &Cell) -> Option<String> {
    let output = cell.output.as_ref().filter(|output| output.result == Likeness::Differs)?;
    Some(format!(
        "The output of {} differs from that of {}: {}",
        cell.key,
        output.against.as_deref().unwrap_or("itself"),
        output.detail.as_deref().unwrap_or_default()
    ))
}

fn of_assertions(cell: &Cell) -> Option<String> {
    let assertions = cell.arm.assertions;
    if assertions == Default::default() {
        return None;
    }
    if cell.status != Status::Ok {
        return Some(format!(
            "{} is under an assertion, but was not measured ({}).",
            cell.key,
            cell.status.words()
        ));
    }
    let (ceiling, peak) = (assertions.max_peak_bytes?, cell.figure(&PROCESS_PEAK)?);
    (peak.median > ceiling as f64).then(|| {
        format!("{} peaks at {}, over its `max_peak` of {}.", cell.key, peak.show(), size(ceiling))
    })
}

fn of_growth(arm: &ArmPlan, growth: &Growth) -> Option<String> {
    let held = [PROCESS_PEAK.growth, DEVICE_PEAK.growth].contains(&Some(growth.figure));
    let worst = arm.assertions.max_growth.filter(|_| held)?;
    let subject = format!("The {} of {}", growth.figure_label, arm.label());
    match growth.class {
        Class::TooFewPoints => Some(format!(
            "{subject} has a `max_growth`, but these lengths do not settle its class: add {}.",
            listed(growth.further_lengths.iter().map(|&length| count(length)))
        )),
        class if class > worst => Some(format!(
            "{subject} is {}, which is worse than its `max_growth` of {}.",
            class.words(),
            worst.words()
        )),
        _ => None,
    }
}
