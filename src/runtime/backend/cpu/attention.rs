//! Causal grouped-query attention, with a running softmax over tiles of keys or with every score
//! held. The output takes the place of the queries.

use anyhow::{Result, ensure};
use fearless_simd::dispatch;

use super::Cpu;
use super::float::{Float, convert};
use super::gemm::{self, Write};
use super::grid::{Grid, Tile, View};
use super::rowwise::{exp, reduce};
use super::simd::Level;
use super::tensor::{Tensor, with_buffer};
use crate::model::network::AttentionShape;
use crate::runtime::backend::{Attended, Scores};
use crate::trace::ledger::Label;

const KEY_TILE: usize = 256;

pub struct KvCache {
    shape: AttentionShape,
    capacity: usize,
    /// Each [capacity, kv heads · head size].
    keys: Tensor,
    values: Tensor,
}

/// The softmax of one query over the keys seen so far.
#[derive(Clone, Copy)]
struct Running {
    max: f32,
    sum: f32,
}

impl KvCache {
    pub fn new(cpu: &Cpu, shape: AttentionShape, capacity: usize) -> Result<Self> {
        let size = [capacity, shape.kv_heads * shape.head_size];
        let [keys, values] =
            [Label::KEYS, Label::VALUES].map(|label| cpu.tensor_of(label, size, cpu.is_narrow));
        Ok(Self { shape, capacity, keys: keys?, values: values? })
    }

    pub fn write(&mut self, cpu: &Cpu, k: Tensor, v: Tensor, position: usize) -> Result<()> {
        ensure!(position + k.rows <= self.capacity, "the KV cache is full");
        if !cpu.is_dry() {
            for (new, cached) in [(k, &mut self.keys), (v, &mut self.values)] {
                let start = position * new.cols;
                with_buffer!(&new.values, new => with_buffer!(&mut cached.values, all => convert(new, &mut all[start..])));
            }
        }
        Ok(())
    }

    pub fn attend(
        &self,
        cpu: &Cpu,
        mut q: Tensor,
        position: usize,
        scores: Scores,
    ) -> Result<Attended<Cpu>> {
        let AttentionShape { heads, head_size, .. } = self.shape;
        let (height, seen) =
            (gemm::balanced_height(q.rows, gemm::ROWS).min(q.rows), position + q.rows);
        let (key_tile, own_scores) =
            if scores == Scores::Held { (seen, 0) } else { (KEY_TILE, KEY_TILE.min(seen)) };
        let (tasks, label) =
            (heads * q.rows.div_ceil(height), Label::activations("a tile of attention"));
        let mut scratch = cpu.scratch(label, tasks, [height, 2 * head_size + own_scores])?;
        let size = [heads, q.rows, seen];
        let mut held =
            (scores == Scores::Held).then(|| cpu.floats(Label::SCORES, &size)).transpose()?;
        let held_scores = held.as_ref().map(|held| held.len());
        let mut rest = held.as_deref_mut().unwrap_or_default();
        with_buffer!(&mut q.values, all => {
            let tiles = Grid::new(all, q.cols).tiles(height, head_size).into_iter().map(|tile| {
                let held = rest.split_off_mut(..tile.grid.rows * seen);
                (tile, held)
            });
            scratch.for_each(tiles, |(tile, mut held), scratch| {
                let (rows, own) = scratch.split_at_mut(2 * height * head_size);
                if let Some(held) = &mut held {
                    // Eager attention writes the masked scores too, so their pages count.
                    held[tile.grid.rows * (position + tile.first_row + tile.grid.rows)..].fill(0.0);
                }
                self.attend_tile(cpu.products(), tile, position, key_tile, rows, held.unwrap_or(own));
            });
        });
        Ok(Attended { y: q, held_scores })
    }

    /// Some of one head's queries, over `key_tile` keys at a time. `rows` is room for two tiles.
    fn attend_tile<T: Float>(
        &self,
        level: Level,
        mut tile: Tile<T>,
        position: usize,
        key_tile: usize,
        rows: &mut [f32],
        scores: &mut [f32],
    ) {
        let AttentionShape { heads, kv_heads, head_size, scale } = self.shape;
        let (position, height) = (position + tile.first_row, tile.grid.rows);
        let (queries, out) = rows[..2 * height * head_size].split_at_mut(height * head_size);
        for (row, query) in queries.chunks_mut(head_size).enumerate() {
            convert(tile.grid.row(row), query);
        }
        let (queries, mut out) = (View::new(queries, head_size), Grid::new(out, head_size));
        let (width, first_col) =
            (kv_heads * head_size, tile.first_col / head_size / (heads / kv_heads) * head_size);
        let running = &mut [Running { max: f32::NEG_INFINITY, sum: 0.0 }; gemm::ROWS][..height];
        for first in (0..position + height).step_by(key_tile) {
            let count = key_tile.min(position + height - first);
            let scores = &mut scores[..height * count];
            with_buffer!(&self.keys.values, all => {
                let keys = View::new(all, width).cols(first_col, head_size).rows(first, count);
                gemm::multiply(level, queries, &keys.transposed(), &mut Grid::new(scores, count), Write::Replace);
            });
            for (row, (scores, running)) in scores.chunks_mut(count).zip(&mut *running).enumerate()
            {
                let (visible, masked) =
                    scores.split_at_mut((position + row + 1).saturating_sub(first).min(count));
                masked.fill(0.0);
                dispatch!(level.vectors, _ => running.take(visible, scale, out.row(row)));
            }
            let write = if first == 0 { Write::Replace } else { Write::Add };
            with_buffer!(&self.values.values, all => {
                let values = View::new(all, width).cols(first_col, head_size).rows(first, count);
                gemm::multiply(level, View::new(scores, count), &values, &mut out, write);
            });
        }
        for (row, running) in running.iter().enumerate() {
            for (y, value) in tile.grid.row(row).iter_mut().zip(out.row(row)) {
                *y = T::narrow(*value / running.sum);
            }
        }
    }
}

impl Running {
    /// Turns `scores` into unnormalised weights, and rescales `out` to the new maximum.
    #[inline(always)]
    fn take(&mut self, scores: &mut [f32], scale: f32, out: &mut [f32]) {
        let max = reduce(scores, self.max, |x| x, |a, b| if b > a { b } else { a });
        for score in scores.iter_mut() {
            *score = exp((*score - max) * scale);
        }
        if max > self.max && self.sum > 0.0 {
            let fade = exp((self.max - max) * scale);
            self.sum *= fade;
            for value in out {
                *value *= fade;
            }
        }
        *self = Self { max, sum: self.sum + reduce(scores, 0.0, |x| x, |a, b| a + b) };
    }
}
