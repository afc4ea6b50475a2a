//! Memory within one process: by the clock, and by the request.

use super::{Plots, chart_of};
use crate::analysis::figures::PROCESS_PEAK;
use crate::report::chart::{Chart, Point, Series, Style};
use crate::util::units;

pub const REQUESTS_FILE: &str = "requests.svg";
const PHASES: [&str; 2] = ["load", "prefill"];

impl Plots<'_> {
    /// Of one length: the longest at which the most arms were measured.
    pub(super) fn timeline(&self) -> Chart {
        let rows = self.summary.cells.chunk_by(|a, b| a.case == b.case);
        let row = rows
            .max_by_key(|row| row.iter().filter(|cell| cell.samples > 0).count())
            .unwrap_or_default();
        let (mut series, mut marked) = (Vec::new(), [false; PHASES.len()]);
        for cell in row {
            let Some(run) = cell.runs().next() else { continue };
            let points: Vec<_> = run
                .timeline
                .iter()
                .map(|&(ms, bytes)| Point::at(ms as f64 / 1000.0, bytes as f64))
                .collect();
            let colour = Some(cell.arm_index);
            series.push(Series {
                label: cell.key.arm_label(),
                colour,
                style: Style::Trace,
                points: points.clone(),
            });
            for (shape, phase) in PHASES.into_iter().enumerate() {
                let Some((_, ms)) = run.phase_ends.iter().find(|(name, _)| name == phase) else {
                    continue;
                };
                let distance = |point: &&Point| (point.x * 1000.0 - *ms as f64).abs() as u64;
                let nearest: Vec<_> =
                    points.iter().min_by_key(distance).copied().into_iter().collect();
                marked[shape] |= !nearest.is_empty();
                series.push(Series {
                    colour,
                    points: nearest,
                    ..Series::key("", Style::Events(shape))
                });
            }
        }
        for (shape, phase) in PHASES.into_iter().enumerate().filter(|(shape, _)| marked[*shape]) {
            series.push(Series::key(&format!("end of {phase}"), Style::Events(shape)));
        }
        let length = row.first().map_or(0, |cell| cell.key.tokens);
        Chart {
            title: format!("Over time, at {}", units::tokens(length)),
            x_label: "seconds".into(),
            ..chart_of(&PROCESS_PEAK, "timeline.svg", series)
        }
    }

    pub(super) fn requests(&self) -> Chart {
        let kept =
            self.summary.cells.iter().filter_map(|cell| Some((cell, cell.retention.as_ref()?)));
        let series = kept.enumerate().map(|(index, (cell, kept))| Series {
            label: cell.key.to_string(),
            colour: Some(index),
            style: Style::Trace,
            points: kept
                .points
                .iter()
                .map(|&(requests, bytes)| Point::at(requests, bytes))
                .collect(),
        });
        Chart {
            title: "Memory after each request".into(),
            x_label: "requests".into(),
            ..chart_of(&PROCESS_PEAK, REQUESTS_FILE, series.collect())
        }
    }
}
