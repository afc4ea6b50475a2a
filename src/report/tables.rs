//! The tables of a sweep's report.

use super::document::{ABSENT, Table, or_absent};
use crate::analysis::Summary;
use crate::analysis::cells::{Basis, Cell, Markers};
use crate::analysis::figures::{self, ABOVE, Figure, PROCESS_PEAK, Placement, Unit, WORK_PEAK};
use crate::analysis::outputs::Likeness;
use crate::analysis::retention::RetentionClass;
use crate::analysis::stats::Spread;
use crate::archive::key;
use crate::archive::plan::Class;
use crate::archive::sample::Status;
use crate::archive::stored_name;
use crate::util::law::Law;
use crate::util::units::{self, count, listed, percent, signed_size, size, size_like};

fn placed(placement: Placement) -> impl Iterator<Item = &'static Figure> {
    figures::ALL
        .iter()
        .filter(move |figure| figure.placement == placement && figure.key != PROCESS_PEAK.key)
}

fn with_range(spread: Spread) -> String {
    let end = |bytes| size_like(bytes, spread.median);
    format!("{} ({}–{})", spread.show(), end(spread.min), end(spread.max))
}

fn peak(cell: &Cell) -> String {
    let status = cell.status.words();
    match (cell.figure(&PROCESS_PEAK), cell.predicted_bytes) {
        (Some(peak), _) if cell.status == Status::Ok => with_range(peak),
        (Some(peak), _) => format!("{status}: {}", with_range(peak)),
        (None, Some(bytes)) if cell.status == Status::NotAdmitted => {
            format!("{status} (predicted {})", size(bytes))
        }
        (None, _) => status.into(),
    }
}

pub fn above(cell: &Cell, basis: Basis) -> String {
    cell.show(&ABOVE).filter(|_| cell.above_basis == Some(basis)).unwrap_or(ABSENT.into())
}

fn against_baseline(cell: &Cell) -> String {
    match (cell.reduction, &cell.different_work) {
        (Some(reduction), _) => units::change(-reduction, 1),
        (None, Some(_)) => "other work".into(),
        (None, None) => ABSENT.into(),
    }
}

fn output(cell: &Cell) -> String {
    let Some(output) = &cell.output else { return ABSENT.into() };
    let word = match output.result {
        Likeness::Reference => "reference",
        Likeness::Same => "same",
        Likeness::Tie => "tie",
        Likeness::Differs => "DIFFERS",
        Likeness::NotCompared => "not compared",
    };
    match output.logit_difference {
        None => word.into(),
        Some(0.0) if output.result == Likeness::Same => "same tokens and logits".into(),
        Some(difference) if output.result == Likeness::Same => {
            format!("same tokens, logits within {}", plain(difference))
        }
        Some(difference) => format!("{word}, logits {} apart", plain(difference)),
    }
}

/// Rounded up to one digit: `0.9` or `0.00004`.
fn plain(difference: f64) -> String {
    let decimals = (-difference.log10().floor()).clamp(0.0, 12.0);
    let unit = 10f64.powf(-decimals);
    format!("{:.*}", decimals as usize, (difference / unit).ceil() * unit)
}

fn markers(cell: &Cell) -> String {
    let words = match cell.markers {
        Some(Markers::Attributed) => "attributed",
        Some(Markers::Unattributed) => "UNATTRIBUTED",
        Some(Markers::NotChecked) => "not checked",
        None => ABSENT,
    };
    words.into()
}

fn tokens(cell: &Cell) -> String {
    match cell.counted_tokens.filter(|&counted| counted != cell.key.tokens) {
        Some(counted) => format!("{} (counted {})", count(cell.key.tokens), count(counted)),
        None => count(cell.key.tokens),
    }
}

fn median(cell: &Cell, figure: &Figure) -> String {
    or_absent(cell.figure(figure), |spread| match figure.unit {
        Unit::TokensPerSecond if cell.host_busy => {
            format!("{} (no claim: busy host)", spread.show())
        }
        _ => spread.show(),
    })
}

pub fn memory(summary: &Summary) -> Table {
    let mut headers = vec![">tokens".to_owned(), "arm".into(), ">process peak (range)".into()];
    headers.extend(placed(Placement::Memory).map(|figure| format!(">{}", figure.label)));
    headers.extend(
        [
            ">peak of the work",
            ">above weights",
            ">above load",
            ">peak against baseline",
            "output",
            "markers",
        ]
        .map(Into::into),
    );
    let is_apart = summary.cells.iter().any(|it| it.values(&WORK_PEAK) != it.values(&PROCESS_PEAK));
    let rows = summary.cells.iter().map(|cell| {
        let mut row = vec![tokens(cell), cell.key.arm_label(), peak(cell)];
        row.extend(placed(Placement::Memory).map(|figure| median(cell, figure)));
        row.push(cell.show(&WORK_PEAK).filter(|_| is_apart).unwrap_or(ABSENT.into()));
        row.extend([above(cell, Basis::Weights), above(cell, Basis::MemoryAfterLoad)]);
        row.extend([against_baseline(cell), output(cell), markers(cell)]);
        row
    });
    Table::new(&headers, rows).without_absent_columns()
}

