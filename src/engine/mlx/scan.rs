//! One block of the SSD scan as an MLX graph. `cpu/scan.rs` gives the equations.
//!
//! Heads are laid out as [batch, groups, heads in a group], so that B and C broadcast over them.

use std::ops::Range;

use anyhow::Result;
use mlx_rs::ops::indexing::{Ellipsis, IndexOp};
use mlx_rs::{Array, ops};

use super::{F32, Mlx, dims};
use crate::checkpoint::architecture::ScanShape;
use crate::engine::ScanInput;

pub struct Scan {
    shape: ScanShape,
    /// [batch, tokens, channels]
    xbc: Array,
    /// [batch, tokens, heads]
    dt: Array,
    /// Each [groups, heads in a group, 1, 1].
    a: Array,
    d: Array,
    /// Each [batch, block length, heads · head size], in the type of `xbc`.
    pub outputs: Vec<Array>,
}

impl Scan {
    pub fn new(input: ScanInput<Mlx>) -> Result<Self> {
        let (shape, [batch, tokens]) = (input.shape, dims([input.batch, input.tokens]));
        let raw = input.dt.as_dtype(F32)?.add(input.dt_bias.as_dtype(F32)?)?;
        let dt = ops::clip(ops::logaddexp(raw, Array::from_f32(0.0))?, shape.dt_limit)?;
        let by_head =
            |values: &Array| values.as_dtype(F32)?.reshape(&[shape.groups as i32, -1, 1, 1]);
        Ok(Self {
            shape,
            xbc: input.xbc.reshape(&[batch, tokens, -1])?,
            dt: dt.reshape(&[batch, tokens, -1])?,
            a: by_head(input.a_log)?.exp()?.negative()?,
            d: by_head(input.d)?,
            outputs: Vec::new(),
        })
    }

    pub fn block(&mut self, tokens: Range<i32>, state: &mut Array) -> Result<()> {
        let ScanShape { groups, head_size, state_size, .. } = self.shape;
        let [groups, head_size, state_size, inner] =
            dims([groups, head_size, state_size, self.shape.inner()]);
        let (batch, len) = (self.xbc.dim(0), tokens.end - tokens.start);
        // Columns of `all` as [batch, groups, heads in a group or 1, len, width].
        let part = |all: &Array, cols: Range<i32>, width: i32| {
            let part = all.index((.., tokens.clone(), cols)).as_dtype(F32)?;
            part.reshape(&[batch, len, groups, -1, width])?.transpose_axes(&[0, 2, 3, 1, 4])
        };
        let x = part(&self.xbc, 0..inner, head_size)?;
        let b =
            part(&self.xbc, inner..inner + groups * state_size, state_size)?.swap_axes(-1, -2)?;
        let c = part(&self.xbc, inner + groups * state_size..self.xbc.dim(2), state_size)?;
        let dt = part(&self.dt, 0..self.dt.dim(2), 1)?;
        let (steps, dt_x) = (dt.multiply(&self.a)?, x.multiply(&dt)?);

        // Each entry sums its own span of dt·A: differences of one long sum would lose precision.
        let spans = |steps: Array| steps.cumsum(-1, true, false)?.exp();
        let row = steps.swap_axes(-1, -2)?.contiguous()?;
        let (causal, zero) = (ops::tri::<bool>(len, None, None)?, Array::from_f32(0.0));
        let products = ops::select(&causal, c.matmul(&b)?, &zero)?;
        let decay = spans(ops::select(&causal, &row, &zero)?)?.multiply(products)?;

        let before = state.reshape(&[batch, groups, -1, state_size, head_size])?;
        let since_start = steps.cumsum(-2, false, true)?.exp()?;
        let y = decay.matmul(&dt_x)?.add(c.matmul(&before)?.multiply(&since_start)?)?;
        let y = y.add(x.multiply(&self.d)?)?.as_dtype(self.xbc.dtype())?;
        self.outputs.push(y.transpose_axes(&[0, 3, 1, 2, 4])?.reshape(&[batch, len, inner])?);

        let added = b.matmul(dt_x.multiply(spans(row)?.swap_axes(-1, -2)?)?)?;
        let after = before.multiply(since_start.index((Ellipsis, len - 1.., ..)))?.add(added)?;
        *state = after.reshape(&[-1, head_size])?;
        Ok(())
    }

    pub fn finish(self) -> Result<Array> {
        Ok(ops::concatenate(&self.outputs, 1)?.reshape(&[-1, self.shape.inner() as i32])?)
    }
}
