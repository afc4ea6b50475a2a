//! Attention over a KV cache: fused where MLX has a kernel, in tiles of queries where it has not.

use anyhow::Result;
use mlx_rs::fast::{ScaledDotProductAttentionMask as Mask, scaled_dot_product_attention};
use mlx_rs::ops::indexing::{IndexOp, TryIndexMutOp};
use mlx_rs::{Array, ops};

use super::{dims, list};
use crate::checkpoint::architecture::AttentionShape;
use crate::engine::{MLX_FUSED_HEAD_SIZES, MLX_QUERY_TILE};

pub struct Keys {
    shape: AttentionShape,
    len: i32,
    /// Each [1, kv heads, capacity, head size].
    keys: Array,
    values: Array,
}

impl Keys {
    pub fn new(shape: AttentionShape, capacity: usize, dtype: mlx_rs::Dtype) -> Result<Self> {
        let empty =
            || ops::zeros_dtype(&dims([1, shape.kv_heads, capacity, shape.head_size]), dtype);
        Ok(Self { shape, len: 0, keys: empty()?, values: empty()? })
    }

    /// [tokens, heads · head size] as [1, heads, tokens, head size].
    fn by_head(&self, x: Array) -> Result<Array> {
        Ok(x.reshape(&[1, x.dim(0), -1, self.shape.head_size as i32])?.swap_axes(1, 2)?)
    }

    pub fn append(&mut self, k: Array, v: Array) -> Result<()> {
        let range = self.len..self.len + k.dim(0);
        self.len = range.end;
        self.keys.try_index_mut((.., .., range.clone(), ..), self.by_head(k)?)?;
        Ok(self.values.try_index_mut((.., .., range, ..), self.by_head(v)?)?)
    }

    pub fn attend(&self, q: Array, on_metal: bool) -> Result<Array> {
        let (tokens, q) = (q.dim(0), self.by_head(q)?);
        let [keys, values] =
            [&self.keys, &self.values].map(|all| all.index((.., .., ..self.len, ..)));
        let attend = |q: Array, mask: Mask| -> Result<Array> {
            let out =
                scaled_dot_product_attention(&q, &keys, &values, self.shape.scale, mask, None)?;
            Ok(out.swap_axes(1, 2)?.reshape(&[q.dim(2), -1])?)
        };
        if on_metal && MLX_FUSED_HEAD_SIZES.contains(&self.shape.head_size) {
            return attend(q, Mask::Causal);
        }
        // Every tile is scored against all keys, so that MLX can reuse one buffer for them all.
        let positions = list(&(0..self.len as u32).collect::<Vec<_>>());
        let tiles = (0..tokens).step_by(MLX_QUERY_TILE).map(|first| {
            let (end, past) = (tokens.min(first + MLX_QUERY_TILE as i32), self.len - tokens);
            let visible =
                positions.index(past + first..past + end).expand_dims(1)?.ge(&positions)?;
            let tile = attend(q.index((.., .., first..end, ..)), Mask::Array(&visible))?;
            tile.eval()?;
            Ok(tile)
        });
        Ok(ops::concatenate(&tiles.collect::<Result<Vec<_>>>()?, 0)?)
    }
}
