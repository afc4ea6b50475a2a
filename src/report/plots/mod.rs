//! What each of a report's charts shows.

mod by_length;
mod by_parameter;
mod over_time;
pub mod predicted;

use super::chart::axis::{Scale, Unit};
use super::chart::{Chart, Point, Series};
use super::overview;
use crate::analysis::Summary;
use crate::analysis::figures::{self, ABOVE, DEVICE_PEAK, Figure};
use crate::analysis::stats::Spread;
use crate::archive::manifest::Manifest;

pub const TOKENS: &str = "prompt tokens";

struct Plots<'a> {
    manifest: &'a Manifest,
    summary: &'a Summary<'a>,
}

/// The one that tells most comes first.
pub fn all(manifest: &Manifest, summary: &Summary) -> Vec<Chart> {
    let plots = Plots { manifest, summary };
    let mut charts = vec![plots.peak()];
    charts.extend(plots.above());
    charts.extend(figures::ALL.iter().filter_map(|figure| plots.plain(figure)));
    charts.push(plots.requests());
    charts.extend(plots.parameters());
    charts.push(plots.timeline());
    charts.retain(Chart::has_data);

    let lead = match overview::main_figure(summary).0.key {
        _ if summary.cells.iter().any(|cell| cell.retention.is_some()) => {
            Some(over_time::REQUESTS_FILE)
        }
        key if key == ABOVE.key => Some(by_length::ABOVE_FILES[0]),
        key if key == DEVICE_PEAK.key => DEVICE_PEAK.plot,
        _ => None,
    };
    charts.sort_by_key(|chart| Some(chart.file.as_str()) != lead);
    charts.iter_mut().for_each(|chart| chart.label_synthetic(summary.synthetic_weights));
    charts
}

pub fn chart_of(figure: &Figure, file: &str, series: Vec<Series>) -> Chart {
    Chart {
        file: file.into(),
        title: format!("{}{}", figure.label[..1].to_uppercase(), &figure.label[1..]),
        x_label: TOKENS.into(),
        y_unit: if figure.unit == figures::Unit::Bytes { Unit::Bytes } else { Unit::Number },
        scale: Scale::Linear,
        series,
    }
}

pub fn point(x: f64, spread: Spread) -> Point {
    Point { x, y: spread.median, range: (spread.min, spread.max) }
}
