//! Two archives side by side, and the gate for CI.

use serde::Serialize;

use super::cells::{Cell, compare_archived};
use super::chart::{Series, Style};
use super::document::{Block, Document, Table, or_absent};
use super::outputs::Likeness;
use super::stats::{Class, Spread};
use super::summary::{Figure, Growth, Summary, Verdict};
use super::{plots, tables};
use crate::archive::Archive;
use crate::archive::manifest::Manifest;
use crate::archive::sample::Status;
use crate::units::{count, percent, signed_size, size};

#[derive(Serialize)]
pub struct Comparison {
    /// Without a threshold there is no gate, and so it passes.
    pub verdict: Verdict,
    pub regressions: Vec<String>,
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub document: Document,
}

struct Side<'a> {
    archive: &'a Archive,
    summary: Summary<'a>,
}

/// An old cell, and the new one in its place.
type Pair<'a> = (&'a Cell<'a>, Option<&'a Cell<'a>>);

/// `fail_above` is a share: 0.05 for 5%.
pub fn compare(old: &Archive, new: &Archive, fail_above: Option<f64>) -> Comparison {
    let [old, new] = [old, new].map(|archive| Side { archive, summary: Summary::of(archive) });
    let pairs: Vec<Pair> = old
        .summary
        .all_cells()
        .map(|cell| (cell, new.summary.all_cells().find(|it| same_place(cell, it))))
        .collect();
    let mut warnings = differences(&old.archive.manifest, &new.archive.manifest);
    let added = new
        .summary
        .all_cells()
        .filter(|cell| !old.summary.all_cells().any(|it| same_place(cell, it)))
        .count();
    warnings.extend(
        (added > 0)
            .then(|| format!("Cells that only the new archive has are not compared ({added}).")),
    );
    let synthetic = old.summary.synthetic_weights || new.summary.synthetic_weights;
    warnings.extend(synthetic.then(|| "The weights are synthetic.".into()));

    let (mut regressions, mut rows) = (Vec::new(), Vec::new());
    for &(before, after) in &pairs {
        let (row, found) = compare_cells((&old, before), (&new, after), fail_above.unwrap_or(0.0));
        rows.push(row);
        regressions
            .extend(found.into_iter().map(|problem| format!("{}: {problem}.", before.name())));
    }
    let (growth, worse) = compare_growth(&old.archive.manifest, &pairs);
    regressions.extend(worse);
    if new.summary.verdict == Verdict::Fail {
        let failed =
            if old.summary.verdict == Verdict::Pass { &mut regressions } else { &mut warnings };
        failed.push("The new sweep's own verdict is fail.".into());
    }

    let verdict = Verdict::of(fail_above.is_none() || regressions.is_empty());
    let headers = [
        ">tokens",
        "arm",
        ">old peak",
        ">new peak",
        ">old above weights",
        ">new above weights",
        ">change",
        "output",
    ];
    let mut document =
        Document { title: "Prefill memory, old against new".into(), blocks: Vec::new() };
    document.section("Warnings", [Block::List(warnings.clone())]);
    document.section("Memory", [Block::Table(Table::new(&headers, rows).without_absent_columns())]);
    let mut chart = plots::peak_chart(series(&old, &new));
    plots::label_synthetic(&mut chart, synthetic);
    document.blocks.extend(chart.has_data().then_some(Block::Chart(chart)));
    document.section("Growth, over the lengths that both measured", [Block::Table(growth)]);
    document.section("Regressions", [Block::List(regressions.clone())]);
    document.blocks.push(Block::Strong(match fail_above {
        Some(share) => format!(
            "Verdict at a threshold of {}%: {}.",
            (share * 1e4).round() / 100.0,
            verdict.name()
        ),
        None => "No verdict was asked for: add --fail-above 5% to make this a gate.".into(),
    }));
    Comparison { verdict, regressions, warnings, document }
}

fn same_place(a: &Cell, b: &Cell) -> bool {
    a.arm == b.arm && a.prompt == b.prompt && (a.prompt.is_some() || a.tokens == b.tokens)
}

/// What the gate holds: memory above the weights, or the whole peak where that is not known.
fn gated(before: &Cell, after: &Cell) -> Option<(Spread<u64>, Spread<u64>)> {
    let above = before
        .above_bytes
        .zip(after.above_bytes)
        .filter(|_| before.above_basis == after.above_basis);
    above.or(before.process_peak_bytes.zip(after.process_peak_bytes))
}

