//! Deciding, before a sample starts, whether it will fit.
//!
//! A sample that is too large can take the host down, but one that is wrongly refused leaves a hole
//! in the sweep. So a sample starts if it fits even on a pessimistic prediction, and is refused only
//! if a dry run or three shorter lengths show that it cannot. Between the two, the arm is run at a
//! safe length to learn more, which is called a probe.

use std::collections::BTreeMap;

use crate::analysis::classify::Series;
use crate::archive::manifest::Manifest;
use crate::archive::plan::{Class, PlannedSlot};
use crate::archive::sample::{Probe, Sample, Status};
use crate::util::law::{LEAST_NOISE, Law, Point};
use crate::util::units::{self, MIB, count, listed, size};

/// A process's peak varies from run to run, so two cells must be at least this far apart before
/// they can tell how closely measurement follows the estimate.
const TELLING_GROWTH: f64 = (128 * MIB) as f64;
/// A probe takes about as long as a sample. After this many for one sample, the watchdog is the
/// cheaper guard.
const MOST_PROBES: usize = 6;
/// A probe must be this many times the longest length so far, or its rise would be lost in the noise.
const LEAST_PROBE_STRETCH: f64 = 1.15;
/// The search for a safe probe shortens the length by this factor at each try. It is less than
/// `LEAST_PROBE_STRETCH`, so that the search does not step over every length that is worth a probe.
const PROBE_SPACING: f64 = 1.1;
/// A parabola through three measured peaks can overshoot the fourth (by under 2% in the test
/// below). A refusal must hold even if it overshoots by this factor.
const PARABOLA_OVERSHOOT: f64 = 1.05;
/// Growth that a dry run predicts is raised by this factor, which covers the error that the tests
/// allow its ledger.
const LEDGER_ERROR: f64 = 1.02;
/// Short cells touch less of their buffers than long ones, so a measured rate of growth is never
/// trusted below this share of the predicted one.
const LEAST_RATE: f64 = 0.5;
const OVERRULE: &str = "To start it all the same, raise --budget or add --no-admission";

/// What one arm's samples have shown so far.
#[derive(Default)]
pub struct History {
    /// The highest peak at each length.
    peaks: BTreeMap<usize, u64>,
    loaded_bytes: Option<u64>,
    /// The shortest length that the watchdog ended, and how.
    stopped: Option<(usize, Status)>,
}

pub enum Decision {
    Start,
    /// Run the arm at this length first, which is safe, and then ask again.
    Probe(usize),
    Refuse(String),
}

impl History {
    pub fn add(&mut self, sample: &Sample) {
        if sample.slot.cell.prompt.is_some() {
            return;
        }
        let (status, process_peak_bytes) = (sample.status, sample.measured.process_peak_bytes);
        self.add_probe(Probe { tokens: sample.slot.cell.tokens, status, process_peak_bytes });
        if matches!(status, Status::Ok | Status::Unattributed) && process_peak_bytes.is_some() {
            self.loaded_bytes = sample.measured.loaded_bytes();
        }
    }

    pub fn add_probe(&mut self, Probe { tokens, status, process_peak_bytes }: Probe) {
        match (status, process_peak_bytes) {
            (Status::Ok | Status::Unattributed, Some(peak)) => {
                let most = self.peaks.entry(tokens).or_default();
                *most = peak.max(*most);
            }
            (Status::OverBudget | Status::TimedOut, _) => {
                self.stopped.get_or_insert((tokens, status));
            }
            _ => {}
        }
    }

