//! The rest of a report's first screen: a row for each arm, and what the sweep did not show.

use super::document::{ABSENT, Block, Table, or_absent};
use crate::analysis::Summary;
use crate::analysis::cells::Cell;
use crate::analysis::figures::{ABOVE, DEVICE_PEAK, Figure, PROCESS_PEAK, WORK_PEAK};
use crate::archive::manifest::Manifest;
use crate::archive::plan::Class;
use crate::archive::sample::Status;
use crate::util::units::{count, listed};

const MOST_COLUMNS: usize = 5;
const MOST_GAPS: usize = 4;

/// The figure that tells the arms apart best, of those that all measured cells have alike.
pub fn main_figure(summary: &Summary) -> (&'static Figure, String) {
    let measured: Vec<_> = summary.cells.iter().filter(|cell| cell.samples > 0).collect();
    let basis = measured.first().and_then(|cell| cell.above_basis);
    if !measured.is_empty() && measured.iter().all(|cell| cell.figure(&DEVICE_PEAK).is_some()) {
        return (&DEVICE_PEAK, DEVICE_PEAK.label.into());
    }
    match basis.filter(|_| measured.iter().all(|cell| cell.above_basis == basis)) {
        Some(basis) => (&ABOVE, format!("peak {}", basis.words())),
        None if measured
            .iter()
            .all(|cell| cell.values(&WORK_PEAK) == cell.values(&PROCESS_PEAK)) =>
        {
            (&WORK_PEAK, PROCESS_PEAK.label.into())
        }
        None => (&WORK_PEAK, WORK_PEAK.label.into()),
    }
}

pub fn blocks(manifest: &Manifest, summary: &Summary) -> Vec<Block> {
    let mut blocks: Vec<_> = table(manifest, summary).map(Block::Table).into_iter().collect();
    blocks.push(Block::Note(format!("Not shown: {}.", gaps(manifest, summary).join("; "))));
    blocks
}

/// `None` if no cell was measured.
pub fn table(manifest: &Manifest, summary: &Summary) -> Option<Table> {
    summary.cells.iter().find(|cell| cell.samples > 0)?;
    let (figure, label) = main_figure(summary);
    let lengths: Vec<_> = summary.cells_of(0).map(|cell| cell.key.tokens).collect();
    let mut shown: Vec<_> = (0..MOST_COLUMNS)
        .map(|column| lengths[column * (lengths.len() - 1) / (MOST_COLUMNS - 1)])
        .collect();
    shown.dedup();
    let mut headers = vec![format!("{label}, by tokens")];
    headers.extend(shown.iter().map(|&tokens| format!(">{}", count(tokens))));
    headers.extend(["growth".into(), "longest prompt in the budget".into()]);

    let entry = |cell: &Cell| match cell.status {
        Status::Ok => cell.show(figure).unwrap_or(ABSENT.into()),
        _ => cell.status.words().into(),
    };
    let rows = manifest.plan.arms.iter().enumerate().map(|(index, arm)| {
        let mut row = vec![arm.label()];
        row.extend(
            summary.cells_of(index).filter(|cell| shown.contains(&cell.key.tokens)).map(entry),
        );
        row.push(or_absent(summary.growth_of(index, figure), |growth| growth.words()));
        row.push(or_absent(summary.longest_prompts[index].words(), |words| words));
        row
    });
    Some(Table::new(&headers, rows))
}

fn gaps(manifest: &Manifest, summary: &Summary) -> Vec<String> {
    let mut gaps = Vec::new();
    for (index, arm) in manifest.plan.arms.iter().enumerate() {
        let missing: Vec<_> =
            summary.cells_of(index).filter(|cell| cell.status != Status::Ok).collect();
        if let Some(first) = missing.first() {
            let others = if missing.len() > 1 {
                format!(" and {} more", missing.len() - 1)
            } else {
                String::new()
            };
            gaps.push(format!("{}{others} ({})", first.key, first.status.words()));
        }
        let unsettled = summary
            .growth_of(index, main_figure(summary).0)
            .filter(|it| it.class == Class::TooFewPoints);
        if let Some(growth) =
            unsettled.filter(|it| manifest.plan.tokens.len() > 1 && !it.further_lengths.is_empty())
        {
            let lengths = listed(growth.further_lengths.iter().map(|&length| count(length)));
            gaps.push(format!(
                "the measured growth of {}, which {lengths} tokens would settle",
                arm.label()
            ));
        }
    }
    if gaps.len() > MOST_GAPS {
        gaps.truncate(MOST_GAPS);
        gaps.push("more of the same, listed below".into());
    }
    if manifest.plan.tokens.len() == 1 {
        gaps.push("growth with the prompt, which takes three lengths".into());
    }
    if manifest.plan.reps == 1 {
        gaps.push("how much the figures vary, with one sample a cell".into());
    }
    if summary.synthetic_weights {
        gaps.push("pretrained weights".into());
    }
    gaps.push("any other device".into());
    gaps
}
