//! Figures against the prompt's length.

use super::{Plots, chart_of, point};
use crate::analysis::cells::{Basis, Cell};
use crate::analysis::figures::{ABOVE, Figure, PROCESS_PEAK, Unit};
use crate::archive::sample::Status;
use crate::report::chart::axis::Scale;
use crate::report::chart::{Chart, Point, Series, Style};
use crate::util::units::size;

/// The second is for a sweep that has arms of both bases, since they are not alike.
pub const ABOVE_FILES: [&str; 2] = ["above-weights.svg", "above-load.svg"];
const PREDICTED: &str = "predicted, not measured";

impl Plots<'_> {
    /// A series for each arm, of the cells that `include` takes.
    fn measured(&self, figure: &Figure, include: impl Fn(&Cell) -> bool) -> Vec<Series> {
        let mut all = Vec::new();
        for (index, arm) in self.manifest.plan.arms.iter().enumerate() {
            let cells = || self.summary.cells_of(index).filter(|cell| include(cell));
            let points: Vec<_> = cells()
                .filter_map(|cell| Some(point(cell.length(), cell.figure(figure)?)))
                .collect();
            let no_claim =
                figure.unit == Unit::TokensPerSecond && cells().any(|cell| cell.host_busy);
            let label = arm.label() + if no_claim { " (no claim: the host was busy)" } else { "" };
            if !points.is_empty() {
                all.push(Series { label, colour: Some(index), style: Style::Measured, points });
            }
        }
        all
    }

    /// Each arm's dry runs at every length, or else what admission expected of the cells that it
    /// refused. `floor` is taken off every figure.
    fn predicted(&self, floor: f64, include: impl Fn(usize) -> bool) -> Vec<Series> {
        let mut all = Vec::new();
        for (index, facts) in
            self.manifest.arms.iter().enumerate().filter(|(index, _)| include(*index))
        {
            let bytes = |cell: &Cell| {
                let refused = cell.predicted_bytes.filter(|_| cell.status == Status::NotAdmitted);
                refused.or(facts.estimated_bytes.get(cell.case).copied())
            };
            let cells = self.summary.cells_of(index);
            let points: Vec<_> = cells
                .filter_map(|cell| Some(Point::at(cell.length(), bytes(cell)? as f64 - floor)))
                .collect();
            if !points.is_empty() {
                all.push(Series {
                    label: String::new(),
                    colour: Some(index),
                    style: Style::Predicted,
                    points,
                });
            }
        }
        all
    }

    fn is_refused(&self, arm_index: usize) -> bool {
        self.summary.cells_of(arm_index).any(|cell| cell.status == Status::NotAdmitted)
    }

    pub(super) fn peak(&self) -> Chart {
        let predicted = self.predicted(0.0, |index| self.is_refused(index));
        let measured = self.measured(&PROCESS_PEAK, |_| true);
        let (highest_measured, highest_predicted) = (highest(&measured), highest(&predicted));
        let mut series = with_predictions(measured, predicted);
        let weights = self
            .manifest
            .shape()
            .filter(|_| crate::analysis::setting::uses_the_weights(self.manifest));
        series.extend(weights.map(|it| {
            Series::level(
                format!("weights, {}", size(it.weights_bytes)),
                2,
                it.weights_bytes as f64,
            )
        }));
        let budget = self.manifest.budget_bytes;
        series.push(if budget as f64 / 2.0 <= highest_measured.max(highest_predicted) {
            Series::level(format!("budget, {}", size(budget)), 14, budget as f64)
        } else {
            Series::key(&format!("budget, {} (above the plot)", size(budget)), Style::Level(14))
        });
        let mut chart = chart_of(&PROCESS_PEAK, "peak.svg", series);
        // A prediction far above everything else would flatten what was measured.
        if highest_predicted > 3.0 * highest_measured {
            chart.scale = Scale::Log;
            chart.title += ", log-log";
        }
        chart
    }

    pub(super) fn above(&self) -> Vec<Chart> {
        let mut charts = Vec::new();
        for basis in [Basis::Weights, Basis::MemoryAfterLoad] {
            let on_log_scale =
                |cell: &Cell| cell.figure(&ABOVE).is_some_and(|above| above.min > 0.0);
            let measured =
                self.measured(&ABOVE, |cell| cell.above_basis == Some(basis) && on_log_scale(cell));
            if measured.is_empty() {
                continue;
            }
            let weights = self.manifest.shape().map_or(0.0, |shape| shape.weights_bytes as f64);
            let arms = &self.manifest.plan.arms;
            let predicted = self.predicted(weights, |index| {
                basis == Basis::Weights && arms[index].loads_only_weights()
            });
            let room = self.manifest.budget_bytes as f64 - weights;
            let shows_budget = room > 0.0 && room < highest(&predicted);
            let mut series = with_predictions(measured, predicted);
            series.extend(
                shows_budget.then(|| Series::level("what the budget leaves".into(), 14, room)),
            );
            let title = format!("Peak {}, log-log", basis.words());
            charts.push(Chart {
                title,
                scale: Scale::Log,
                ..chart_of(&ABOVE, ABOVE_FILES[charts.len()], series)
            });
        }
        charts
    }

    pub(super) fn plain(&self, figure: &Figure) -> Option<Chart> {
        Some(chart_of(figure, figure.plot?, self.measured(figure, |_| true)))
    }
}

fn highest(series: &[Series]) -> f64 {
    series.iter().flat_map(|it| &it.points).map(|point| point.range.1).fold(0.0, f64::max)
}

/// The predictions are drawn first, so that a measured mark covers theirs.
fn with_predictions(measured: Vec<Series>, predicted: Vec<Series>) -> Vec<Series> {
    let key = (!predicted.is_empty()).then(|| Series::key(PREDICTED, Style::Predicted));
    predicted.into_iter().chain(measured).chain(key).collect()
}
