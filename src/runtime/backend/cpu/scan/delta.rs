//! One block of the gated-delta scan (<https://arxiv.org/abs/2412.06464>, section 3).
//!
//! Each token writes a correction u under its key: β times what its value lacks of what the state
//! already gives for that key. With cum(t) the sum of log decays up to t, for each value head:
//!
//! ```text
//! D[t, s] = exp(cum(t) - cum(s))                               for s <= t, else 0
//! u(t)    = β(t) · (v(t) - exp(cum(t)) · k(t)·S - Σ_{s<t} D[t, s] · k(t)·k(s) · u(s))
//! y       = (D ∘ Q·Kᵀ)·U + exp(cum) · Q·S
//! S'      = exp(cum(last)) · S + Kᵀ·(exp(cum(last) - cum) · U)
//! ```
//!
//! U comes from forward substitution, which stays accurate where keys are nearly alike.

use anyhow::Result;
use fearless_simd::dispatch;

use super::steps::Steps;
use super::{Block, Outputs};
use crate::model::network::DeltaShape;
use crate::runtime::backend::L2_NORM_EPS;
use crate::runtime::backend::cpu::Cpu;
use crate::runtime::backend::cpu::buffer::Buffer;
use crate::runtime::backend::cpu::gemm::{self, Write};
use crate::runtime::backend::cpu::grid::{Grid, View};
use crate::runtime::backend::cpu::rowwise::{l2_norm, sigmoid};
use crate::runtime::backend::cpu::simd::Level;
use crate::runtime::backend::cpu::tensor::Tensor;
use crate::trace::ledger::Label;

/// The rows of U that are substituted one by one. A matrix product brings in all earlier rows.
const SOLVED_TOGETHER: usize = 24;
/// The rows of a square that one matrix product writes or reads, up to its diagonal.
const BAND: usize = gemm::ROWS;

pub struct Delta {
    shape: DeltaShape,
    beta: Buffer,
    /// U of every head.
    corrections: Buffer,
}

impl Delta {
    /// Normalises q and k in `channels`.
    pub fn new(
        cpu: &Cpu,
        shape: DeltaShape,
        channels: &mut Tensor,
        beta: Tensor,
        block_length: usize,
    ) -> Result<Self> {
        let query_scale = (shape.key_size as f32).sqrt().recip();
        channels.edit_rows(&|_, row, _| {
            for (index, head) in row[..2 * shape.keys()].chunks_mut(shape.key_size).enumerate() {
                let scale = if index < shape.key_heads { query_scale } else { 1.0 };
                l2_norm(cpu.level, head, L2_NORM_EPS, scale);
            }
        });
        let mut beta = beta.into_floats(cpu, Label::activations("beta"))?;
        beta.iter_mut().for_each(|beta| *beta = sigmoid(*beta));
        let size = [shape.value_heads, block_length, shape.value_size];
        Ok(Self { shape, beta, corrections: cpu.floats(Label::scan("corrected values"), &size)? })
    }

    /// Each head's square holds first the overlaps of its keys, and then D ∘ Q·Kᵀ.
    pub fn block(&mut self, block: &Block, outputs: Outputs) {
        let shape @ DeltaShape { key_heads, value_heads, key_size, value_size } = self.shape;
        let (level, len) = (block.level, block.len());
        let betas = View::new(&self.beta, value_heads).rows(block.first_row, len);
        let ys = Grid::new(outputs.y, shape.inner()).tiles(len, value_size).into_iter();
        let states = outputs.states.chunks_mut(key_size * value_size);
        let workspaces = outputs
            .squares
            .chunks_mut(len * len)
            .zip(self.corrections.chunks_mut(len * value_size));
        let tasks = ys.zip(states).zip(workspaces).enumerate();
        outputs.scratch.for_each(tasks, |(head, ((mut y, state), (square, u))), scratch| {
            let key_head = head / (value_heads / key_heads);
            let q = block.channels.cols(key_head * key_size, key_size);
            let k = block.channels.cols(shape.keys() + key_head * key_size, key_size);
            let v = block.channels.cols(2 * shape.keys() + head * value_size, value_size);
            let steps = block.steps(head);

            steps.read_state(k, state, &mut Grid::new(u, value_size));
            fill_square(level, &steps, k, k, square);
            for (t, (u, overlaps)) in
                u.chunks_mut(value_size).zip(square.chunks_mut(len)).enumerate()
            {
                let beta = betas.row(t)[head];
                u.iter_mut().zip(v.row(t)).for_each(|(u, v)| *u = beta * (v - *u));
                overlaps[..t].iter_mut().for_each(|overlap| *overlap *= -beta);
            }
            substitute(level, View::new(square, len), u);

            let u = View::new(u, value_size);
            steps.read_state(q, state, &mut y.grid);
            fill_square(level, &steps, q, k, square);
            for mut band in y.grid.tiles(BAND, value_size) {
                let end = band.first_row + band.grid.rows;
                let mixing =
                    View::new(square, len).rows(band.first_row, band.grid.rows).cols(0, end);
                gemm::multiply(level, mixing, &u.rows(0, end), &mut band.grid, Write::Add);
            }
            steps.advance(k, u, state, scratch);
        });
    }
}

/// `square` = D ∘ `readers` · `keys`ᵀ
fn fill_square(level: Level, steps: &Steps, readers: View, keys: View, square: &mut [f32]) {
    let len = keys.rows;
    for (band, rows) in square.chunks_mut(BAND * len).enumerate() {
        let (first, count) = (band * BAND, rows.len() / len);
        let mut products = Grid::new(rows, len).cols(0, first + count);
        let readers = readers.rows(first, count);
        gemm::multiply(level, readers, &keys.transposed(), &mut products, Write::Replace);
        for (t, row) in (first..).zip(rows.chunks_mut(len)) {
            let (past, future) = row.split_at_mut(t + 1);
            steps.weigh(t, 0, past);
            future.fill(0.0);
        }
    }
}

/// u(t) += Σ_{s<t} factors[t, s] · u(s), in the order of t.
fn substitute(level: Level, factors: View, u: &mut [f32]) {
    let (len, width) = (factors.rows, u.len() / factors.rows);
    for first in (0..len).step_by(SOLVED_TOGETHER) {
        let count = SOLVED_TOGETHER.min(len - first);
        let (solved, rest) = u.split_at_mut(first * width);
        let tile = &mut rest[..count * width];
        let earlier = factors.rows(first, count).cols(0, first);
        let solved = View::new(solved, width);
        gemm::multiply(level, earlier, &solved, &mut Grid::new(tile, width), Write::Add);
        dispatch!(level.vectors, _ => for row in 1..count {
            let (above, below) = tile.split_at_mut(row * width);
            for (source, factor) in above.chunks(width).zip(&factors.row(first + row)[first..]) {
                for (target, source) in below.iter_mut().zip(source) {
                    *target += factor * source;
                }
            }
        });
    }
}
