//! The inner loop of the matrix product: a strip of the left operand times one or two panels.
//!
//! A strip is a few rows, whose sums fit in registers. They are interleaved, so that the processor
//! fetches the strip ahead as one stream.

use std::ops::Range;

use super::kernel::{Dot, Floats, Form, Product, Vector};
use super::left::RUN;
use super::{DEPTH, LANES, Write};
use crate::runtime::backend::cpu::grid::Grid;
use crate::runtime::backend::cpu::simd;

/// Neighbouring words in one row of the left operand, and one turn of the inner loop.
pub type Quad = [f32; 4];
pub const QUADS: usize = DEPTH / 4;
/// Those that hold the bytes of one block.
const BYTE_QUADS: usize = RUN / size_of::<Quad>();

/// The rows of each strip. They are of about one height, since a short one leaves the FMA units waiting.
#[inline(always)]
pub fn strips(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let count = rows.div_ceil(6);
    let (height, taller) = (rows / count, rows % count);
    let start = move |strip: usize| strip * height + strip.min(taller);
    (0..count).map(move |strip| start(strip)..start(strip + 1))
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

type Rows<'a> = &'a [[f32; LANES]];

/// `P` panels at once.
#[inline(always)]
pub fn times_panels<D: Dot, const P: usize>(dot: D, product: Product) {
    let Product { copy, panels, form, depth, mut target } = product;
    let words = match form {
        Form::Floats => depth,
        Form::Pairs => depth.div_ceil(2),
        Form::Bytes => depth / RUN * 4 * (BYTE_QUADS + 1),
    };
    let panels: [Rows; P] = std::array::from_fn(|index| &panels[index].0[..words]);
    for rows in strips(copy.len() / QUADS) {
        let quads = &copy[rows.start * QUADS..rows.end * QUADS];
        macro_rules! by_height {
            ($($height:literal)*) => {
                match rows.len() {
                    $($height => times_strip::<D, $height, P>(dot, quads.as_chunks().0, panels, &mut target),)*
                    height => unreachable!("a strip of {height} rows"),
                }
            };
        }
        by_height!(1 2 3 4 5 6);
    }
}

#[inline(always)]
fn times_strip<D: Dot, const N: usize, const P: usize>(
    dot: D,
    strip: &[[Quad; N]],
    panels: [Rows; P],
    target: &mut Target,
) {
    target.prefetch(N, P);
    let floats = dot.floats();
    let zero = floats.splat(0.0);
    let (mut totals, turns) = ([[zero; P]; N], panels[0].len() / 4);
    if D::IS_INTEGER {
        let blocks = strip[..turns].as_chunks::<{ BYTE_QUADS + 1 }>().0;
        for (index, strip) in blocks.iter().enumerate() {
            let words = 4 * strip.len();
            let panels = panels.map(|panel| &panel[index * words..][..words]);
            let (mut sums, last) = ([[zero; P]; N], BYTE_QUADS);
            accumulate(dot, &mut sums, strip, panels, 0..last);
            for panel in 0..P {
                let (scale, bias) = (
                    floats.load(&panels[panel][4 * last]),
                    floats.load(&panels[panel][4 * last + 1]),
                );
                for row in 0..N {
                    let [own_scale, own_sum, ..] = strip[last][row];
                    let scaled = floats.mul_add(dot.finish(sums[row][panel]), scale, zero);
                    let total = floats.mul_add(scaled, floats.splat(own_scale), totals[row][panel]);
                    totals[row][panel] = floats.mul_add(bias, floats.splat(own_sum), total);
                }
            }
        }
    } else {
        accumulate(dot, &mut totals, strip, panels, 0..turns);
        for word in 4 * turns..panels[0].len() {
            step(dot, &mut totals, &strip[turns], word % 4, panels.map(|panel| &panel[word]));
        }
    }
    let write = target.write;
    for row in totals {
        let out = target.next_row();
        for (panel, total) in row.into_iter().enumerate() {
            let out = out.get_mut(panel * LANES..).unwrap_or_default();
            match (out.first_chunk_mut(), write) {
                (Some(out), Write::Replace) => *out = floats.store(total),
                (Some(out), Write::Add) => *out = floats.store(floats.add(floats.load(out), total)),
                (None, write) => write_edge(floats.store(total), out, write),
            }
        }
    }
}

#[inline(always)]
fn accumulate<D: Dot, const N: usize, const P: usize>(
    dot: D,
    sums: &mut [[Vector<D>; P]; N],
    strip: &[[Quad; N]],
    panels: [Rows; P],
    turns: Range<usize>,
) {
    let panels = panels.map(|panel| &panel.as_chunks::<4>().0[turns.clone()]);
    for (turn, quads) in strip[turns].iter().enumerate() {
        for word in 0..4 {
            step(dot, sums, quads, word, panels.map(|panel| &panel[turn][word]));
        }
    }
}

#[inline(always)]
fn step<D: Dot, const N: usize, const P: usize>(
    dot: D,
    sums: &mut [[Vector<D>; P]; N],
    quads: &[Quad; N],
    word: usize,
    right: [&[f32; LANES]; P],
) {
    let floats = dot.floats();
    for (sums, quad) in sums.iter_mut().zip(quads) {
        let left = floats.splat(quad[word]);
        for (sum, right) in sums.iter_mut().zip(right) {
            *sum = dot.step(left, floats.load(right), *sum);
        }
    }
    // Or the compiler runs one sum's steps in a row, each waiting for the last.
    std::hint::black_box(());
}

#[cold]
fn write_edge(sums: [f32; LANES], out: &mut [f32], write: Write) {
    for (out, sum) in out.iter_mut().zip(sums) {
        *out = if write == Write::Add { *out + sum } else { sum };
    }
}
