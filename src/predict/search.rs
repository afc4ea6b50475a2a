//! The longest prompt that fits.

use anyhow::Result;

use super::{DryRuns, Workload};
use crate::archive::protocol::EngineFacts;
use crate::archive::trace::Trace;
use crate::law::Law;
use crate::limits;

/// A dry run takes time with its length, so the search starts from this one.
const FIRST_LENGTH: usize = 16_384;
/// After this many dry runs, parabolas have stopped helping, and the range is halved instead.
const MOST_GUESSES: usize = 12;

/// What a run must stay within.
#[derive(Clone, Copy)]
pub struct Limits {
    pub memory_bytes: u64,
    pub largest_buffer_bytes: Option<u64>,
}

impl Limits {
    /// A `budget`, on the device of an `engine`.
    pub fn of(budget: u64, engine: Option<&EngineFacts>) -> Self {
        Self {
            memory_bytes: budget,
            largest_buffer_bytes: engine.and_then(|it| it.max_buffer_bytes),
        }
    }

    /// How far the trace is past the nearest limit: zero or less if it fits.
    fn excess(&self, trace: &Trace) -> f64 {
        let over = |bytes: u64, limit: u64| bytes as f64 - limit as f64;
        let of_buffer =
            over(trace.largest_buffer_bytes, self.largest_buffer_bytes.unwrap_or(u64::MAX));
        over(trace.upper_bytes(), self.memory_bytes).max(of_buffer)
    }

    /// The most tokens that `workload` can have within these limits and the model's `context`: 0 if
    /// not even one fits.
    pub fn longest_prompt(
        &self,
        dry_runs: &mut DryRuns,
        workload: Workload,
        context: Option<usize>,
    ) -> Result<usize> {
        let most = context.unwrap_or(usize::MAX).min(limits::TOKENS);
        last_at_most_zero(
            |tokens| Ok(self.excess(&dry_runs(Workload { tokens, ..workload })?)),
            most,
        )
    }
}

/// The last n in 1..=most where the rising `f` is at most zero, or 0. Each `f` costs a dry run, so
/// it tries where a parabola through the last three values crosses zero.
fn last_at_most_zero(mut f: impl FnMut(usize) -> Result<f64>, most: usize) -> Result<usize> {
    let (mut fits, mut too_long, mut tried) = (0, most + 1, Vec::new());
    while too_long - fits > 1 {
        let guess = match tried[..] {
            _ if too_long > most => FIRST_LENGTH.max(4 * fits),
            [_] => 1,
            [.., first, second, third] if tried.len() < MOST_GUESSES => {
                let parabola = Law::parabola(&[first, second, third]);
                last_where(fits, too_long, |n| parabola.at(n as f64) <= 0.0)
            }
            _ => fits.midpoint(too_long),
        };
        let next = guess.clamp(fits + 1, too_long - 1);
        let value = f(next)?;
        tried.push((next as f64, value));
        if value <= 0.0 { fits = next } else { too_long = next }
    }
    Ok(fits)
}

/// By bisection, from a `low` where it holds and a `high` where it does not.
fn last_where(mut low: usize, mut high: usize, holds: impl Fn(usize) -> bool) -> usize {
    while high - low > 1 {
        let middle = low.midpoint(high);
        if holds(middle) { low = middle } else { high = middle }
    }
    low
}

#[test]
fn the_search_finds_the_last_length_that_fits_whatever_the_curve() {
    let curves: [fn(f64) -> f64; 4] =
        [|n| n, |n| n * n, |n| (40.0 * n).max(n * n / 900.0), |n| (n / 512.0).ceil() * 1e6];
    for curve in curves {
        for budget in [0.5, 1.0, 977.0, 3e6, 4e8, 1e13] {
            let expected = (1..=100_000).take_while(|&n| curve(n as f64) <= budget).count();
            let found = last_at_most_zero(|n| Ok(curve(n as f64) - budget), 100_000);
            assert_eq!(found.unwrap(), expected);
        }
    }
}