pub fn details(summary: &Summary) -> Table {
    let mut headers = vec![">tokens".to_owned(), "arm".into()];
    headers.extend(placed(Placement::Details).map(|figure| format!(">{}", figure.label)));
    headers.extend(["peak held by", ">predicted (against measured)"].map(Into::into));
    let rows = summary.cells.iter().filter(|cell| cell.samples > 0).map(|cell| {
        let mut row = vec![count(cell.key.tokens), cell.key.arm_label()];
        row.extend(placed(Placement::Details).map(|figure| median(cell, figure)));
        row.push(or_absent(cell.peak_block, |block| match block.kind.as_str() {
            "head" => "the head".into(),
            kind => format!("layer {}, {kind}", block.layer),
        }));
        row.push(or_absent(cell.prediction_error(), |(predicted, error)| {
            format!(
                "{} ({}{})",
                size(predicted),
                if error < 0.0 { "" } else { "+" },
                signed_size(error)
            )
        }));
        row
    });
    let rows = rows.filter(|row| row[2..].iter().any(|it| it != ABSENT));
    Table::new(&headers, rows).without_absent_columns()
}

pub fn prompts(summary: &Summary) -> Table {
    let rows = summary.prompts.iter().map(|cell| {
        vec![
            cell.key.prompt.clone().unwrap_or_default(),
            tokens(cell),
            cell.key.arm_label(),
            cell.status.words().into(),
            or_absent(cell.output_sha256, |hash| hash.chars().take(12).collect()),
            output(cell),
            markers(cell),
        ]
    });
    Table::new(&["prompt", ">tokens", "arm", "status", "output hash", "output", "markers"], rows)
}

pub fn formula(law: Law) -> String {
    let term = |value: f64, decimals: usize, name| {
        format!(" {} {:.decimals$}·{name}", if value < 0.0 { '−' } else { '+' }, value.abs())
    };
    let square = if law.c == 0.0 { String::new() } else { term(law.c, 2, "L²") };
    format!("{}{}{square}", signed_size(law.a), term(law.b, 0, "L"))
}

pub fn growth(summary: &Summary) -> Table {
    let rows = summary.growth.iter().map(|growth| {
        let further = listed(growth.further_lengths.iter().map(|&length| count(length)));
        vec![
            key::arm_label(growth.arm, growth.parameters),
            growth.figure_label.into(),
            match growth.class {
                Class::TooFewPoints if !further.is_empty() => {
                    format!("not settled: add {further} tokens")
                }
                Class::TooFewPoints => growth.class.words().into(),
                _ => growth.words(),
            },
            or_absent(growth.law, formula),
            or_absent(growth.between_tokens, |[from, to]| {
                format!("{} to {}", count(from), count(to))
            }),
            or_absent(growth.bytes_per_token, signed_size),
            or_absent(growth.quadratic_buffers, |buffers| format!("{buffers:.2}")),
        ]
    });
    let headers = [
        "arm",
        "figure",
        "class",
        "law, in bytes",
        ">holds for L from",
        ">a token, at the longest",
        ">[heads, L, L] buffers",
    ];
    Table::new(&headers, rows).without_absent_columns()
}

pub fn predictions(summary: &Summary) -> Table {
    let rows = summary.growth.iter().filter_map(|growth| {
        let predicted = growth.predicted?;
        Some(vec![
            key::arm_label(growth.arm, growth.parameters),
            growth.figure_label.into(),
            predicted.class.words().into(),
            formula(predicted.law),
            or_absent(predicted.largest_error_bytes, signed_size),
            or_absent(predicted.growth_error, |share| percent(share, 1)),
        ])
    });
    let headers = [
        "arm",
        "figure",
        "predicted class",
        "predicted law, in bytes",
        ">measured points are within",
        ">their rise is within",
    ];
    Table::new(&headers, rows).without_absent_columns()
}

pub fn retention(summary: &Summary) -> Table {
    let rows = summary.cells.iter().filter_map(|cell| {
        let kept = cell.retention.as_ref()?;
        let plateau = kept.plateau_bytes.zip(kept.plateau_rise_bytes);
        Some(vec![
            count(cell.key.tokens),
            cell.key.arm_label(),
            count(kept.requests),
            kept.requests_to_settle
                .map_or(stored_name(kept.class), |it| format!("not settled: send {}", count(it))),
            or_absent(
                (kept.class == RetentionClass::Growing).then_some(kept.bytes_per_request),
                signed_size,
            ),
            or_absent(kept.passes_budget_at_request, |request| count(request as usize)),
            or_absent(plateau, |(height, rise)| format!("{} (+{})", size(height), size(rise))),
            or_absent(kept.plateau_from_request, count),
        ])
    });
    let headers = [
        ">tokens",
        "arm",
        ">requests answered",
        "class",
        ">kept a request",
        ">passes the budget at request",
        ">plateau",
        ">reached at request",
    ];
    Table::new(&headers, rows).without_absent_columns()
}

pub fn parameters(summary: &Summary) -> Vec<String> {
    let fastest = summary.fastest_settings.iter().map(|setting| setting.sentence());
    fastest.chain(summary.request_costs.iter().map(|cost| cost.sentence())).collect()
}
