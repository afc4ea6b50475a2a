//! How one head's state decays over a block.

use fearless_simd::dispatch;

use crate::runtime::backend::cpu::gemm::{self, DEPTH, Write};
use crate::runtime::backend::cpu::grid::{Grid, View};
use crate::runtime::backend::cpu::rowwise::{add_scaled, exp};
use crate::runtime::backend::cpu::simd::Level;

/// cum(t) is the sum of dt·A up to t. Differences of a long f32 sum lose their low bits, so it is
/// kept as `high + low`, with the rounding errors in `low`.
pub struct Steps<'a> {
    level: Level,
    /// How strongly each token is written into the state.
    strength: &'a [f32],
    high: &'a [f32],
    low: &'a [f32],
}

impl<'a> Steps<'a> {
    /// The floats that it keeps for each token.
    pub const ROWS: usize = 3;

    /// A token's strength is its dt if `dt_is_strength`, and 1 if not.
    pub fn fill(
        storage: &mut [f32],
        dt: impl Iterator<Item = &'a f32>,
        a: f32,
        dt_is_strength: bool,
    ) {
        let len = storage.len() / Self::ROWS;
        let (mut high, mut low) = (0.0f32, 0.0f32);
        for (t, &dt) in dt.take(len).enumerate() {
            // Anything past e⁻¹⁰⁰ forgets everything, and would only swell the sum.
            let term = (dt * a).clamp(-100.0, 0.0);
            let sum = high + term;
            let taken = sum - high;
            low += (high - (sum - taken)) + (term - taken);
            high = sum;
            storage[t] = if dt_is_strength { dt } else { 1.0 };
            storage[len + t] = high;
            storage[2 * len + t] = low;
        }
    }

    pub fn new(level: Level, storage: &'a [f32]) -> Self {
        let (strength, sums) = storage.split_at(storage.len() / Self::ROWS);
        let (high, low) = sums.split_at(strength.len());
        Self { level, strength, high, low }
    }

    pub fn since_start(&self, t: usize) -> f32 {
        exp(self.high[t] + self.low[t])
    }

    /// Multiplies the value of each token s, from `first` on, by exp(cum(t) - cum(s)) · strength(s).
    pub fn weigh(&self, t: usize, first: usize, values: &mut [f32]) {
        let (high_t, low_t) = (self.high[t], self.low[t]);
        let sums = self.high[first..].iter().zip(&self.low[first..]);
        let terms = values.iter_mut().zip(&self.strength[first..]).zip(sums);
        dispatch!(self.level.vectors, _ => for ((value, strength), (high, low)) in terms {
            *value *= exp((high_t - high) + (low_t - low)) * strength;
        });
    }

    /// `out` = exp(cum) · `readers` · `state`: what each token reads of the state before the block.
    pub fn read_state(&self, readers: View, state: &[f32], out: &mut Grid) {
        gemm::multiply(self.level, readers, &View::new(state, out.cols), out, Write::Replace);
        for t in 0..readers.rows {
            let fade = self.since_start(t);
            out.row(t).iter_mut().for_each(|value| *value *= fade);
        }
    }

    /// S' = exp(cum(last)) · S + keysᵀ · (exp(cum(last) - cum) · strength · values)
    pub fn advance(&self, keys: View, values: View, state: &mut [f32], scratch: &mut [f32]) {
        let last = values.rows - 1;
        let fade = self.since_start(last);
        state.iter_mut().for_each(|value| *value *= fade);
        for first in (0..values.rows).step_by(DEPTH) {
            let count = DEPTH.min(values.rows - first);
            let weights = &mut [1.0; DEPTH][..count];
            self.weigh(last, first, weights);
            let weighted = &mut scratch[..count * values.cols];
            weighted.fill(0.0);
            for (t, (row, weight)) in weighted.chunks_mut(values.cols).zip(weights).enumerate() {
                add_scaled(self.level, row, values.row(first + t), *weight);
            }
            let (keys, weighted) =
                (keys.rows(first, count).transposed(), View::new(weighted, values.cols));
            gemm::multiply(
                self.level,
                keys,
                &weighted,
                &mut Grid::new(state, values.cols),
                Write::Add,
            );
        }
    }
}
