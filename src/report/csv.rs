//! `summary.csv`: one row a cell.

use anyhow::Result;
use serde_json::Value;

use super::summary::Summary;

/// Paths into a cell of `summary.json`. A column is named after its path.
const COLUMNS: &str = "arm tokens prompt status samples counted_tokens weights_bytes predicted_bytes \
    process_peak_bytes/median process_peak_bytes/min process_peak_bytes/max \
    allocator_peak_bytes/median allocator_peak_bytes/min allocator_peak_bytes/max \
    above_bytes/median above_basis reduction \
    prefill_seconds/median prefill_seconds/min prefill_seconds/max \
    peak_is_sampled_sum host_busy output/result output_sha256 markers reason";

pub fn render(summary: &Summary) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(
        COLUMNS.split(' ').map(|path| path.replace('/', "_")).chain(["synthetic_weights".into()]),
    )?;
    for cell in summary.all_cells() {
        let cell = serde_json::to_value(cell)?;
        let fields = COLUMNS.split(' ').map(|path| field(cell.pointer(&format!("/{path}"))));
        writer.write_record(fields.chain([summary.synthetic_weights.to_string()]))?;
    }
    let text = String::from_utf8(writer.into_inner()?)?;
    // Excel takes a file for UTF-8 only if it starts with a byte order mark.
    Ok(if text.is_ascii() { text } else { format!("\u{feff}{text}") })
}

fn field(value: Option<&Value>) -> String {
    match value {
        None | Some(Value::Null) => String::new(),
        // A spreadsheet would run it as a formula.
        Some(Value::String(text)) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
            format!("'{text}")
        }
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
    }
}
