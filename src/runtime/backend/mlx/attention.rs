//! Attention over a KV cache: fused where MLX has a kernel, in tiles of queries where it has not,
//! or with every score held.

use std::ops::Range;

use anyhow::Result;

use super::Mlx;
use super::array::Array;
use super::array::op::{Op, Unary};
use crate::model::network::AttentionShape;
use crate::model::rotary::Rotary;
use crate::runtime::backend::{Attended, AttentionInput, Device, Engine, Scores};
use crate::trace::ledger::{Element, Label};
use crate::trace::mlx::attention::{Attention, Mask, Version};

/// The release of MLX that this engine links.
const MLX_VERSION: Version = [0, 32, 2];
/// The queries that are scored at once where there is no fused attention.
const QUERY_TILE: usize = 128;

pub struct KvCache {
    shape: AttentionShape,
    /// Each [1, kv heads, capacity, head size].
    keys: Array,
    values: Array,
}

impl KvCache {
    pub fn new(engine: &Mlx, shape: AttentionShape, capacity: usize) -> Result<Self> {
        let size = [1, shape.kv_heads, capacity, shape.head_size];
        let keys = engine.backend.zeros(&size, engine.element)?.named(Label::KEYS);
        let values = engine.backend.zeros(&size, engine.element)?.named(Label::VALUES);
        engine.evaluate(&[&keys, &values])?;
        Ok(Self { shape, keys, values })
    }

    /// [tokens, heads · head size] as [1, heads, tokens, head size].
    fn by_head(&self, x: Array) -> Result<Array> {
        let size = self.shape.head_size;
        x.reshape(&[1, x.shape[0], x.shape[1] / size, size])?.transpose(&[0, 2, 1, 3])
    }

    pub fn attend(&mut self, engine: &Mlx, input: AttentionInput<Mlx>) -> Result<Attended<Mlx>> {
        let AttentionInput { q, k, v, position, scores } = input;
        let (tokens, end) = (q.shape[0], position + q.shape[0]);
        let (k, v) = (self.by_head(k)?, self.by_head(v)?);
        self.keys.update(2, position, &k)?;
        self.values.update(2, position, &v)?;
        drop((k, v));
        // What the projections and their rotation made is freed before any score is.
        engine.evaluate(&[&q, &self.keys, &self.values])?;

        if scores == Scores::Held {
            let (y, held) = self.unfused(&q.cast(Element::F32)?, position..end, end)?;
            return Ok(Attended { y: y.cast(q.element)?, held_scores: Some(held) });
        }
        let AttentionShape { heads, kv_heads, head_size, .. } = self.shape;
        let attention = Attention {
            head_sizes: (head_size, head_size),
            batch: 1,
            heads,
            kv_heads,
            queries: tokens,
            keys: end,
            mask: Mask::Causal,
            is_f32: q.element == Element::F32,
        };
        if engine.device == Device::Metal && attention.is_fused(engine.chip, MLX_VERSION) {
            let (keys, values) = (self.keys.slice(2, 0..end)?, self.values.slice(2, 0..end)?);
            let fused = Op::FusedAttention { scale: self.shape.scale };
            let y = self.by_head(q.clone())?.then(fused, &[&keys, &values])?;
            let y = y.transpose(&[0, 2, 1, 3])?.reshape(&q.shape)?.named(Label::ATTENDED);
            return Ok(Attended { y, held_scores: None });
        }
        let mut y = engine.backend.zeros(&q.shape, q.element)?.named(Label::ATTENDED);
        for tile in engine.steps(tokens.div_ceil(QUERY_TILE), 2) {
            let rows = tile * QUERY_TILE..tokens.min((tile + 1) * QUERY_TILE);
            // Every tile is scored against all keys, so that MLX can reuse one buffer for them all.
            let positions = position + rows.start..position + rows.end;
            y.update(0, rows.start, &self.unfused(&q.slice(0, rows.clone())?, positions, end)?.0)?;
            engine.evaluate(&[&y])?;
        }
        Ok(Attended { y, held_scores: None })
    }

    /// The queries at `positions` over the first `seen` keys, in the type of `q`, and the number
    /// of scores that this takes.
    fn unfused(&self, q: &Array, positions: Range<usize>, seen: usize) -> Result<(Array, usize)> {
        let AttentionShape { heads, kv_heads, head_size, scale } = self.shape;
        // As [kv heads, 1, keys, head size], which broadcasts over the heads that share them.
        let cached = |all: &Array| all.slice(2, 0..seen)?.transpose(&[1, 0, 2, 3])?.cast(q.element);
        let grouped = q.reshape(&[positions.len(), kv_heads, heads / kv_heads, head_size])?;
        let grouped = grouped.transpose(&[1, 2, 0, 3])?.contiguous()?.scaled(scale)?;
        let grouped = grouped.named(Label::activations("queries"));
        let keys = cached(&self.keys)?.transposed()?.named(Label::activations("keys"));
        let visible = q.backend().causal_mask(positions, 0..seen)?;
        let visible = visible.named(Label::activations("attention mask"));
        let scores = grouped.matmul(&keys)?.masked(&visible, f32::NEG_INFINITY)?;
        let weights = scores.then(Op::Softmax, &[])?.named(Label::SCORES);
        let y = weights.matmul(&cached(&self.values)?)?.transpose(&[2, 0, 1, 3])?;
        let count = weights.shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        Ok((y.reshape(&q.shape)?.named(Label::ATTENDED), count))
    }
}

pub fn rotate(x: &Array, rotary: &Rotary, head_size: usize, position: usize) -> Result<Array> {
    let (backend, tokens, pairs) = (x.backend(), x.shape[0], rotary.frequencies.len());
    let frequencies = backend.floats(&[pairs], Element::F32, rotary.frequencies.iter().copied())?;
    let positions = backend.arange(position..position + tokens, Element::F32)?;
    let angles = positions.reshape(&[tokens, 1, 1])?.multiply(&frequencies)?;
    let wave = |kind| angles.unary(kind)?.scaled(rotary.scale)?.cast(x.element);
    let (cos, sin) = (wave(Unary::Cos)?, wave(Unary::Sin)?);

    let heads = x.reshape(&[tokens, x.shape[1] / head_size, head_size])?;
    let (first, second) = (heads.slice(2, 0..pairs)?, heads.slice(2, pairs..2 * pairs)?);
    let new_first = first.multiply(&cos)?.subtract(&second.multiply(&sin)?)?;
    let new_second = second.multiply(&cos)?.add(&first.multiply(&sin)?)?;
    let unturned = heads.slice(2, 2 * pairs..head_size)?;
    let turned = new_first.then(Op::Concatenate { axis: 2 }, &[&new_second, &unturned])?;
    Ok(turned.reshape(&x.shape)?.named(Label::activations("rotated heads")))
}
