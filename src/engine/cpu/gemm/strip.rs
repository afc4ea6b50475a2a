//! The inner loop of the matrix product: a strip of the left operand times one panel.
//!
//! A strip is a few rows, whose sums fit in registers. They are interleaved, so that the processor
//! fetches the strip ahead as one stream.

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*};

use super::{DEPTH, LANES, Write};
use crate::engine::cpu::grid::{Grid, View};
use crate::engine::cpu::simd;

/// Neighbours in one row of the left operand, and one turn of the inner loop.
pub type Quad = [f32; 4];
pub const QUADS: usize = DEPTH / 4;

/// The rows of each strip. They are of about one height, since a short one leaves the FMA units waiting.
#[inline(always)]
pub fn strips(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let count = rows.div_ceil(6);
    let (height, taller) = (rows / count, rows % count);
    let start = move |strip: usize| strip * height + strip.min(taller);
    (0..count).map(move |strip| start(strip)..start(strip + 1))
}

pub fn interleave(part: View, strip: &mut [Quad]) {
    let whole = if part.col_stride == 1 { part.cols / 4 } else { 0 };
    let mut turns = strip.chunks_exact_mut(part.rows);
    for (turn, quads) in (0..whole).zip(&mut turns) {
        for (row, quad) in quads.iter_mut().enumerate() {
            quad.copy_from_slice(&part.values[row * part.row_stride + 4 * turn..][..4]);
        }
    }
    for (first, quads) in (4 * whole..part.cols).step_by(4).zip(turns) {
        for step in 0..4.min(part.cols - first) {
            let column = &part.values[(first + step) * part.col_stride..];
            for (row, quad) in quads.iter_mut().enumerate() {
                quad[step] = column[row * part.row_stride];
            }
        }
    }
}

pub struct Target<'a, 'b> {
    pub out: &'a mut Grid<'b>,
    /// The next row to write.
    pub row: usize,
    pub first_col: usize,
    pub write: Write,
}

impl Target<'_, '_> {
    #[inline(always)]
    pub fn prefetch(&mut self, rows: usize, panels: usize) {
        for row in self.row..self.row + rows {
            let out = self.out.row(row).as_ptr().wrapping_add(self.first_col);
            (0..panels).for_each(|panel| simd::prefetch(out.wrapping_add(panel * LANES)));
            simd::prefetch(out.wrapping_add(panels * LANES - 1));
        }
    }

    #[inline(always)]
    pub fn next_row(&mut self) -> &mut [f32] {
        self.row += 1;
        &mut self.out.row(self.row - 1)[self.first_col..]
    }
}

/// Runs `body` on each strip of `copy`, as a `&[[Quad; N]]` whose height N is a constant.
macro_rules! for_each_strip {
    ($copy:ident, $strip:ident => $body:expr) => {
        for_each_strip!($copy, $strip => $body; 1 2 3 4 5 6)
    };
    ($copy:ident, $strip:ident => $body:expr; $($height:literal)*) => {
        for rows in strips($copy.len() / QUADS) {
            let quads = &$copy[rows.start * QUADS..rows.end * QUADS];
            match rows.len() {
                $($height => {
                    let $strip = quads.as_chunks::<$height>().0;
                    $body
                })*
                height => unreachable!("a strip of {height} rows"),
            }
        }
    };
}
#[cfg(target_arch = "x86_64")]
pub(super) use for_each_strip;

#[inline(always)]
pub fn times_panel<S: Simd>(simd: S, copy: &[Quad], panel: &[[f32; LANES]], target: &mut Target) {
    for_each_strip!(copy, strip => times_strip(simd, strip, panel, target));
}

#[inline(always)]
fn times_strip<S: Simd, const N: usize>(
    simd: S,
    strip: &[[Quad; N]],
    panel: &[[f32; LANES]],
    target: &mut Target,
) {
    target.prefetch(N, 1);
    let mut sums = [f32x16::splat(simd, 0.0); N];
    let (turns, rest) = panel.as_chunks::<4>();
    for (quads, turn) in strip.iter().zip(turns) {
        accumulate(simd, &mut sums, quads, turn);
    }
    if let Some(quads) = strip.get(turns.len()) {
        accumulate(simd, &mut sums, quads, rest);
    }
    let write = target.write;
    for sum in sums {
        let out = target.next_row();
        match (out.first_chunk_mut(), write) {
            (Some(out), Write::Replace) => sum.store_array(out),
            (Some(out), Write::Add) => (f32x16::load_array_ref(simd, out) + sum).store_array(out),
            (None, write) => write_edge(sum.to_array(), out, write),
        }
    }
}

#[inline(always)]
fn accumulate<S: Simd, const N: usize>(
    simd: S,
    sums: &mut [f32x16<S>; N],
    quads: &[Quad; N],
    turn: &[[f32; LANES]],
) {
    for (step, lanes) in (0..4).zip(turn) {
        let lanes = f32x16::load_array_ref(simd, lanes);
        for (sum, quad) in sums.iter_mut().zip(quads) {
            *sum = f32x16::splat(simd, quad[step]).mul_add(lanes, *sum);
        }
        // Or the compiler loads ahead, and runs out of registers for the sums.
        std::hint::black_box(());
    }
}

#[cold]
fn write_edge(sums: [f32; LANES], out: &mut [f32], write: Write) {
    for (out, sum) in out.iter_mut().zip(sums) {
        *out = if write == Write::Add { *out + sum } else { sum };
    }
}