    /// `probes` are those that were run for this slot, and have been added.
    pub fn decide(&self, manifest: &Manifest, planned: &PlannedSlot, probes: &[Probe]) -> Decision {
        let (facts, tokens) = (&manifest.arms[planned.arm], planned.slot.cell.tokens);
        if let Some((shorter, status)) = self.stopped.filter(|(shorter, _)| tokens >= *shorter) {
            let was = if status == Status::TimedOut { "had already" } else { "was already" };
            return Decision::Refuse(format!(
                "this arm {was} {} at {}",
                status.words(),
                units::tokens(shorter)
            ));
        }
        if !manifest.plan.admission {
            return Decision::Start;
        }
        let buffer = facts.ledgers.get(planned.case).map(|ledger| ledger.largest_buffer_bytes);
        let most = facts.engine.as_ref().and_then(|engine| engine.max_buffer_bytes);
        if let Some((buffer, most)) = buffer.zip(most).filter(|(buffer, most)| buffer > most) {
            return Decision::Refuse(format!(
                "its dry run needs one buffer of {}, and this device makes none over {}. To start it all the same, add --no-admission",
                size(buffer),
                size(most)
            ));
        }
        let budget = manifest.budget_bytes;
        let Some(predicted) = self.predict(manifest, planned).filter(|&bytes| bytes > budget)
        else {
            return Decision::Start;
        };
        let refuse = |basis: String| {
            let (needed, budget) = (size(predicted), size(budget));
            Decision::Refuse(format!(
                "predicted to need {needed}, over the budget of {budget}, from {basis}. {OVERRULE}"
            ))
        };
        let points = self.points_below(tokens);
        let lengths =
            listed(points.iter().rev().take(3).rev().map(|point| count(point.0 as usize)));
        if !facts.estimated_bytes.is_empty() {
            let measured = if points.is_empty() { "" } else { ", corrected by its shorter cells" };
            return refuse(format!("a dry run on the model's shapes{measured}"));
        }
        if self.least_needed(&points, tokens as f64) > budget as f64 {
            return refuse(format!("its peaks at {lengths} tokens"));
        }
        let probes_work = probes.iter().all(|probe| self.peaks.contains_key(&probe.tokens));
        match self
            .safe_probe(manifest, &points, tokens)
            .filter(|_| probes_work && probes.len() < MOST_PROBES)
        {
            Some(length) => Decision::Probe(length),
            None => Decision::Start,
        }
    }

    /// The most that the slot is likely to need.
    pub fn predict(&self, manifest: &Manifest, planned: &PlannedSlot) -> Option<u64> {
        let (estimates, cell) = (&manifest.arms[planned.arm].estimated_bytes, &planned.slot.cell);
        if let Some(&estimate) = estimates.get(planned.case) {
            let estimate_at =
                |tokens| estimates.get(manifest.plan.tokens.binary_search(tokens).ok()?);
            let shorter = self.peaks.range(..cell.tokens);
            let pairs: Vec<_> = shorter
                .filter_map(|(tokens, &peak)| Some((*estimate_at(tokens)? as f64, peak as f64)))
                .collect();
            let weights = manifest.shape().map_or(0, |shape| shape.weights_bytes);
            return Some(correct(estimate as f64, &pairs, weights as f64) as u64);
        }
        // A real prompt needs no more than a longer cell that has already run, and a repetition no
        // more than the one before it.
        let known = self
            .peaks
            .range(cell.tokens..)
            .next()
            .filter(|(tokens, _)| cell.prompt.is_some() || **tokens == cell.tokens);
        known.map(|(_, &peak)| peak).or_else(|| self.worst_case(manifest, cell.tokens))
    }

    /// What `tokens` needs if the shorter lengths' growth goes on as steeply as they allow.
    pub fn worst_case(&self, manifest: &Manifest, tokens: usize) -> Option<u64> {
        Some(extrapolate(&self.points_below(tokens), self.floor(manifest), tokens as f64)? as u64)
    }

    fn points_below(&self, tokens: usize) -> Vec<Point> {
        self.peaks.range(..tokens).map(|(&tokens, &peak)| (tokens as f64, peak as f64)).collect()
    }

    fn floor(&self, manifest: &Manifest) -> f64 {
        self.loaded_bytes.or(manifest.shape().map(|shape| shape.weights_bytes)).unwrap_or(0) as f64
    }

