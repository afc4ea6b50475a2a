//! What a reader should know before trusting the figures. None of it fails a sweep.

use super::cells::Cell;
use super::outputs::Likeness;
use crate::archive::manifest::{Manifest, PromptSource};
use crate::archive::plan::Runner;
use crate::engine::EngineKind;
use crate::units::{MIB, count};

/// What is known before any sample runs.
pub fn of_plan(manifest: &Manifest) -> Vec<String> {
    let (mut warnings, arms) = (Vec::new(), &manifest.plan.arms);
    if manifest.host.is_apple_silicon()
        && arms.iter().filter_map(|arm| arm.builtin()).any(|it| it.engine == EngineKind::Cpu)
    {
        warnings.push(
            "The cpu engine DOES NOT MEASURE METAL. For Metal's memory, build with --features mlx."
                .into(),
        );
    }
    if manifest.model.as_ref().is_some_and(|model| model.synthetic) {
        warnings.push("The weights are synthetic: seeded noise in a real model's shape. The outputs mean nothing as text.".into());
    }
    if manifest.prompts.as_ref().is_some_and(|prompts| prompts.source == PromptSource::SeededIds) {
        warnings
            .push("The checkpoint has no tokenizer, so the prompts are seeded token ids.".into());
    }
    for (index, facts) in manifest.arms.iter().enumerate() {
        if let Some(twin) =
            manifest.arms[..index].iter().position(|other| other.fingerprint == facts.fingerprint)
        {
            warnings.push(format!("The arms {} and {} are the same in everything: program, arguments and environment.", arms[twin].name, arms[index].name));
        }
    }
    warnings
}

pub fn of(manifest: &Manifest, cells: &[Cell]) -> Vec<String> {
    let mut warnings = of_plan(manifest);
    for arm in &manifest.plan.arms {
        let own: Vec<_> = cells.iter().filter(|cell| cell.arm == arm.name).collect();
        let mut flag = |text: &str, applies: &dyn Fn(&Cell) -> bool| {
            let flagged: Vec<_> = own.iter().filter(|cell| applies(cell)).collect();
            let place = match flagged.len() {
                0 => return,
                all if all == own.len() && all > 1 => "in every cell".into(),
                1..=5 => format!(
                    "at {} tokens",
                    flagged.iter().map(|cell| count(cell.tokens)).collect::<Vec<_>>().join(" and ")
                ),
                many => format!("in {many} cells"),
            };
            warnings.push(format!("For {} {place}, {text}.", arm.name));
        };
        flag("the host was swapping, so the figures may be too low", &|cell| cell.host_swapped);
        flag(
            "several processes were alive together, so the peak is their sum, sampled every 10 ms",
            &|cell| cell.peak_is_sampled_sum,
        );
        flag("the prompt was cut short: the arm counted fewer tokens than it was sent", &|cell| {
            cell.counted_tokens.is_some_and(|counted| counted + 2 < cell.tokens)
        });
        flag("part of the prompt was served from the server's cache", &|cell| {
            cell.good
                .iter()
                .any(|sample| sample.measured.cached_tokens.is_some_and(|cached| cached > 0))
        });
        let work = if matches!(arm.runner, Runner::Server(_)) { "request" } else { "prefill" };
        flag(&format!("the load's peak hides the {work}'s, which is no higher"), &load_hides_peak);
        let reasons = own.iter().filter_map(|cell| {
            cell.output.as_ref().filter(|it| it.result == Likeness::NotCompared)?.detail.as_ref()
        });
        for reason in reasons
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .filter(|_| manifest.plan.arms.len() > 1)
        {
            flag(&format!("the output was not compared: {reason}"), &|cell| {
                cell.output.as_ref().is_some_and(|it| it.detail.as_ref() == Some(reason))
            });
        }
    }
    for cell in cells {
        let tie = cell
            .output
            .as_ref()
            .filter(|output| output.result == Likeness::Tie)
            .and_then(|output| output.detail.as_ref());
        warnings.extend(
            tie.map(|detail| format!("A tie within rounding, for {}: {detail}.", cell.name())),
        );
    }
    warnings
}

/// The mark never rose after a load that had itself peaked above where it ended.
fn load_hides_peak(cell: &Cell) -> bool {
    cell.good.iter().any(|sample| {
        let load = sample
            .measured
            .phase("load")
            .and_then(|load| load.process_peak_bytes.zip(load.process_bytes));
        load.zip(sample.measured.process_peak_bytes).is_some_and(|((at_load, after_load), peak)| {
            peak.saturating_sub(at_load) < MIB && at_load.saturating_sub(after_load) > 2 * MIB
        })
    })
}
