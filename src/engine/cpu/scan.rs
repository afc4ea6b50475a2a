//! One block of the SSD scan (<https://arxiv.org/abs/2405.21060>, section 6).
//!
//! With cum(t) the sum of dt·A up to t, for each head:
//!
//! ```text
//! M[t, s] = exp(cum(t) - cum(s)) · dt(s) · C(t)·B(s)     for s <= t, else 0
//! y       = M·x + exp(cum) · C·S + D·x
//! S'      = exp(cum(last)) · S + Bᵀ·(exp(cum(last) - cum) · dt · x)
//! ```

use std::ops::Range;

use anyhow::Result;
use fearless_simd::dispatch;
use rayon::prelude::*;

use super::gemm::{self, Write};
use super::grid::{Grid, View};
use super::rowwise::{add_scaled, exp};
use super::simd::Level;
use super::{Cpu, Tensor, zeroed};
use crate::checkpoint::architecture::ScanShape;
use crate::engine::ScanInput;

/// The rows of M in one task.
const TILE_ROWS: usize = 24;

pub struct Scan {
    shape: ScanShape,
    tokens: usize,
    xbc: Tensor,
    dt: Tensor,
    a: Vec<f32>,
    d: Vec<f32>,
    pub y: Tensor,
    /// M of every head, as [t, heads, s]: the buffer that is quadratic in the block's length.
    decay: Vec<f32>,
}

/// One head's dt and cum over a block. Differences of a long f32 sum lose their low bits, so cum
/// is kept as `high + low`, with the rounding errors in `low`.
struct Steps {
    dt: Vec<f32>,
    high: Vec<f32>,
    low: Vec<f32>,
}

impl Steps {
    fn new(dt: Vec<f32>, a: f32) -> Self {
        let (mut high, mut low) = (0.0f32, 0.0f32);
        let (high, low) = dt
            .iter()
            .map(|dt| {
                // Anything past e⁻¹⁰⁰ forgets everything, and would only swell the sum.
                let term = (dt * a).clamp(-100.0, 0.0);
                let sum = high + term;
                let taken = sum - high;
                low += (high - (sum - taken)) + (term - taken);
                high = sum;
                (high, low)
            })
            .unzip();
        Self { dt, high, low }
    }

    fn since_start(&self, t: usize) -> f32 {
        exp(self.high[t] + self.low[t])
    }

    /// Multiplies `out[s]` by exp(cum(t) - cum(s)) · dt(s).
    fn weigh(&self, level: Level, t: usize, out: &mut [f32]) {
        let (high_t, low_t) = (self.high[t], self.low[t]);
        dispatch!(level.vectors, _ => {
            for (((out, dt), high), low) in out.iter_mut().zip(&self.dt).zip(&self.high).zip(&self.low) {
                *out *= exp((high_t - high) + (low_t - low)) * dt;
            }
        });
    }
}

/// One block of one sequence.
struct Block<'a> {
    level: Level,
    shape: ScanShape,
    xbc: View<'a>,
    steps: Vec<Steps>,
}

impl Scan {
    pub fn new(input: ScanInput<Cpu>) -> Result<Self> {
        let ScanInput { shape, tokens, xbc, mut dt, .. } = input;
        let (bias, (low, high)) = (input.dt_bias.widen(), shape.dt_limit);
        dt.values.par_chunks_mut(shape.heads).with_min_len(32).for_each(|row| {
            for (dt, bias) in row.iter_mut().zip(&bias) {
                let raw = *dt + bias;
                *dt = (raw.max(0.0) + (-raw.abs()).exp().ln_1p()).clamp(low, high);
            }
        });
        let a = input.a_log.widen().iter().map(|a_log| -a_log.exp()).collect();
        let y = Tensor::zeros(input.batch * tokens, shape.inner())?;
        Ok(Self { shape, tokens, xbc, dt, a, d: input.d.widen(), y, decay: Vec::new() })
    }

