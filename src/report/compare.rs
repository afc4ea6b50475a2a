//! The page that sets two archives side by side.

use super::chart::{Series, Style};
use super::document::{Block, Document, Table, or_absent};
use super::{plots, tables};
use crate::analysis::cells::{Basis, Cell};
use crate::analysis::compare::{Comparison, Pair, Side};
use crate::analysis::figures::{DEVICE_PEAK, LOADED, PROCESS_PEAK};
use crate::analysis::outputs::Likeness;
use crate::util::units::{self, count, signed_size};

/// `fail_above` is a share: 0.05 for 5%.
pub fn document(
    old: &Side,
    new: &Side,
    comparison: &Comparison,
    fail_above: Option<f64>,
) -> Document {
    let mut document =
        Document { title: "Prefill memory, old against new".into(), blocks: Vec::new() };
    let commits = comparison.commits.iter().map(|commits| {
        let [old, new] =
            [(commits.old, commits.diff_sha256[0]), (commits.new, commits.diff_sha256[1])].map(
                |(commit, diff)| {
                    let changes = diff
                        .map(|hash| format!(" with uncommitted changes ({hash})"))
                        .unwrap_or_default();
                    format!("{}{changes}", commit.unwrap_or("no known commit"))
                },
            );
        format!("{}: {old} against {new}", commits.arm)
    });
    document.list("Commits", commits.collect());
    document.list("Warnings", comparison.warnings.clone());
    document.table("Memory", memory(&comparison.pairs));
    let mut chart = plots::chart_of(&PROCESS_PEAK, "peak.svg", series(old, new));
    chart.label_synthetic(old.summary.synthetic_weights || new.summary.synthetic_weights);
    document.blocks.extend(chart.has_data().then_some(Block::Chart(chart)));
    let classes = comparison.classes.iter().map(|it| {
        vec![it.arm.clone(), it.figure.into(), it.old.words().into(), it.new.words().into()]
    });
    let growth = Table::new(&["arm", "figure", "old", "new"], classes);
    document.table("Growth, over the lengths that both measured", growth);
    document.list("Regressions", comparison.regressions.clone());
    document.list("Not settled", comparison.unsettled.clone());
    document.blocks.push(Block::Strong(match fail_above {
        Some(share) => format!(
            "Verdict at a threshold of {}%: {}.",
            (share * 1e4).round() / 100.0,
            comparison.verdict.name()
        ),
        None => "No verdict was asked for: add --fail-above 5% to make this a gate.".into(),
    }));
    document
}

fn memory(pairs: &[Pair]) -> Table {
    type Column = (&'static str, fn(&Cell) -> String);
    let columns: [Column; 5] = [
        ("peak", |cell| {
            cell.figure(&PROCESS_PEAK).map_or(cell.status.words().into(), |peak| peak.show())
        }),
        ("above weights", |cell| tables::above(cell, Basis::Weights)),
        ("above load", |cell| tables::above(cell, Basis::MemoryAfterLoad)),
        (LOADED.label, |cell| {
            or_absent(
                cell.show(&LOADED).filter(|_| cell.above_basis == Some(Basis::MemoryAfterLoad)),
                |it| it,
            )
        }),
        (DEVICE_PEAK.label, |cell| or_absent(cell.figure(&DEVICE_PEAK), |peak| peak.show())),
    ];
    let mut headers = vec![">tokens".to_owned(), "arm".into()];
    headers.extend(
        columns.iter().flat_map(|(name, _)| [format!(">old {name}"), format!(">new {name}")]),
    );
    headers.extend([">change".into(), "output".into()]);
    let rows = pairs.iter().map(|pair| {
        let key = &pair.old.key;
        let mut row = vec![key.prompt.clone().unwrap_or(count(key.tokens)), key.arm_label()];
        for (_, entry) in columns {
            row.extend([entry(pair.old), or_absent(pair.new, entry)]);
        }
        row.push(change(pair));
        row.push(or_absent(pair.output, |output| match output {
            Likeness::Same => "same".into(),
            Likeness::Tie => "tie".into(),
            _ => "CHANGED".into(),
        }));
        row
    });
    Table::new(&headers, rows).without_absent_columns()
}

fn change(pair: &Pair) -> String {
    if pair.different_work.is_some() {
        return "other work".into();
    }
    or_absent(pair.memory, |(from, to)| {
        let rise = to.median - from.median;
        format!("{} ({})", signed_size(rise), units::change(rise / from.median.max(1.0), 1))
    })
}

fn series(old: &Side, new: &Side) -> Vec<Series> {
    let mut all = Vec::new();
    for arm in &old.archive.manifest.plan.arms {
        for (age, side) in [("old", old), ("new", new)] {
            let cells =
                side.arm_like(arm).into_iter().flat_map(|index| side.summary.cells_of(index));
            let points = cells
                .filter_map(|cell| Some(plots::point(cell.length(), cell.figure(&PROCESS_PEAK)?)));
            let (label, colour) = (format!("{age}: {}", arm.label()), Some(all.len()));
            all.push(Series { label, colour, style: Style::Measured, points: points.collect() });
        }
    }
    all.retain(|series| !series.points.is_empty());
    all
}
