//! One block of the gated-delta scan.

use anyhow::Result;

use super::{BLOCK_INPUTS, Block, COLS, ROWS};
use crate::model::network::DeltaShape;
use crate::runtime::backend::mlx::Mlx;
use crate::runtime::backend::mlx::array::Array;
use crate::runtime::backend::{Engine, L2_NORM_EPS};
use crate::trace::ledger::{Element, Label};

/// The rows of the triangular system that are solved together. MLX has no solver on Metal.
const TILE: usize = 64;
const CORRECTIONS: Label = Label::scan("corrected values");

/// The outputs, and the state after them.
pub fn block(
    engine: &Mlx,
    block: &Block,
    shape: DeltaShape,
    beta: &Array,
    before: &Array,
) -> Result<(Array, Array)> {
    let size = shape.key_size as f32;
    // An RMS norm is an L2 norm times √size.
    let unit = |cols, scale| -> Result<Array> {
        let normed = block.channels(cols, shape.key_size)?.rms_norm(L2_NORM_EPS / size)?;
        Ok(normed.scaled(scale)?.named(BLOCK_INPUTS))
    };
    let q = unit(0..shape.keys(), size.recip())?;
    let k = unit(shape.keys()..2 * shape.keys(), size.sqrt().recip())?;
    let v = block.channels(2 * shape.keys()..shape.channels(), shape.value_size)?;
    let (beta, between, since_start) =
        (block.column(beta)?, block.between()?, block.since_start()?);

    let wanted = v.subtract(&k.matmul(before)?.multiply(&since_start)?)?.multiply(&beta)?;
    let overlaps = between.multiply(&block.products(&k, &k)?)?.multiply(&beta)?;
    let u = solve(engine, overlaps.named(Label::DECAY), wanted.named(CORRECTIONS))?;

    let mixing = between.multiply(&block.products(&q, &k)?)?.named(Label::DECAY);
    let y = mixing.matmul(&u)?.add(&q.matmul(before)?.multiply(&since_start)?)?;
    Ok((y, block.advance(before, &k, &u)?))
}

/// U in (I + A) · U = `wanted`, where A is the part of `overlaps` below the diagonal.
fn solve(engine: &Mlx, overlaps: Array, wanted: Array) -> Result<Array> {
    let len = wanted.shape[ROWS];
    if len <= TILE {
        return Ok(inverse(&overlaps)?.matmul(&wanted)?.named(CORRECTIONS));
    }
    engine.evaluate(&[&overlaps, &wanted])?;
    let mut u = engine.backend.zeros(&wanted.shape, Element::F32)?.named(CORRECTIONS);
    for tile in engine.steps(len.div_ceil(TILE), 2) {
        let rows = tile * TILE..len.min((tile + 1) * TILE);
        let band = overlaps.slice(ROWS, rows.clone())?;
        // The rows of U that are not solved yet are zero, so the whole band can multiply it.
        let left = wanted.slice(ROWS, rows.clone())?.subtract(&band.matmul(&u)?)?;
        let solved = inverse(&band.slice(COLS, rows.clone())?)?.matmul(&left)?.named(CORRECTIONS);
        drop(left);
        // Once the product has let go of U, the update needs no copy of it.
        engine.evaluate(&[&solved])?;
        u.update(ROWS, rows.start, &solved)?;
    }
    Ok(u)
}

/// (I + A)⁻¹, where A is the part of `square` below the diagonal.
///
/// Each round joins pairs of inverted diagonal blocks: the corner between them is -T₂·A₂₁·T₁.
/// A power series would take as few products, but its terms explode where keys are alike.
fn inverse(square: &Array) -> Result<Array> {
    let (backend, len) = (square.backend(), square.shape[ROWS]);
    let pattern = |holds: &dyn Fn(usize, usize) -> bool| {
        let entries = (0..len * len).map(|index| f32::from(holds(index / len, index % len)));
        backend.floats(&[len, len], Element::F32, entries)
    };
    let mut inverse = pattern(&|row, col| row == col)?;
    let mut size = 1;
    while size < len {
        let corners = pattern(&|row, col| row / size % 2 == 1 && col / size + 1 == row / size)?;
        let corners = square.multiply(&corners)?;
        let joined =
            if size == 1 { corners } else { inverse.matmul(&corners)?.matmul(&inverse)? };
        inverse = inverse.subtract(&joined)?;
        size *= 2;
    }
    Ok(inverse.named(Label::scan("inverted tiles")))
}
