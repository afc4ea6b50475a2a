//! What each of a report's charts shows.

use super::cells::{Basis, Cell};
use super::chart::axis::{Scale, Unit};
use super::chart::{Chart, Point, Series, Style};
use super::stats::Spread;
use super::summary::Summary;
use crate::archive::manifest::Manifest;
use crate::archive::sample::Status;
use crate::units::{count, size};

const TOKENS: &str = "prompt tokens";

pub fn all(manifest: &Manifest, summary: &Summary) -> Vec<Chart> {
    let plots = Plots { manifest, summary };
    let mut charts = vec![plots.peak(), plots.above(), plots.timeline(), plots.speed()];
    charts.retain(Chart::has_data);
    charts.iter_mut().for_each(|chart| label_synthetic(chart, summary.synthetic_weights));
    charts
}

pub fn label_synthetic(chart: &mut Chart, synthetic: bool) {
    if synthetic {
        chart.title += " (synthetic weights)";
    }
}

pub fn peak_chart(series: Vec<Series>) -> Chart {
    Chart {
        file: "peak.svg",
        title: "Process peak memory".into(),
        x_label: TOKENS,
        y_unit: Unit::Bytes,
        scale: Scale::Linear,
        series,
    }
}

pub fn bytes_point(cell: &Cell, spread: Option<Spread<u64>>) -> Option<Point> {
    spread.map(|it| Point {
        x: cell.length(),
        y: it.median as f64,
        range: (it.min as f64, it.max as f64),
    })
}

/// A row of the legend with nothing to draw.
fn key(label: &str, style: Style) -> Series {
    Series { label: label.into(), colour: None, style, points: Vec::new() }
}

struct Plots<'a> {
    manifest: &'a Manifest,
    summary: &'a Summary<'a>,
}

impl Plots<'_> {
    fn arms(&self) -> impl Iterator<Item = (Option<usize>, &str)> {
        self.manifest
            .plan
            .arms
            .iter()
            .enumerate()
            .map(|(index, arm)| (Some(index), arm.name.as_str()))
    }

    /// A series for each arm that has the figure. `note` may qualify the arm's name.
    fn measured(
        &self,
        point: impl Fn(&Cell) -> Option<Point>,
        note: impl Fn(&Cell) -> Option<&'static str>,
    ) -> Vec<Series> {
        let series = self.arms().map(|(colour, arm)| {
            let label = self
                .summary
                .cells_of(arm)
                .find_map(&note)
                .map_or(arm.into(), |note| format!("{arm} ({note})"));
            Series {
                label,
                colour,
                style: Style::Measured,
                points: self.summary.cells_of(arm).filter_map(&point).collect(),
            }
        });
        series.filter(|series| !series.points.is_empty()).collect()
    }

    fn peak(&self) -> Chart {
        let mut series = Vec::new();
        for (colour, arm) in self.arms() {
            let refused =
                self.summary.cells_of(arm).filter(|cell| cell.status == Status::NotAdmitted);
            let predicted: Vec<_> = refused
                .filter_map(|cell| Some(Point::at(cell.length(), cell.predicted_bytes? as f64)))
                .collect();
            if !predicted.is_empty() {
                let last = self
                    .summary
                    .cells_of(arm)
                    .rev()
                    .find_map(|cell| bytes_point(cell, cell.process_peak_bytes));
                let points = last.into_iter().chain(predicted).collect();
                series.push(Series {
                    label: format!("{arm}: predicted, not measured"),
                    colour,
                    style: Style::Predicted,
                    points,
                });
            }
        }
        let has_predictions = !series.is_empty();
        // Drawn last, so that a measured mark covers the start of its prediction.
        series.extend(self.measured(|cell| bytes_point(cell, cell.process_peak_bytes), |_| None));

        let level = |label: String, dash, bytes: u64| Series {
            points: vec![Point::at(0.0, bytes as f64)],
            ..key(&label, Style::Level(dash))
        };
        let weights = self.manifest.shape().map(|shape| shape.weights_bytes);
        series.extend(weights.map(|bytes| level(format!("weights, {}", size(bytes)), 2, bytes)));
        let budget = self.manifest.budget_bytes;
        let highest = self
            .summary
            .cells
            .iter()
            .filter_map(|cell| cell.process_peak_bytes)
            .map(|it| it.max)
            .max();
        series.push(match has_predictions || budget / 2 <= highest.unwrap_or(budget) {
            true => level(format!("budget, {}", size(budget)), 14, budget),
            false => key(&format!("budget, {} (above the plot)", size(budget)), Style::Level(14)),
        });
        peak_chart(series)
    }

    fn above(&self) -> Chart {
        let point = |cell: &Cell| bytes_point(cell, cell.above_bytes.filter(|above| above.min > 0));
        let note = |cell: &Cell| {
            (cell.above_basis == Some(Basis::MemoryAfterLoad))
                .then_some("above its memory after load")
        };
        let title = "Above the weights, log-log".into();
        Chart {
            file: "above-weights.svg",
            title,
            scale: Scale::Log,
            ..peak_chart(self.measured(point, note))
        }
    }

    fn speed(&self) -> Chart {
        let point = |cell: &Cell| {
            let (seconds, x) =
                (cell.prefill_seconds.filter(|seconds| seconds.min > 0.0)?, cell.length());
            Some(Point { x, y: x / seconds.median, range: (x / seconds.max, x / seconds.min) })
        };
        let series =
            self.measured(point, |cell| cell.host_busy.then_some("no claim: the host was busy"));
        Chart {
            file: "speed.svg",
            title: "Prefill, tokens a second".into(),
            y_unit: Unit::Number,
            ..peak_chart(series)
        }
    }

    fn timeline(&self) -> Chart {
        let (mut series, mut keys) = (Vec::new(), Vec::new());
        for (colour, arm) in self.arms() {
            let longest = self
                .summary
                .cells_of(arm)
                .rev()
                .find_map(|cell| Some((cell.tokens, cell.good.first()?.run.as_ref()?)));
            let Some((tokens, run)) = longest else { continue };
            let points: Vec<_> = run
                .timeline
                .iter()
                .map(|&(ms, bytes)| Point::at(ms as f64 / 1000.0, bytes as f64))
                .collect();
            let mut events = Vec::new();
            for (shape, phase) in ["load", "prefill"].into_iter().enumerate() {
                let end = run
                    .phase_ends
                    .iter()
                    .find(|(name, _)| name == phase)
                    .map(|(_, ms)| *ms as f64 / 1000.0);
                let nearest = end.and_then(|end| {
                    points.iter().min_by(|a, b| (a.x - end).abs().total_cmp(&(b.x - end).abs()))
                });
                if let Some(&point) = nearest {
                    events.push(Series {
                        colour,
                        points: vec![point],
                        ..key("", Style::Events(shape))
                    });
                    keys.push((shape, phase));
                }
            }
            series.push(Series {
                label: format!("{arm}, {} tokens", count(tokens)),
                colour,
                style: Style::Trace,
                points,
            });
            series.append(&mut events);
        }
        keys.sort_unstable();
        keys.dedup();
        series.extend(
            keys.into_iter()
                .map(|(shape, phase)| key(&format!("end of {phase}"), Style::Events(shape))),
        );
        Chart {
            file: "timeline.svg",
            title: "Memory over time, as sampled".into(),
            x_label: "seconds",
            ..peak_chart(series)
        }
    }
}