fn compare_cells(
    (old, before): (&Side, &Cell),
    (new, after): (&Side, Option<&Cell>),
    allowed: f64,
) -> (Vec<String>, Vec<String>) {
    let mut problems = Vec::new();
    let status = after.map_or("not in the plan", |after| after.status.name());
    if before.status == Status::Ok && after.is_none_or(|after| after.status != Status::Ok) {
        problems.push(format!("it ran before, and is now {status}"));
    }
    let change = after.and_then(|after| gated(before, after)).map(|(from, to)| {
        let rise = to.median as f64 - from.median as f64;
        let share = rise / from.median.max(1) as f64;
        if share > allowed && rise > from.noise().max(to.noise()) && before.prompt.is_none() {
            problems.push(format!(
                "memory rose by {:.1}%, from {} to {}",
                100.0 * share,
                size(from.median),
                size(to.median)
            ));
        }
        let sign = if share < 0.0 { '-' } else { '+' };
        format!("{} ({sign}{})", signed_size(rise), percent(share.abs(), 1))
    });
    let compared = |side: &Side| {
        side.archive
            .manifest
            .plan
            .arms
            .iter()
            .any(|arm| arm.name == before.arm && arm.compare_output)
    };
    let outputs =
        before.first().zip(after.and_then(Cell::first)).filter(|_| compared(old) && compared(new));
    let output = outputs.filter(|(first, _)| first.output_kind.is_some()).map(|(first, second)| {
        let agreement = compare_archived((old.archive, first), (new.archive, second));
        match agreement.result {
            Likeness::Same => "same",
            Likeness::Tie => "tie",
            _ => {
                problems
                    .push(format!("the output changed: {}", agreement.detail.unwrap_or_default()));
                "CHANGED"
            }
        }
    });
    let peak = |cell: &Cell| {
        cell.process_peak_bytes.map_or(cell.status.name().into(), |peak| size(peak.median))
    };
    let row = vec![
        before.prompt.map_or(count(before.tokens), Into::into),
        before.arm.into(),
        peak(before),
        after.map_or(status.into(), peak),
        tables::above(before),
        or_absent(after, tables::above),
        or_absent(change, |text| text),
        or_absent(output, Into::into),
    ];
    (row, problems)
}

fn compare_growth(manifest: &Manifest, pairs: &[Pair]) -> (Table, Vec<String>) {
    let (mut rows, mut worse) = (Vec::new(), Vec::new());
    for arm in &manifest.plan.arms {
        let own = pairs.iter().filter(|(before, _)| {
            before.arm == arm.name && before.prompt.is_none() && before.samples > 0
        });
        let (before, after): (Vec<_>, Vec<_>) = own
            .filter_map(|&(before, after)| Some((before, after.filter(|it| it.samples > 0)?)))
            .unzip();
        let [from, to] = [&before, &after]
            .map(|cells| Growth::of(&arm.name, Figure::ProcessPeak, cells, None).class);
        // An arm on the edge between two classes may cross it by noise alone.
        let shifts = before
            .iter()
            .zip(&after)
            .filter_map(|(before, after)| before.process_peak_bytes.zip(after.process_peak_bytes));
        let moved = shifts.into_iter().any(|(from, to)| {
            from.median.abs_diff(to.median) as f64 > from.noise().max(to.noise())
        });
        if to > from && to != Class::TooFewPoints && moved {
            worse.push(format!(
                "The growth of {} went from {} to {}.",
                arm.name,
                from.name(),
                to.name()
            ));
        }
        rows.push(vec![arm.name.clone(), from.name().into(), to.name().into()]);
    }
    (Table::new(&["arm", "old", "new"], rows), worse)
}

fn series(old: &Side, new: &Side) -> Vec<Series> {
    let arms = old
        .archive
        .manifest
        .plan
        .arms
        .iter()
        .flat_map(|arm| [("old", old, &arm.name), ("new", new, &arm.name)]);
    let series = arms.enumerate().map(|(index, (age, side, arm))| Series {
        label: format!("{age}: {arm}"),
        colour: Some(index),
        style: Style::Measured,
        points: side
            .summary
            .cells_of(arm)
            .filter_map(|cell| plots::bytes_point(cell, cell.process_peak_bytes))
            .collect(),
    });
    series.filter(|series| !series.points.is_empty()).collect()
}

fn differences(old: &Manifest, new: &Manifest) -> Vec<String> {
    let mut found = Vec::new();
    let mut check = |what: &str, describe: &dyn Fn(&Manifest) -> String| {
        let (before, after) = (describe(old), describe(new));
        found.extend(
            (before != after)
                .then(|| format!("The {what} differs: it was {before}, and is {after}.")),
        );
    };
    check("host", &|it| {
        format!(
            "{} with {} cores and {} on {}",
            it.host.chip,
            it.host.cores,
            size(it.host.memory_bytes),
            it.host.os_version
        )
    });
    check("model", &|it| {
        or_absent(it.model.as_ref(), |model| {
            format!("files with hash {}", &crate::files::sha256(format!("{:?}", model.files))[..12])
        })
    });
    check("number of decoded tokens", &|it| it.plan.generate.to_string());
    for arm in old.plan.arms.iter().filter(|arm| new.plan.arms.iter().any(|it| it.name == arm.name))
    {
        check(&format!("engine of {}", arm.name), &|it| {
            let facts = it
                .plan
                .arms
                .iter()
                .zip(&it.arms)
                .find(|(it, _)| it.name == arm.name)
                .and_then(|(_, facts)| facts.engine.as_ref());
            or_absent(facts, |engine| {
                format!("{} {} ({})", engine.name, engine.version, engine.device)
            })
        });
    }
    let prompts = |it: &'_ Manifest| {
        it.prompts
            .iter()
            .flat_map(|prompts| it.plan.tokens.iter().copied().zip(prompts.sha256.clone()))
            .collect::<Vec<_>>()
    };
    let (before, after) = (prompts(old), prompts(new));
    let changed = before
        .iter()
        .any(|(tokens, hash)| after.iter().any(|other| other.0 == *tokens && other.1 != *hash));
    found.extend(changed.then(|| "The prompts differ, so the outputs will too.".into()));
    found
}
