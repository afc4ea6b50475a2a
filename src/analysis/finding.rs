//! The sentences that open a report.

use super::cells::{Cell, Markers};
use super::figures::{ABOVE, DEVICE_PEAK, Figure, PROCESS_PEAK, WORK_PEAK};
use super::retention::RetentionClass;
use super::{Summary, output_check};
use crate::archive::manifest::Manifest;
use crate::util::units::{self, count, counted, listed, signed_size, size};

/// More would make a list of a sentence, so the table has the rest.
const MOST_NAMED: usize = 2;

pub fn of(manifest: &Manifest, summary: &Summary) -> String {
    let Some((baseline, others)) = headline_cells(&summary.cells) else {
        return "No cell was measured, so this sweep shows nothing about memory.".into();
    };
    let lowest = others.iter().copied().min_by(|a, b| controlled(a).total_cmp(&controlled(b)));
    let named =
        if others.len() > MOST_NAMED { lowest.into_iter().collect() } else { others.clone() };
    let mut sentences = memory(baseline, &named, others.len());
    sentences.extend(longest_prompts(manifest, summary, baseline, &named));
    sentences.extend(retention(&summary.cells));
    sentences.push(format!("{}, and {}.", output_check::result(summary), markers(summary)));
    sentences.join(" ")
}

/// A cell and those that are compared with it, at the longest length where there are any.
pub fn headline_cells<'c, 'a>(cells: &'c [Cell<'a>]) -> Option<(&'c Cell<'a>, Vec<&'c Cell<'a>>)> {
    let mut candidates = Vec::new();
    for row in cells.chunk_by(|a, b| a.case == b.case) {
        for cell in row.iter().rev().filter(|cell| cell.figure(&WORK_PEAK).is_some()) {
            let against = |other: &&Cell| {
                other.baseline_index == Some(cell.arm_index) && other.reduction.is_some()
            };
            candidates.push((cell, row.iter().filter(against).collect::<Vec<_>>()));
        }
    }
    candidates.into_iter().max_by_key(|(_, others)| !others.is_empty())
}

fn controlled(cell: &Cell) -> f64 {
    cell.figure(&DEVICE_PEAK).or(cell.figure(&WORK_PEAK)).map_or(f64::INFINITY, |peak| peak.median)
}

/// First what the arms control, then the whole peak.
fn memory(baseline: &Cell, named: &[&Cell], others: usize) -> Vec<String> {
    let same_basis = named.iter().all(|cell| cell.above_basis == baseline.above_basis);
    let above = baseline
        .above_basis
        .filter(|_| same_basis)
        .map(|basis| format!("memory {}", basis.words()));
    let mut clauses = Vec::new();
    clauses.extend(moves("the GPU's peak", &DEVICE_PEAK, baseline, named));
    clauses.extend(above.and_then(|subject| moves(&subject, &ABOVE, baseline, named)));
    let is_whole = |cell: &Cell| cell.values(&WORK_PEAK) == cell.values(&PROCESS_PEAK);
    let whole = match clauses.is_empty() {
        _ if !is_whole(baseline) || !named.iter().all(|cell| is_whole(cell)) => {
            "the process's peak during the work"
        }
        true => "peak memory",
        false => "the whole process's peak memory",
    };
    clauses.extend(moves(whole, &WORK_PEAK, baseline, named));

    let among = if others > named.len() {
        format!(", the lowest of {others} other arms")
    } else {
        String::new()
    };
    let sentence = |(index, clause): (usize, String)| match index {
        0 => format!("At {}, {clause}{among}.", units::tokens(baseline.key.tokens)),
        _ => format!("{}{}.", clause[..1].to_uppercase(), &clause[1..]),
    };
    clauses.into_iter().enumerate().map(sentence).collect()
}