    /// The least that `tokens` will need, to judge by the measured points. Fewer than three prove
    /// nothing: one peak may be all fixed cost, and the rise between two may be a single jump.
    fn least_needed(&self, points: &[Point], tokens: f64) -> f64 {
        let [.., first, middle, last] = *points else { return 0.0 };
        let series =
            Series { points, noise: LEAST_NOISE, floor: self.loaded_bytes.unwrap_or(0) as f64 };
        let slope = |from: Point, to: Point| (to.1 - from.1 - LEAST_NOISE) / (to.0 - from.0);
        match series.settled(None) {
            (Class::Quadratic, _) => {
                Law::parabola(&[first, middle, last]).at(tokens) / PARABOLA_OVERSHOOT
            }
            _ => {
                last.1 + (tokens - last.0) * slope(first, middle).min(slope(middle, last)).max(0.0)
            }
        }
    }

    /// A length for a probe, which must fit even in the worst case. The best is halfway to
    /// `tokens`, or as near to that as is safe. If no longer length is safe, a shorter one still
    /// helps, by giving the three points that a law needs.
    fn safe_probe(&self, manifest: &Manifest, points: &[Point], tokens: usize) -> Option<usize> {
        let (longest, floor) = (points.last()?.0, self.floor(manifest));
        let is_safe = |length: &f64| {
            extrapolate(points, floor, *length).is_some_and(|it| it <= manifest.budget_bytes as f64)
        };
        let halfway = (longest + tokens as f64) / 2.0;
        let nearer = std::iter::successors(Some(halfway), |length| Some(length / PROBE_SPACING));
        let longer = nearer
            .take_while(|length| *length > LEAST_PROBE_STRETCH * longest)
            .map(f64::floor)
            .find(is_safe);
        let shorter = (points.len() < 3).then_some((points[0].0 / 2.0).floor());
        let lengths = [longer, shorter].into_iter().flatten().map(|length| length as usize);
        lengths.into_iter().find(|length| *length > 0 && !self.peaks.contains_key(length))
    }
}

/// A dry run can be off by a constant and by a factor, which the (estimated, measured) `pairs` of
/// the shorter cells reveal. So this starts from the last measured peak, and adds the estimated
/// growth since then, scaled as the earlier growth was.
fn correct(estimate: f64, pairs: &[(f64, f64)], weights: f64) -> f64 {
    let (before, last) = match *pairs {
        [] => return estimate,
        [last] => ((weights, weights), last),
        [.., before, last] => (before, last),
    };
    let telling = last.0 - before.0 > TELLING_GROWTH;
    let rate = if telling { (last.1 - before.1) / (last.0 - before.0) } else { 1.0 };
    // One cell can show that the estimate is too low, but it takes two to trust a lower rate.
    let rate = rate.max(if pairs.len() == 1 { 1.0 } else { LEAST_RATE });
    last.1 + LEDGER_ERROR * rate * (estimate - last.0).max(0.0)
}

/// A pessimistic peak at `tokens`, from measured (tokens, peak) `points` alone. One or two points
/// cannot tell a line from a parabola, so all their growth is taken to be quadratic.
fn extrapolate(points: &[(f64, f64)], floor: f64, tokens: f64) -> Option<f64> {
    let purely_quadratic = |(x0, y0): (f64, f64), (x1, y1): (f64, f64)| {
        y1 + (y1 - y0).max(0.0) * (tokens * tokens - x1 * x1) / (x1 * x1 - x0 * x0)
    };
    Some(match *points {
        [] => return None,
        [only] => purely_quadratic((0.0, if floor < only.1 { floor } else { only.1 }), only),
        [first, second] => purely_quadratic(first, second),
        [.., first, middle, last] => {
            // The parabola through them, but never bending or sloping down.
            let slope = Law::line(&[middle, last]).b.max(0.0);
            let curvature = Law::parabola(&[first, middle, last]).c.max(0.0);
            last.1 + (tokens - last.0) * (slope + curvature * (tokens - middle.0))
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
        assert_eq!(extrapolate(&line, 0.0, 10.0).map(f64::round), Some(100.0));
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
