//! The sentences that open a report.

use super::cells::{Cell, Markers};
use super::outputs::Likeness;
use crate::archive::manifest::Manifest;
use crate::units::{count, percent, size};

pub fn of(manifest: &Manifest, cells: &[Cell]) -> String {
    let synthetic = manifest.model.as_ref().is_some_and(|model| model.synthetic);
    match memory(cells, manifest.plan.arms.len()) {
        Some(memory) => format!(
            "{memory}{}. {}, and {}.",
            if synthetic { ", on synthetic weights" } else { "" },
            outputs(cells),
            markers(cells)
        ),
        None => "No cell was measured, so this sweep shows nothing about memory.".into(),
    }
}

/// At the longest length where the most can be compared.
fn memory(cells: &[Cell], arms: usize) -> Option<String> {
    let lengths = cells.chunks(arms).filter(|cells| cells[0].prompt.is_none()).map(|cells| {
        let peaks = cells.iter().filter_map(|cell| Some((cell, cell.process_peak_bytes?)));
        peaks.collect::<Vec<_>>()
    });
    let measured = lengths.max_by_key(|peaks| {
        (peaks.len().min(2), peaks.first().is_some_and(|(first, _)| first.arm == cells[0].arm))
    })?;
    let ((first, from), others) = measured.split_first()?;
    let opening = format!("At {} tokens, peak memory", count(first.tokens));
    if others.is_empty() {
        return Some(format!("{opening} was {} ({})", size(from.median), first.arm));
    }
    let (mut moves, mut last_verb) = (Vec::new(), "");
    // More than two would make a list of the sentence, so the table has the rest.
    let lowest = others.iter().min_by_key(|(_, peak)| peak.median)?;
    let (named, among) = match others.len() {
        ..=2 => (others, String::new()),
        count => (std::slice::from_ref(lowest), format!(", the lowest of {count} other arms")),
    };
    for (cell, to) in named {
        let change = to.median as f64 - from.median as f64;
        let (verb, how) = match change {
            _ if change.abs() <= from.noise().max(to.noise()) => {
                ("went", "within the noise".into())
            }
            ..0.0 => ("fell", format!("{} less", share_of(change, from.median))),
            _ => ("rose", format!("{} more", share_of(change, from.median))),
        };
        let lead = match last_verb {
            "" => format!("{verb} from {} ({}) ", size(from.median), first.arm),
            _ if verb == last_verb => String::new(),
            _ => format!("{verb} "),
        };
        moves.push(format!("{lead}to {} ({}, {how})", size(to.median), cell.arm));
        last_verb = verb;
    }
    Some(format!("{opening} {}{among}", moves.join(" and ")))
}

/// In whole percent, or down to its first digit, so that a real change never reads as 0%.
fn share_of(change: f64, bytes: u64) -> String {
    let share = change.abs() / bytes as f64;
    percent(share, (-(100.0 * share).log10()).ceil() as usize)
}

fn outputs(cells: &[Cell]) -> String {
    let tally = |likeness| {
        cells
            .iter()
            .filter(|cell| cell.output.as_ref().is_some_and(|it| it.result == likeness))
            .count()
    };
    let partly = if tally(Likeness::NotCompared) > 0 { " where they were compared" } else { "" };
    match [Likeness::Differs, Likeness::Tie, Likeness::Same].map(tally) {
        [0, 0, 0] => "No outputs were compared".into(),
        [0, 0, _] => format!("The outputs matched{partly}"),
        [0, ties, _] => {
            format!("The outputs matched{partly}, but for a tie in {}", cell_count(ties))
        }
        [differing, ..] => format!("The outputs differed in {}", cell_count(differing)),
    }
}

fn markers(cells: &[Cell]) -> String {
    let tally = |markers| cells.iter().filter(|cell| cell.markers == Some(markers)).count();
    match [Markers::Unattributed, Markers::NotChecked, Markers::Attributed].map(tally) {
        [0, 0, _] => "every measured sample was attributed by its markers".into(),
        [0, _, 0] => "no markers were checked".into(),
        [0, unchecked, _] => format!("markers were not checked in {}", cell_count(unchecked)),
        [unattributed, ..] => format!("samples were unattributed in {}", cell_count(unattributed)),
    }
}

fn cell_count(cells: usize) -> String {
    format!("{cells} {}", if cells == 1 { "cell" } else { "cells" })
}
