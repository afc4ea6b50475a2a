//! Causal grouped-query attention in tiles, with a running softmax.

use anyhow::{Result, ensure};
use fearless_simd::dispatch;
use rayon::prelude::*;

use super::gemm::{self, Write};
use super::grid::{Grid, Tile, View};
use super::rowwise::{exp, reduce};
use super::simd::Level;
use super::{Tensor, zeroed};
use crate::checkpoint::architecture::AttentionShape;

const KEY_TILE: usize = 256;

pub struct Keys {
    shape: AttentionShape,
    len: usize,
    /// Each [capacity, kv heads · head size].
    keys: Vec<f32>,
    values: Vec<f32>,
}

/// The softmax of one query over the keys seen so far.
#[derive(Clone, Copy)]
struct Running {
    max: f32,
    sum: f32,
}

impl Keys {
    pub fn new(shape: AttentionShape, capacity: usize) -> Result<Self> {
        let len = capacity * shape.kv_heads * shape.head_size;
        Ok(Self { shape, len: 0, keys: zeroed(len)?, values: zeroed(len)? })
    }

    pub fn append(&mut self, k: Tensor, v: Tensor) -> Result<()> {
        let range = self.len * k.cols..self.len * k.cols + k.values.len();
        ensure!(range.end <= self.keys.len(), "the KV cache is full");
        self.keys[range.clone()].copy_from_slice(&k.values);
        self.values[range].copy_from_slice(&v.values);
        self.len += k.rows();
        Ok(())
    }

    /// `q` holds the queries of the last tokens appended.
    pub fn attend(&self, level: Level, q: &Tensor) -> Result<Tensor> {
        let mut out = Tensor::zeros(q.rows(), q.cols)?;
        let tiles = Grid::new(&mut out.values, q.cols)
            .tiles(gemm::balanced_height(q.rows()), self.shape.head_size);
        tiles.into_par_iter().with_max_len(1).for_each(|tile| {
            let queries = View::new(&q.values, q.cols).rows(tile.first_row, tile.grid.rows);
            let position = self.len - q.rows() + tile.first_row;
            self.attend_tile(level, queries.cols(tile.first_col, tile.grid.cols), position, tile);
        });
        Ok(out)
    }

    /// One head's `queries`, of which the first is at `position`.
    fn attend_tile(&self, level: Level, queries: View, position: usize, tile: Tile) {
        let AttentionShape { heads, kv_heads, head_size, scale } = self.shape;
        let (mut out, kv_head) = (tile.grid, tile.first_col / head_size / (heads / kv_heads));
        let head = |all| View::new(all, kv_heads * head_size).cols(kv_head * head_size, head_size);
        let mut running = vec![Running { max: f32::NEG_INFINITY, sum: 0.0 }; queries.rows];
        let end = position + queries.rows;
        let mut scores = vec![0.0; queries.rows * KEY_TILE.min(end)];
        for first in (0..end).step_by(KEY_TILE) {
            let count = KEY_TILE.min(end - first);
            let scores = &mut scores[..queries.rows * count];
            let keys = head(&self.keys).rows(first, count).transposed();
            gemm::multiply(level, queries, &keys, &mut Grid::new(scores, count), Write::Replace);
            for (row, (scores, running)) in scores.chunks_mut(count).zip(&mut running).enumerate() {
                let (visible, masked) =
                    scores.split_at_mut((position + row + 1).saturating_sub(first).min(count));
                masked.fill(0.0);
                dispatch!(level.vectors, _ => running.take(visible, scale, out.row(row)));
            }
            let values = head(&self.values).rows(first, count);
            let write = if first == 0 { Write::Replace } else { Write::Add };
            gemm::multiply(level, View::new(scores, count), &values, &mut out, write);
        }
        for (row, running) in running.iter().enumerate() {
            out.row(row).iter_mut().for_each(|value| *value /= running.sum);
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
