//! Whether a figure rose past its threshold: the one rule of `compare`, `bisect` and the Action.
//!
//! The scatter of the samples gives an interval for the rise. Only an interval that lies wholly on
//! one side of the threshold settles the question.

use super::stats::{ODD_DISTANCE, median, odd_one, range};
use crate::util::law::LEAST_NOISE;
use crate::util::limits;

/// The same program's peak differs by this much from one process to the next, so no smaller rise counts.
const RESOLUTION: f64 = LEAST_NOISE / 2.0;
/// Student's t for an interval of 99%, by degrees of freedom from 1.
const T_VALUES: [f64; 10] = [63.66, 9.92, 5.84, 4.60, 4.03, 3.71, 3.50, 3.36, 3.25, 3.17];
/// With single samples, nothing is known of the scatter until there are this many.
const FEWEST_TO_SCATTER: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rise {
    Within,
    Past,
    /// About this many samples on each side would settle it.
    NotSettled {
        reps: usize,
    },
}

/// `share` is the rise that is allowed: 0.05 for 5%. Each side has at least one sample, in bytes.
pub fn judge(old: &[f64], new: &[f64], share: f64) -> Rise {
    let allowed = (share * median(old.iter().copied()).unwrap_or(0.0)).max(RESOLUTION);
    let highest = |it: &[f64]| it.iter().copied().fold(0.0, f64::max);
    let (steady_old, steady_new) = (steady(old, new, allowed), steady(new, old, allowed));
    // It may be the host's doing, or a rise that comes only now and then.
    let has_a_lone_high =
        highest(new) > highest(&steady_new) && highest(new) > highest(old) + 2.0 * allowed;
    match of_steady_samples(steady_old, steady_new, allowed) {
        Rise::Within if has_a_lone_high => {
            Rise::NotSettled { reps: (2 * new.len()).min(limits::REPS) }
        }
        rise => rise,
    }
}

/// Each side is in rising order.
fn of_steady_samples(old: Vec<f64>, new: Vec<f64>, allowed: f64) -> Rise {
    let (lowest, highest) = (|it: &[f64]| it[0], |it: &[f64]| it[it.len() - 1]);
    let rise = mean(&new) - mean(&old);
    let freedom = old.len() + new.len() - 2;
    if freedom == 0 {
        return match rise - allowed {
            ..=0.0 => Rise::Within,
            ..=RESOLUTION => Rise::NotSettled { reps: FEWEST_TO_SCATTER },
            _ => Rise::Past,
        };
    }
    let deviation = ((squares(&old) + squares(&new)) / freedom as f64).sqrt();
    let margin = |old: usize, new: usize| {
        t_value(old + new - 2) * deviation * (1.0 / old as f64 + 1.0 / new as f64).sqrt()
    };
    let own_margin = margin(old.len(), new.len());
    let is_unresolvable = rise <= RESOLUTION && highest(&new) - lowest(&old) <= LEAST_NOISE;
    // However the new samples scatter, none is anywhere near an old one.
    let is_far_above =
        old.len().min(new.len()) > 1 && lowest(&new) - highest(&old) > 2.0 * allowed + range(&old);
    if rise + own_margin <= allowed || is_unresolvable {
        Rise::Within
    } else if rise - own_margin > allowed || is_far_above {
        Rise::Past
    } else {
        let mut more = old.len().max(new.len()) + 1..limits::REPS;
        Rise::NotSettled {
            reps: more.find(|&it| margin(it, it) < (rise - allowed).abs()).unwrap_or(limits::REPS),
        }
    }
}

/// `own` in rising order, without a sample that is odd beside both sides' scatter. One that is
/// nearer than twice the `allowed` rise stays, since it may be the only sign of a scatter that matters.
fn steady(own: &[f64], other: &[f64], allowed: f64) -> Vec<f64> {
    let (rest, odd) = odd_one(own);
    let least_gap = (2.0 * allowed).max(ODD_DISTANCE * range(&odd_one(other).0));
    let is_near = |odd: &f64| rest.iter().any(|value| (value - odd).abs() <= least_gap);
    let mut kept: Vec<_> = rest.iter().copied().chain(odd.filter(is_near)).collect();
    kept.sort_by(f64::total_cmp);
    kept
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn squares(values: &[f64]) -> f64 {
    let centre = mean(values);
    values.iter().map(|value| (value - centre).powi(2)).sum()
}

fn t_value(freedom: usize) -> f64 {
    T_VALUES.get(freedom - 1).copied().unwrap_or(2.58 + 6.0 / freedom as f64)
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const MIB: f64 = (1 << 20) as f64;

    /// Two sides whose true levels differ by `rise`. In half of the pairs, one sample is odd.
    fn pair(rng: &mut Rng, scatter: f64, rise: f64) -> [Vec<f64>; 2] {
        let (level, reps) = (MIB * 50.0 * 400f64.powf(rng.f64()), rng.usize(3..8));
        let mut sides = [level, level * (1.0 + rise)].map(|level| {
            (0..reps)
                .map(|_| level * (1.0 + scatter * (rng.f64() + rng.f64() - 1.0)))
                .collect::<Vec<_>>()
        });
        if rng.bool() {
            sides[rng.usize(0..2)][0] *= 0.3 * 10f64.powf(rng.f64());
        }
        sides
    }

    fn share_judged(expected: Rise, most_scatter: f64, rise: f64) -> f64 {
        let mut rng = Rng::with_seed(0);
        let is_expected = |_: &usize| {
            let scatter = most_scatter * rng.f64();
            let [old, new] = pair(&mut rng, scatter, rise);
            judge(&old, &new, 0.05) == expected
        };
        (0..20_000).filter(is_expected).count() as f64 / 20_000.0
    }

    #[test]
    fn a_rise_of_twice_the_threshold_never_passes() {
        assert_eq!(share_judged(Rise::Within, 0.08, 0.1), 0.0);
    }

    #[test]
    fn an_unchanged_pair_is_seldom_called_a_regression_however_it_scatters() {
        for scatter in [0.02, 0.1, 0.6] {
            assert!(share_judged(Rise::Past, scatter, 0.0) <= 0.02, "{scatter}");
        }
    }

    #[test]
    fn quiet_samples_settle_it_unless_the_new_side_alone_has_a_high_one() {
        assert!(share_judged(Rise::Past, 0.005, 0.1) > 0.95);
        let of = |old: f64, new: f64| {
            judge(
                &[100.0, 100.0, old].map(|it| it * MIB),
                &[100.0, 100.0, new].map(|it| it * MIB),
                0.05,
            )
        };
        assert_eq!([of(400.0, 100.0), of(100.0, 30.0), of(400.0, 400.0)], [Rise::Within; 3]);
        assert_eq!(of(100.0, 400.0), Rise::NotSettled { reps: 6 });
    }

    #[test]
    fn the_samples_that_it_asks_for_do_settle_it() {
        let scattered = |reps: usize| {
            (0..reps).map(|rep| MIB * [96.0, 100.0, 104.0][rep % 3]).collect::<Vec<_>>()
        };
        let Rise::NotSettled { reps } = judge(&scattered(3), &scattered(3), 0.05) else { panic!() };
        assert_eq!(judge(&scattered(reps), &scattered(reps), 0.05), Rise::Within);
    }
}
