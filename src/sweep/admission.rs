//! Deciding, before a sample starts, whether it will fit.

use std::collections::BTreeMap;

use crate::archive::manifest::Manifest;
use crate::archive::plan::Slot;
use crate::archive::sample::{Sample, Status};
use crate::units::{self, MIB};

/// Growth below this says more about the runtime's noise than about the estimate.
const TELLING_GROWTH: f64 = (128 * MIB) as f64;

/// What one arm's samples have shown so far.
#[derive(Default)]
pub struct History {
    /// The highest peak at each length.
    peaks: BTreeMap<usize, u64>,
    loaded_bytes: Option<u64>,
    /// The shortest length that the watchdog ended, and how.
    stopped: Option<(usize, Status)>,
}

pub struct Decision {
    pub predicted_bytes: Option<u64>,
    pub refusal: Option<String>,
}

impl History {
    pub fn add(&mut self, sample: &Sample) {
        let (tokens, memory_cell) = (sample.slot.tokens, sample.slot.prompt.is_none());
        match (sample.status, sample.measured.process_peak_bytes) {
            (Status::Ok | Status::Unattributed, Some(peak)) if memory_cell => {
                self.peaks.entry(tokens).and_modify(|most| *most = peak.max(*most)).or_insert(peak);
                self.loaded_bytes = sample.measured.loaded_bytes();
            }
            (Status::OverBudget | Status::TimedOut, _) if memory_cell => {
                self.stopped.get_or_insert((tokens, sample.status));
            }
            _ => {}
        }
    }

    pub fn decide(&self, manifest: &Manifest, case: usize, arm: usize, slot: &Slot) -> Decision {
        let predicted_bytes = self.predict(manifest, case, arm, slot).map(|bytes| bytes as u64);
        let too_large = predicted_bytes
            .filter(|&bytes| manifest.plan.admission && bytes > manifest.budget_bytes);
        let refusal = match (self.stopped, too_large) {
            (Some((tokens, status)), _) if slot.tokens >= tokens => Some(format!(
                "this arm was already {} at {} tokens",
                status.name(),
                units::count(tokens)
            )),
            (_, Some(bytes)) => Some(format!(
                "predicted to need {}, over the budget of {}",
                units::size(bytes),
                units::size(manifest.budget_bytes)
            )),
            _ => None,
        };
        Decision { predicted_bytes, refusal }
    }

    fn predict(&self, manifest: &Manifest, case: usize, arm: usize, slot: &Slot) -> Option<f64> {
        let (estimates, weights) = (
            &manifest.arms[arm].estimated_bytes,
            manifest.shape().map(|shape| shape.weights_bytes),
        );
        let shorter = self.peaks.range(..slot.tokens);
        if let Some(&estimate) = estimates.get(case) {
            let estimate_at =
                |tokens| estimates.get(manifest.plan.tokens.binary_search(tokens).ok()?);
            let pairs: Vec<_> = shorter
                .filter_map(|(tokens, &peak)| Some((*estimate_at(tokens)? as f64, peak as f64)))
                .collect();
            return Some(correct(estimate as f64, &pairs, weights.unwrap_or(0) as f64));
        }
        // A real prompt needs no more than a longer cell that has already run.
        let longer = self.peaks.range(slot.tokens..).next().filter(|_| slot.prompt.is_some());
        let points: Vec<_> = shorter.map(|(&tokens, &peak)| (tokens as f64, peak as f64)).collect();
        let floor = self.loaded_bytes.or(weights).unwrap_or(0) as f64;
        longer
            .map(|(_, &peak)| peak as f64)
            .or_else(|| extrapolate(&points, floor, slot.tokens as f64))
    }
}

/// Continues from the last of the (estimated, measured) `pairs`, at the rate at which measurement
/// has followed the estimate.
fn correct(estimate: f64, pairs: &[(f64, f64)], weights: f64) -> f64 {
    let (before, last) = match *pairs {
        [] => return estimate,
        [last] => ((weights, weights), last),
        [.., before, last] => (before, last),
    };
    let telling = last.0 - before.0 > TELLING_GROWTH;
    let rate = if telling { (last.1 - before.1) / (last.0 - before.0) } else { 1.0 };
    // One cell can show that the estimate is too low, but it takes two to trust a lower rate.
    let rate = rate.max(if pairs.len() == 1 { 1.0 } else { 0.5 });
    last.1 + 1.02 * rate * (estimate - last.0).max(0.0)
}

/// From (tokens, peak) `points` alone. Growth is taken as quadratic until three say otherwise.
fn extrapolate(points: &[(f64, f64)], floor: f64, tokens: f64) -> Option<f64> {
    let purely_quadratic = |(x0, y0): (f64, f64), (x1, y1): (f64, f64)| {
        y1 + (y1 - y0).max(0.0) * (tokens * tokens - x1 * x1) / (x1 * x1 - x0 * x0)
    };
    Some(match *points {
        [] => return None,
        [only] => purely_quadratic((0.0, if floor < only.1 { floor } else { only.1 }), only),
        [first, second] => purely_quadratic(first, second),
        [.., (x0, y0), (x1, y1), (x2, y2)] => {
            // Newton's form of the parabola through them, never bending or sloping down.
            let (earlier, later) = ((y1 - y0) / (x1 - x0), (y2 - y1) / (x2 - x1));
            let curvature = ((later - earlier) / (x2 - x0)).max(0.0);
            y2 + (tokens - x2) * (later.max(0.0) + curvature * (tokens - x1))
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// GiB, from lablup/mlxcel pull request 2290.
    const PUBLISHED: [(f64, f64); 4] =
        [(1519.0, 20.9), (3019.0, 31.4), (4519.0, 48.5), (6019.0, 72.2)];

    #[test]
    fn the_published_quadratic_row_is_foreseen() {
        let from =
            |count: usize| extrapolate(&PUBLISHED[..count], 16.56, PUBLISHED[count].0).unwrap();
        assert!((from(3) / PUBLISHED[3].1 - 1.0).abs() < 0.02);
        assert!(from(2) >= PUBLISHED[2].1);
        assert!(from(1) >= PUBLISHED[1].1);
    }

    #[test]
    fn three_points_on_a_line_end_the_quadratic_assumption() {
        let line = [(1.0, 10.0), (2.0, 20.0), (3.0, 30.0)];
        assert_eq!(extrapolate(&line, 0.0, 10.0), Some(100.0));
        assert_eq!(extrapolate(&line[..2], 0.0, 10.0), Some(340.0));
    }

    #[test]
    fn measured_cells_correct_the_estimate_both_ways() {
        let gib = (1u64 << 30) as f64;
        let corrected = |rate: f64| {
            correct(8.0 * gib, &[(gib, rate * gib), (2.0 * gib, 2.0 * rate * gib)], 0.0) / gib
        };
        assert!((12.0..12.5).contains(&corrected(1.5)));
        assert!((4.8..5.0).contains(&corrected(0.6)));
    }
}