/// `subject fell from 9 MiB (a) to 3 MiB (b, 67% less)`. `None` unless every cell has the figure.
fn moves(subject: &str, figure: &Figure, baseline: &Cell, others: &[&Cell]) -> Option<String> {
    let from = baseline.figure(figure)?;
    let start = format!("{} ({})", baseline.show(figure)?, baseline.key.arm_label());
    if others.is_empty() {
        return Some(format!("{subject} was {start}"));
    }
    let (mut parts, mut last_verb) = (Vec::new(), "");
    for cell in others {
        let to = cell.figure(figure)?;
        let change = to.median - from.median;
        let (verb, how) = match change {
            _ if change.abs() <= from.noise().max(to.noise()) => {
                ("went", "within the noise".into())
            }
            ..0.0 => ("fell", units::change(change / from.median, 0)),
            _ if from.median < from.noise() => ("rose", format!("{} more", signed_size(change))),
            _ => ("rose", units::change(change / from.median, 0)),
        };
        let lead = match last_verb {
            "" => format!("{verb} from {start} "),
            _ if verb == last_verb => String::new(),
            _ => format!("{verb} "),
        };
        parts.push(format!("{lead}to {} ({}, {how})", to.show(), cell.key.arm_label()));
        last_verb = verb;
    }
    Some(format!("{subject} {}", parts.join(" and ")))
}

fn longest_prompts(
    manifest: &Manifest,
    summary: &Summary,
    baseline: &Cell,
    named: &[&Cell],
) -> Option<String> {
    let cells = || [baseline].into_iter().chain(named.iter().copied());
    let reaches = || cells().map(|cell| (cell, &summary.longest_prompts[cell.arm_index]));
    let differ = reaches().any(|(_, reach)| {
        reach.measured_tokens != summary.longest_prompts[baseline.arm_index].measured_tokens
    });
    if !differ && reaches().all(|(_, reach)| reach.predicted_tokens.is_none()) {
        return None;
    }
    let whole_context =
        manifest.context_tokens().filter(|_| reaches().all(|it| it.1.is_whole_context));
    if let Some(context) = whole_context {
        return Some(format!(
            "The model's whole context of {} is predicted to fit the budget of {} in any of these arms.",
            units::tokens(context),
            size(manifest.budget_bytes)
        ));
    }
    let parts = reaches().filter_map(|(cell, reach)| {
        Some(format!("{} for {}", reach.words()?, cell.key.arm_label()))
    });
    Some(format!(
        "In the budget of {}, the longest prompt that fits is, in tokens, {}.",
        size(manifest.budget_bytes),
        listed(parts)
    ))
}

/// Of the cell that keeps the most.
fn retention(cells: &[Cell]) -> Option<String> {
    let kept = cells.iter().filter_map(|cell| Some((cell, cell.retention.as_ref()?)));
    let (cell, kept) =
        kept.max_by_key(|(_, it)| (it.class, it.bytes_per_request as u64, it.plateau_rise_bytes))?;
    let over = format!("Over {}, the memory of {}", counted(kept.requests, "request"), cell.key);
    Some(match kept.class {
        RetentionClass::Flat => format!("{over} stayed flat."),
        RetentionClass::Plateau => format!(
            "{over} rose to a plateau of {} by request {}.",
            size(kept.plateau_bytes?),
            count(kept.plateau_from_request?)
        ),
        RetentionClass::NotSettled => format!(
            "{over} rose in steps, and has not stood still for long enough to show a plateau: {} would settle it.",
            counted(kept.requests_to_settle?, "request")
        ),
        RetentionClass::Growing => format!(
            "{over} kept growing, by {} a request, and would pass the budget at request {}. A cache that \
             takes more requests than these to fill looks the same.",
            signed_size(kept.bytes_per_request),
            count(kept.passes_budget_at_request? as usize)
        ),
    })
}

fn markers(summary: &Summary) -> String {
    let tally = |markers| summary.all_cells().filter(|cell| cell.markers == Some(markers)).count();
    match [Markers::Unattributed, Markers::NotChecked, Markers::Attributed].map(tally) {
        [0, 0, _] => "every measured sample was attributed by its markers".into(),
        [0, _, 0] => "no markers were checked".into(),
        [0, unchecked, _] => format!("markers were not checked in {}", counted(unchecked, "cell")),
        [unattributed, ..] => {
            format!("samples were unattributed in {}", counted(unattributed, "cell"))
        }
    }
}