    pub fn block(&mut self, level: Level, tokens: Range<usize>, states: &mut [f32]) -> Result<()> {
        let (shape, len) = (self.shape, tokens.len());
        let ScanShape { heads, head_size, state_size, .. } = shape;
        let decay_len = (heads * len).saturating_mul(len);
        if self.decay.len() < decay_len {
            self.decay = zeroed(decay_len)?;
        }
        let decay = &mut self.decay[..decay_len];
        for (sequence, states) in states.chunks_mut(shape.inner() * state_size).enumerate() {
            let first = sequence * self.tokens + tokens.start;
            let steps = self.a.par_iter().enumerate().map(|(head, &a)| {
                Steps::new(
                    (first..first + len).map(|t| self.dt.values[t * heads + head]).collect(),
                    a,
                )
            });
            let xbc = View::new(&self.xbc.values, self.xbc.cols).rows(first, len);
            let block = Block { level, shape, xbc, steps: steps.collect() };
            let tiles = decay.par_chunks_mut(TILE_ROWS * heads * len).enumerate();
            tiles.with_max_len(1).for_each(|(tile, rows)| block.fill_decay(tile * TILE_ROWS, rows));

            let y = &mut self.y.values[first * shape.inner()..][..len * shape.inner()];
            let outputs = Grid::new(y, shape.inner()).tiles(len, head_size).into_par_iter();
            let decay = View::new(decay, heads * len);
            outputs.zip(states.par_chunks_mut(state_size * head_size)).enumerate().for_each(
                |(head, (mut y, state))| {
                    block.outputs(
                        head,
                        decay.cols(head * len, len),
                        state,
                        self.d[head],
                        &mut y.grid,
                    );
                    block.advance(head, state);
                },
            );
        }
        Ok(())
    }
}

impl Block<'_> {
    fn x(&self, head: usize) -> View<'_> {
        self.xbc.cols(head * self.shape.head_size, self.shape.head_size)
    }

    /// B and C of the group that `head` is in.
    fn b_and_c(&self, head: usize) -> [View<'_>; 2] {
        let ScanShape { heads, groups, state_size, .. } = self.shape;
        let b = self.shape.inner() + head / (heads / groups) * state_size;
        [b, b + groups * state_size].map(|first| self.xbc.cols(first, state_size))
    }

    /// Writes the rows of M from `first`, for all heads.
    fn fill_decay(&self, first: usize, rows: &mut [f32]) {
        let (len, heads) = (self.xbc.rows, self.shape.heads);
        let (count, in_group) = (rows.len() / (heads * len), heads / self.shape.groups);
        for leader in (0..heads).step_by(in_group) {
            // C·Bᵀ goes to the place of the group's first head, and is copied to the others.
            let [b, c] = self.b_and_c(leader);
            let mut products = Grid::new(rows, heads * len).cols(leader * len, first + count);
            gemm::multiply(
                self.level,
                c.rows(first, count),
                &b.transposed(),
                &mut products,
                Write::Replace,
            );
            for (t, row) in (first..).zip(rows.chunks_mut(heads * len)) {
                for head in (leader..leader + in_group).rev() {
                    row.copy_within(leader * len..=leader * len + t, head * len);
                    let (past, future) = row[head * len..][..len].split_at_mut(t + 1);
                    self.steps[head].weigh(self.level, t, past);
                    future.fill(0.0);
                }
            }
        }
    }

    fn outputs(&self, head: usize, decay: View, state: &[f32], d: f32, y: &mut Grid) {
        let (x, [_, c]) = (self.x(head), self.b_and_c(head));
        gemm::multiply(self.level, c, &View::new(state, x.cols), y, Write::Replace);
        for t in 0..x.rows {
            let fade = self.steps[head].since_start(t);
            y.row(t).iter_mut().for_each(|y| *y *= fade);
            add_scaled(self.level, y.row(t), x.row(t), d);
        }
        gemm::multiply(self.level, decay, &x, y, Write::Add);
    }

    fn advance(&self, head: usize, state: &mut [f32]) {
        let (x, [b, _], steps) = (self.x(head), self.b_and_c(head), &self.steps[head]);
        let last = x.rows - 1;
        let mut weights = vec![1.0; x.rows];
        steps.weigh(self.level, last, &mut weights);
        let fade = steps.since_start(last);
        state.iter_mut().for_each(|value| *value *= fade);
        for (part, weights) in weights.chunks(gemm::DEPTH).enumerate() {
            let (first, mut weighted) = (part * gemm::DEPTH, vec![0.0; weights.len() * x.cols]);
            for (t, (row, weight)) in weighted.chunks_mut(x.cols).zip(weights).enumerate() {
                add_scaled(self.level, row, x.row(first + t), *weight);
            }
            let (b, weighted) =
                (b.rows(first, weights.len()).transposed(), View::new(&weighted, x.cols));
            gemm::multiply(self.level, b, &weighted, &mut Grid::new(state, x.cols), Write::Add);
        }
    }
}
