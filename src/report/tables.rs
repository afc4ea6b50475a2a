//! The tables of a sweep's report.

use super::cells::{Basis, Cell, Markers};
use super::document::{ABSENT, Table, or_absent};
use super::outputs::Likeness;
use super::stats::{Class, Spread};
use super::summary::{Figure, Summary};
use crate::archive::manifest::Manifest;
use crate::archive::sample::Status;
use crate::units::{count, percent, signed_size, size, size_like};

fn with_range(spread: Spread<u64>) -> String {
    let end = |bytes: u64| size_like(bytes as f64, spread.median as f64);
    format!("{} ({}–{})", size(spread.median), end(spread.min), end(spread.max))
}

fn peak(cell: &Cell) -> String {
    let status = cell.status.name();
    match (cell.process_peak_bytes, cell.predicted_bytes) {
        (Some(peak), _) if cell.status == Status::Ok => with_range(peak),
        (Some(peak), _) => format!("{status}: {}", with_range(peak)),
        (None, Some(bytes)) if cell.status == Status::NotAdmitted => {
            format!("{status} (predicted {})", size(bytes))
        }
        (None, _) => status.into(),
    }
}

pub fn above(cell: &Cell) -> String {
    let label = if cell.above_basis == Some(Basis::MemoryAfterLoad) { " over load" } else { "" };
    or_absent(cell.above_bytes, |above| format!("{}{label}", size(above.median)))
}

fn output(cell: &Cell) -> String {
    or_absent(cell.output.as_ref(), |output| {
        let word = match output.result {
            Likeness::Reference => "reference",
            Likeness::Same => "same",
            Likeness::Tie => "tie",
            Likeness::Differs => "DIFFERS",
            Likeness::NotCompared => "not compared",
        };
        output.logit_difference.map_or(word.into(), |difference| {
            format!("{word} (Δ {difference:.0e})").replace("0e0", "0")
        })
    })
}

fn markers(cell: &Cell) -> String {
    or_absent(cell.markers, |markers| {
        match markers {
            Markers::Attributed => "attributed",
            Markers::Unattributed => "UNATTRIBUTED",
            Markers::NotChecked => "not checked",
        }
        .into()
    })
}

fn tokens(cell: &Cell) -> String {
    match cell.counted_tokens.filter(|&counted| counted != cell.tokens) {
        Some(counted) => format!("{} (counted {})", count(cell.tokens), count(counted)),
        None => count(cell.tokens),
    }
}

pub fn memory(summary: &Summary) -> Table {
    let rows = summary.cells.iter().map(|cell| {
        vec![
            tokens(cell),
            cell.arm.into(),
            peak(cell),
            or_absent(cell.allocator_peak_bytes, |peak| size(peak.median)),
            above(cell),
            or_absent(cell.reduction, |share| percent(share, 1)),
            output(cell),
            markers(cell),
        ]
    });
    let headers = [
        ">tokens",
        "arm",
        ">process peak (range)",
        ">allocator peak",
        ">above weights",
        ">reduction",
        "output",
        "markers",
    ];
    Table::new(&headers, rows).without_absent_columns()
}

pub fn prompts(summary: &Summary) -> Table {
    let rows = summary.prompts.iter().map(|cell| {
        let hash = or_absent(cell.output_sha256, |hash| hash.chars().take(12).collect());
        vec![
            cell.prompt.unwrap_or_default().into(),
            tokens(cell),
            cell.arm.into(),
            cell.status.name().into(),
            hash,
            output(cell),
            markers(cell),
        ]
    });
    Table::new(&["prompt", ">tokens", "arm", "status", "output hash", "output", "markers"], rows)
}

pub fn growth(summary: &Summary) -> Table {
    let rows = summary.growth.iter().map(|growth| {
        let term = |value: f64, decimals: usize, name| {
            format!(" {} {:.decimals$}·{name}", if value < 0.0 { '−' } else { '+' }, value.abs())
        };
        let law = or_absent(growth.law, |law| {
            let square = if growth.class == Class::Quadratic {
                term(law.c, 2, "L²")
            } else {
                String::new()
            };
            format!("{}{}{square}", signed_size(law.a), term(law.b, 0, "L"))
        });
        vec![
            growth.arm.into(),
            if growth.figure == Figure::ProcessPeak { "process" } else { "allocator" }.into(),
            growth.class.name().into(),
            law,
            or_absent(growth.bytes_per_token, signed_size),
            or_absent(growth.quadratic_buffers, |buffers| format!("{buffers:.2}")),
        ]
    });
    Table::new(
        &[
            "arm",
            "peak",
            "class",
            "law, in bytes",
            ">a token, at the longest",
            ">[heads, L, L] buffers",
        ],
        rows,
    )
    .without_absent_columns()
}

pub fn details(manifest: &Manifest, summary: &Summary) -> Table {
    let rows = summary.cells.iter().filter(|cell| cell.samples > 0).map(|cell| {
        let builtin =
            manifest.plan.arms.iter().any(|arm| arm.name == cell.arm && arm.builtin().is_some());
        let predicted = cell.predicted_bytes.zip(cell.process_peak_bytes).filter(|_| builtin);
        let speed = cell
            .prefill_seconds
            .filter(|seconds| seconds.median > 0.0)
            .map(|seconds| cell.length() / seconds.median);
        vec![
            count(cell.tokens),
            cell.arm.into(),
            or_absent(cell.median_bytes(|it| it.loaded_bytes()), size),
            or_absent(cell.median_bytes(|it| it.phase("load")?.process_peak_bytes), size),
            or_absent(cell.median_bytes(|it| it.phase("prefill")?.allocator_cache_bytes), size),
            or_absent(cell.peak_block, |block| format!("layer {}, {}", block.layer, block.kind)),
            or_absent(predicted, |(predicted, peak)| {
                let over = predicted as f64 - peak.median as f64;
                format!(
                    "{} ({}{})",
                    size(predicted),
                    if over < 0.0 { "" } else { "+" },
                    signed_size(over)
                )
            }),
            or_absent(speed, |speed| {
                let figure = if speed < 100.0 {
                    format!("{speed:.1}")
                } else {
                    count(speed.round() as usize)
                };
                if cell.host_busy { format!("{figure} (no claim: busy host)") } else { figure }
            }),
        ]
    });
    let headers = [
        ">tokens",
        "arm",
        ">after load",
        ">peak in load",
        ">buffer cache after prefill",
        "peak held by",
        ">predicted (against measured)",
        ">tokens/s",
    ];
    let rows = rows.filter(|row| row[2..].iter().any(|it| it != ABSENT));
    Table::new(&headers, rows).without_absent_columns()
}

pub fn not_measured(summary: &Summary) -> Vec<String> {
    summary.all_cells().filter(|cell| cell.status != Status::Ok).map(Cell::explained).collect()
}
