//! The blocked matrix product, on one thread.
//!
//! The right operand is read one panel at a time, `DEPTH` by `LANES`, into a buffer that stays in
//! the first-level cache. For quantized weights that is the only place where they exist as f32.
//! The left operand is copied in strips of a few rows, whose sums fit in registers. A strip's rows
//! are interleaved, so that the processor fetches it ahead as one stream.

use std::cell::RefCell;
use std::ops::Range;

use fearless_simd::{Level, dispatch, f32x16, prelude::*};

use super::grid::{Grid, View};
use super::simd;

pub const LANES: usize = 16;
pub const DEPTH: usize = 256;
/// Rows of the left operand that are copied together, to stay in the second-level cache.
const ROWS: usize = 264;

#[repr(align(64))]
pub struct Panel(pub [[f32; LANES]; DEPTH]);

impl Panel {
    pub fn new() -> Self {
        Self([[0.0; LANES]; DEPTH])
    }
}

pub trait Panels {
    /// Writes the rows from `first_row` of the `LANES` columns from `first_col`. Lanes past the
    /// last column may hold anything.
    fn fill(&self, level: Level, first_row: usize, first_col: usize, panel: &mut Panel);
}

impl Panels for View<'_> {
    fn fill(&self, _: Level, first_row: usize, first_col: usize, panel: &mut Panel) {
        let (depth, lanes) = (DEPTH.min(self.rows - first_row), LANES.min(self.cols - first_col));
        let part = self.rows(first_row, depth).cols(first_col, lanes);
        if part.col_stride == 1 && lanes == LANES {
            for (row, out) in panel.0[..depth].iter_mut().enumerate() {
                out.copy_from_slice(part.row(row));
            }
            return;
        }
        for lane in 0..lanes {
            let column = &part.values[lane * part.col_stride..];
            for (row, out) in panel.0[..depth].iter_mut().enumerate() {
                out[lane] = column[row * part.row_stride];
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    Replace,
    Add,
}

/// Neighbours in one row of the left operand, and one turn of the inner loop.
type Quad = [f32; 4];
const QUADS: usize = DEPTH / 4;

thread_local! {
    static SCRATCH: RefCell<(Vec<Quad>, Box<Panel>)> = RefCell::new((Vec::new(), Box::new(Panel::new())));
}

/// The height that cuts `rows` into equal parts, none more than one copy holds.
pub fn balanced_height(rows: usize) -> usize {
    rows.div_ceil(rows.div_ceil(ROWS).max(1)).next_multiple_of(12).max(1)
}

/// The rows of each strip. They are of about one height, since a short one leaves the FMA units waiting.
#[inline(always)]
fn strips(level: Level, rows: usize) -> impl Iterator<Item = Range<usize>> {
    let count = rows.div_ceil(if simd::is_wide(level) { 12 } else { 6 });
    let (height, taller) = (rows / count, rows % count);
    let start = move |strip: usize| strip * height + strip.min(taller);
    (0..count).map(move |strip| start(strip)..start(strip + 1))
}

/// out = left · right, or out += left · right.
pub fn multiply(level: Level, left: View, right: &dyn Panels, out: &mut Grid, write: Write) {
    SCRATCH.with_borrow_mut(|(copy, panel)| {
        let height = balanced_height(left.rows);
        if copy.len() < height * QUADS {
            copy.reserve_exact(ROWS * QUADS - copy.len());
            copy.resize(height * QUADS, Quad::default());
        }
        for first_row in (0..left.rows).step_by(height) {
            let rows = height.min(left.rows - first_row);
            let copy = &mut copy[..rows * QUADS];
            for first in (0..left.cols).step_by(DEPTH) {
                let depth = DEPTH.min(left.cols - first);
                for strip in strips(level, rows) {
                    let part = left.rows(first_row + strip.start, strip.len()).cols(first, depth);
                    interleave(part, &mut copy[strip.start * QUADS..strip.end * QUADS]);
                }
                let write = if first == 0 { write } else { Write::Add };
                for first_col in (0..out.cols).step_by(LANES) {
                    right.fill(level, first, first_col, panel);
                    let mut target = Target { out, row: first_row, first_col, write };
                    let panel = &panel.0[..depth];
                    dispatch!(level, simd => times_panel(simd, copy, panel, &mut target));
                }
            }
        }
    });
}

fn interleave(part: View, strip: &mut [Quad]) {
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

struct Target<'a, 'b> {
    out: &'a mut Grid<'b>,
    /// The next row to write.
    row: usize,
    first_col: usize,
    write: Write,
}

#[inline(always)]
fn times_panel<S: Simd>(simd: S, copy: &[Quad], panel: &[[f32; LANES]], target: &mut Target) {
    for rows in strips(simd.level(), copy.len() / QUADS) {
        let strip = &copy[rows.start * QUADS..rows.end * QUADS];
        macro_rules! by_height {
            ($($height:literal)*) => {
                match rows.len() {
                    $($height if $height <= 6 || simd::is_wide(simd.level()) => {
                        times_strip::<S, $height>(simd, strip.as_chunks().0, panel, target)
                    })*
                    height => unreachable!("a strip of {height} rows"),
                }
            };
        }
        by_height!(1 2 3 4 5 6 7 8 9 10 11 12);
    }
}

#[inline(always)]
fn times_strip<S: Simd, const N: usize>(
    simd: S,
    strip: &[[Quad; N]],
    panel: &[[f32; LANES]],
    target: &mut Target,
) {
    for row in target.row..target.row + N {
        let out = target.out.row(row).as_ptr().wrapping_add(target.first_col);
        simd::prefetch(out);
        simd::prefetch(out.wrapping_add(LANES - 1));
    }
    let mut sums = [f32x16::splat(simd, 0.0); N];
    let (turns, rest) = panel.as_chunks::<4>();
    for (quads, turn) in strip.iter().zip(turns) {
        accumulate(simd, &mut sums, quads, turn);
    }
    if let Some(quads) = strip.get(turns.len()) {
        accumulate(simd, &mut sums, quads, rest);
    }
    for sum in sums {
        let out = &mut target.out.row(target.row)[target.first_col..];
        target.row += 1;
        match (out.first_chunk_mut(), target.write) {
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

#[test]
fn every_strip_height_and_edge_agrees_with_f64() {
    let mut rng = fastrand::Rng::with_seed(0);
    for rows in (1..=25).chain([ROWS + 7]) {
        let (depth, cols) = (rng.usize(1..2 * DEPTH), rng.usize(1..3 * LANES));
        let [left, right, start] = [rows * depth, depth * cols, rows * cols]
            .map(|len| (0..len).map(|_| rng.f32() - 0.5).collect::<Vec<_>>());
        let right = View::new(&right, cols);
        for left in [View::new(&left, depth), View::new(&left, rows).transposed()] {
            let at = |it: View, row: usize, col: usize| {
                f64::from(it.values[row * it.row_stride + col * it.col_stride])
            };
            for (name, level) in simd::available() {
                let mut out = start.clone();
                multiply(level, left, &right, &mut Grid::new(&mut out, cols), Write::Add);
                for (index, (&found, &start)) in out.iter().zip(&start).enumerate() {
                    let terms =
                        (0..depth).map(|k| at(left, index / cols, k) * at(right, k, index % cols));
                    let error = f64::from(found) - f64::from(start) - terms.sum::<f64>();
                    assert!(error.abs() < 1e-4, "{name}: {rows} by {depth} by {cols}: {error}");
                }
            }
        }
    }
}
