//! What each arm printed to show which code ran.

use crate::analysis::Summary;
use crate::analysis::warnings::REMARK;
use crate::archive::manifest::Manifest;
use crate::archive::protocol::Line;
use crate::util::units::{count, counted};

/// Later arms and markers are in the logs.
const MOST_ARMS: usize = 4;
const MOST_MARKERS: usize = 4;

/// For each arm, those of its longest measured prompt, or else the patterns that its output matched.
pub fn lines(manifest: &Manifest, summary: &Summary) -> Vec<String> {
    let of_arm = |index: usize| {
        let cell = summary.cells_of(index).rfind(|it| it.samples > 0)?;
        let mut texts: Vec<_> =
            cell.first()?.markers.iter().filter_map(text).take(MOST_MARKERS).collect();
        if texts.is_empty() {
            texts.extend(cell.arm.require.iter().map(|it| format!("its output matched /{it}/")));
        }
        texts.extend(cell.arm.forbid.iter().map(|it| format!("nothing matched /{it}/")));
        (!texts.is_empty()).then(|| format!("{}: {}", cell.key, texts.join("; ")))
    };
    (0..manifest.plan.arms.len()).filter_map(of_arm).take(MOST_ARMS).collect()
}

fn text(marker: &Line) -> Option<String> {
    match marker {
        Line::Marker { text } if !text.starts_with(REMARK) => Some(format!("\"{text}\"")),
        Line::Scan(scan) if scan.blocks > 0 => Some(format!(
            "{} ran as {} of up to {} tokens",
            counted(scan.scans, "scan"),
            counted(scan.blocks, "block"),
            count(scan.block_length)
        )),
        _ => None,
    }
}
