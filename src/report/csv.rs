//! `summary.csv`: one row a cell.

use anyhow::Result;
use itertools::Itertools;
use serde_json::Value;

use super::document::one_line;
use crate::analysis::{Summary, figures};

pub const FILE: &str = "summary.csv";

/// Paths into a cell of `summary.json`. A column is named after its path. These keep their places,
/// and the columns of any other figure follow them.
const FIRST_COLUMNS: &str = "arm tokens prompt status samples counted_tokens weights_bytes predicted_bytes \
    process_peak_bytes/median process_peak_bytes/min process_peak_bytes/max \
    allocator_peak_bytes/median allocator_peak_bytes/min allocator_peak_bytes/max \
    above_bytes/median above_basis reduction \
    prefill_seconds/median prefill_seconds/min prefill_seconds/max \
    peak_is_sampled_sum host_busy output/result output_sha256 markers reason synthetic_weights \
    parameters retention/class retention/bytes_per_request";

fn paths() -> Vec<String> {
    let medians = figures::ALL.iter().map(|figure| format!("{}/median", figure.key));
    FIRST_COLUMNS.split(' ').map(String::from).chain(medians).unique().collect()
}

/// The cells of a `summary.json`.
fn rows(summary: &Value) -> Vec<Value> {
    let cells =
        ["cells", "prompts"].into_iter().filter_map(|key| summary[key].as_array()).flatten();
    let mut rows: Vec<_> = cells.filter(|cell| cell.is_object()).cloned().collect();
    rows.iter_mut()
        .for_each(|cell| cell["synthetic_weights"] = summary["synthetic_weights"].clone());
    rows
}

pub fn render(summary: &Summary) -> Result<String> {
    let paths = paths();
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(paths.iter().map(|path| path.replace('/', "_")))?;
    for cell in rows(&serde_json::to_value(summary)?) {
        writer.write_record(paths.iter().map(|path| field(&cell, path)))?;
    }
    let text = String::from_utf8(writer.into_inner()?)?;
    // Excel takes a file for UTF-8 only if it starts with a byte order mark.
    Ok(if text.is_ascii() { text } else { format!("\u{feff}{text}") })
}

fn field(cell: &Value, path: &str) -> String {
    match cell.pointer(&format!("/{path}")) {
        None | Some(Value::Null) => String::new(),
        Some(Value::Object(fields)) if fields.is_empty() => String::new(),
        Some(Value::String(text)) => {
            let text = one_line(text);
            // A spreadsheet would run it as a formula.
            if text.trim_start().starts_with(['=', '+', '-', '@']) {
                format!("'{text}")
            } else {
                text
            }
        }
        Some(other) => one_line(&other.to_string()),
    }
}
