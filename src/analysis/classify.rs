//! Whether a series is flat, linear or quadratic, or does not say.
//!
//! A peak is the largest of several buffers. When it moves from one that grows slowly to one that
//! grows fast, the series bends as a parabola does, though both are linear. So a bend alone is not
//! called quadratic.

use itertools::Itertools;

use crate::archive::plan::Class;
use crate::util::law::{LEAST_NOISE, Law, Point};

pub struct Series<'a> {
    /// From short to long.
    pub points: &'a [Point],
    pub noise: f64,
    /// What is held whatever the prompt: the weights, or the memory after load.
    pub floor: f64,
}

impl Class {
    pub fn words(self) -> &'static str {
        match self {
            Self::Flat => "flat",
            Self::Linear => "linear",
            Self::Quadratic => "quadratic",
            Self::TooFewPoints => "not settled",
        }
    }
}

/// Whether it leaves its chord by more than `least`, with c·L² as a quarter of its growth.
fn bends(parabola: Law, span: f64, longest: f64, least: f64) -> bool {
    parabola.c * span * span / 4.0 > least
        && parabola.c * longest > 0.25 * (parabola.b + parabola.c * longest)
}

impl Series<'_> {
    /// By its shape alone: quadratic where it bends by four times the noise, and flat where the line
    /// rises by no more than the noise.
    pub fn apparent(&self) -> (Class, Option<Law>) {
        let lengths =
            self.points.iter().map(|it| it.0).sorted_by(f64::total_cmp).dedup().collect_vec();
        let [shortest, _, .., longest] = lengths[..] else { return (Class::TooFewPoints, None) };
        let (line, parabola, span) =
            (Law::line(self.points), Law::parabola(self.points), longest - shortest);
        if bends(parabola, span, longest, 4.0 * self.noise) {
            return (Class::Quadratic, Some(parabola));
        }
        (if line.b * span > self.noise { Class::Linear } else { Class::Flat }, Some(line))
    }

    /// The class that the points leave no doubt of. `predicted` is that of a ledger which they follow.
    pub fn settled(&self, predicted: Option<Class>) -> (Class, Option<Law>) {
        match self.apparent() {
            (Class::Flat, _) if self.may_hide_a_rise() => (Class::TooFewPoints, None),
            (Class::Linear, line) if self.may_hide_a_parabola() => match predicted {
                Some(Class::Quadratic) => (Class::Quadratic, Some(Law::parabola(self.points))),
                Some(Class::Linear | Class::Flat) => (Class::Linear, line),
                _ => (Class::TooFewPoints, None),
            },
            (Class::Quadratic, Some(parabola)) => self.settled_bend(parabola, predicted),
            apparent => apparent,
        }
    }

    /// `settled`, for points that bend as `parabola` does.
    fn settled_bend(&self, parabola: Law, predicted: Option<Class>) -> (Class, Option<Law>) {
        let last_three = &self.points[self.points.len() - 3..];
        if !last_three.is_sorted_by(|a, b| a.0 < b.0) {
            return (Class::TooFewPoints, None);
        }
        let tail = Law::line(last_three);
        let rise = last_three[2].1 - last_three[0].1;
        if self.points.len() > 3
            && tail.largest_miss(last_three) <= (self.noise / 2.0).max(0.003 * rise)
        {
            return (Class::Linear, Some(tail));
        }
        match predicted {
            Some(Class::Quadratic) => (Class::Quadratic, Some(parabola)),
            Some(Class::Linear) => (Class::Linear, Some(Law::line(&last_three[1..]))),
            _ if self.follows(parabola)
                || self.bends_throughout()
                || self.outgrows_any_line(last_three) =>
            {
                (Class::Quadratic, Some(parabola))
            }
            _ => (Class::TooFewPoints, None),
        }
    }

    /// The line rises by more than 2% of the peak, which only wide noise could call nothing.
    fn may_hide_a_rise(&self) -> bool {
        let (first, last) = (self.points[0], self.points[self.points.len() - 1]);
        Law::line(self.points).b * (last.0 - first.0) > (0.02 * last.1).max(4.0 * LEAST_NOISE)
    }

    /// It bends by more than the noise, though not clearly, or its samples scatter by more than a
    /// pure parabola with its rise would bend.
    fn may_hide_a_parabola(&self) -> bool {
        let (first, last) = (self.points[0], self.points[self.points.len() - 1]);
        let (parabola, span) = (Law::parabola(self.points), last.0 - first.0);
        let pure_bend = (last.1 - first.1) * span / (4.0 * (first.0 + last.0));
        bends(parabola, span, last.0, self.noise) || self.noise > pure_bend.max(LEAST_NOISE)
    }

    /// Any three points lie on a parabola, but a fourth does not by chance.
    fn follows(&self, parabola: Law) -> bool {
        let rise = self.points[self.points.len() - 1].1 - self.points[0].1;
        self.points.len() > 3
            && parabola.largest_miss(self.points) <= (self.noise / 2.0).max(0.004 * rise)
    }

    /// One move of the peak makes two bends at the most.
    fn bends_throughout(&self) -> bool {
        let bends =
            |three: &[Point]| Law::line(&three[..2]).at(three[2].0) + 2.0 * self.noise < three[2].1;
        self.points.len() > 4 && self.points.windows(3).rev().take(3).all(bends)
    }

    /// A linear buffer starts at the floor or above, so a last stretch that points back to below it
    /// is no such buffer. The three points must also make a parabola that never falls.
    fn outgrows_any_line(&self, three: &[Point]) -> bool {
        let [(first, _), (middle, _), (last, bytes)] = [three[0], three[1], three[2]];
        let margin = self.noise * (last + middle) / (last - middle);
        let points_below_floor = Law::line(&three[1..]).a < self.floor - margin;
        let falls_by = -Law::parabola(three).b * last;
        let allowed = (0.1 * (bytes - self.floor)).max(self.noise * last / (middle - first));
        points_below_floor && falls_by <= allowed
    }

    /// The lengths that would settle it: two more, past the longest, or three to begin with.
    pub fn further_lengths(&self, planned_shortest: usize) -> Vec<usize> {
        let Some(&(longest, _)) = self.points.last() else {
            return [1, 2, 4].map(|halves| (planned_shortest * halves).div_ceil(8)).into();
        };
        [1.5, 2.0].map(|factor| (longest.max(2.0) * factor).round() as usize).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: f64 = (1 << 20) as f64;

    fn class_of(lengths: &[f64], floor_mib: f64, mib: impl Fn(f64) -> f64) -> Class {
        let points: Vec<_> = lengths.iter().map(|&length| (length, mib(length) * MIB)).collect();
        Series { points: &points, noise: LEAST_NOISE, floor: floor_mib * MIB }.settled(None).0
    }

    #[test]
    fn the_published_rows_are_quadratic_and_linear() {
        // GiB, from lablup/mlxcel pull request 2290.
        let row = |peaks: &[f64]| {
            let lengths = [1519.0, 3019.0, 4519.0, 6019.0, 8019.0].into_iter();
            let points: Vec<_> =
                lengths.zip(peaks).map(|(tokens, gib)| (tokens, gib * 1024.0 * MIB)).collect();
            Series { points: &points, noise: LEAST_NOISE, floor: 0.0 }.settled(None)
        };
        let (class, law) = row(&[20.9, 31.4, 48.5, 72.2]);
        let buffers = law.unwrap().c / (64.0 * 4.0);
        assert_eq!(class, Class::Quadratic);
        assert!((buffers / 6.2 - 1.0).abs() < 0.05, "{buffers}");
        assert_eq!(row(&[17.6, 18.0, 18.4, 18.7, 19.3]).0, Class::Linear);
        assert_eq!(row(&[17.6, 17.6, 17.6]).0, Class::Flat);
        assert_eq!(row(&[17.6, 31.4]).0, Class::TooFewPoints);
    }

    #[test]
    fn a_peak_that_moves_between_linear_buffers_is_never_quadratic_from_three_lengths() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let (fixed, slow, fast) = (rng.f64() * 900.0, rng.f64() * 0.05, rng.f64() * 0.4);
            let peak = |length: f64| 300.0 + (fixed + slow * length).max(fast * length);
            assert_ne!(class_of(&[1024.0, 2048.0, 4096.0], 300.0, peak), Class::Quadratic);
            let settled = class_of(&[1024.0, 2048.0, 4096.0, 6144.0, 8192.0], 300.0, peak);
            assert!(
                settled != Class::Quadratic || fixed / (fast - slow) > 4096.0,
                "{fixed} {slow} {fast}"
            );
        }
    }

    #[test]
    fn a_parabola_under_noisy_samples_is_never_called_linear() {
        // MiB above load, of transformers' eager attention on SmolLM2.
        let peaks = [(512.0, 71.4), (1024.0, 210.3), (2048.0, 499.3), (3072.0, 973.1)];
        let points = peaks.map(|(tokens, mib)| (tokens, mib * MIB));
        for noise in [60.0, 200.0] {
            let series = Series { points: &points, noise: noise * MIB, floor: 0.0 };
            assert_eq!(series.settled(None).0, Class::TooFewPoints);
            assert_eq!(series.settled(Some(Class::Quadratic)).0, Class::Quadratic);
        }
    }

    #[test]
    fn a_rise_under_noisy_samples_is_never_called_flat() {
        // MiB, of transformers on `demo`.
        let peaks = [(515.0, 886.7), (1027.0, 913.5), (2051.0, 977.2), (4099.0, 960.9)];
        let points = peaks.map(|(tokens, mib)| (tokens, mib * MIB));
        let series = Series { points: &points, noise: 90.0 * MIB, floor: 0.0 };
        assert_eq!(series.settled(None).0, Class::TooFewPoints);
    }

    #[test]
    fn a_parabola_is_quadratic_from_three_lengths_where_the_floor_is_known() {
        let peak = |length: f64| 17_000.0 + 0.05 * length + 1e-4 * length * length;
        assert_eq!(class_of(&[1024.0, 2048.0, 4096.0], 17_000.0, peak), Class::Quadratic);
        assert_eq!(class_of(&[1024.0, 2048.0, 4096.0], 0.0, peak), Class::TooFewPoints);
        assert_eq!(class_of(&[1024.0, 2048.0, 4096.0, 6144.0], 0.0, peak), Class::Quadratic);
    }
}
