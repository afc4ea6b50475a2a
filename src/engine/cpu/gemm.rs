//! The blocked matrix product, on one thread.
//!
//! The right operand is read one panel at a time, `DEPTH` by `LANES`, into a buffer that stays in
//! the first-level cache. For quantized weights that is the only place where they exist as f32.

use std::cell::RefCell;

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

type Strip = [f32; DEPTH];

thread_local! {
    static SCRATCH: RefCell<(Vec<Strip>, Box<Panel>)> = RefCell::new((Vec::new(), Box::new(Panel::new())));
}

/// The height that cuts `rows` into equal parts, none more than one copy holds.
pub fn balanced_height(rows: usize) -> usize {
    rows.div_ceil(rows.div_ceil(ROWS).max(1)).next_multiple_of(12).max(1)
}

/// out = left · right, or out += left · right.
pub fn multiply(level: Level, left: View, right: &dyn Panels, out: &mut Grid, write: Write) {
    SCRATCH.with_borrow_mut(|(strips, panel)| {
        let height = balanced_height(left.rows);
        if strips.len() < height {
            strips.reserve_exact(ROWS - strips.len());
            strips.resize(height, [0.0; DEPTH]);
        }
        for first_row in (0..left.rows).step_by(height) {
            let strips = &mut strips[..height.min(left.rows - first_row)];
            for first in (0..left.cols).step_by(DEPTH) {
                let depth = DEPTH.min(left.cols - first);
                copy_strips(left.rows(first_row, strips.len()).cols(first, depth), strips);
                let write = if first == 0 { write } else { Write::Add };
                for first_col in (0..out.cols).step_by(LANES) {
                    right.fill(level, first, first_col, panel);
                    let mut target = Target { out, row: first_row, first_col, write };
                    let panel = &panel.0[..depth];
                    dispatch!(level, simd => times_panel(simd, strips, panel, &mut target));
                }
            }
        }
    });
}

fn copy_strips(left: View, strips: &mut [Strip]) {
    for (row, strip) in strips.iter_mut().enumerate() {
        if left.col_stride == 1 {
            strip[..left.cols].copy_from_slice(left.row(row));
        } else {
            let values = left.values[row * left.row_stride..].iter().step_by(left.col_stride);
            strip[..left.cols].iter_mut().zip(values).for_each(|(out, value)| *out = *value);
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
fn times_panel<S: Simd>(
    simd: S,
    mut strips: &[Strip],
    panel: &[[f32; LANES]],
    target: &mut Target,
) {
    // As many rows at a time as there are registers for their sums.
    if simd::is_wide(simd.level()) {
        strips = times_rows::<S, 12>(simd, strips, panel, target);
    }
    strips = times_rows::<S, 6>(simd, strips, panel, target);
    match strips.len() {
        5 => times_rows::<S, 5>(simd, strips, panel, target),
        4 => times_rows::<S, 4>(simd, strips, panel, target),
        3 => times_rows::<S, 3>(simd, strips, panel, target),
        2 => times_rows::<S, 2>(simd, strips, panel, target),
        _ => times_rows::<S, 1>(simd, strips, panel, target),
    };
}

/// Multiplies `N` strips at a time, and returns those left over.
#[inline(always)]
fn times_rows<'a, S: Simd, const N: usize>(
    simd: S,
    strips: &'a [Strip],
    panel: &[[f32; LANES]],
    target: &mut Target,
) -> &'a [Strip] {
    let (blocks, rest) = strips.as_chunks::<N>();
    for block in blocks {
        let mut sums = [f32x16::splat(simd, 0.0); N];
        for (k, lanes) in (0..DEPTH).zip(panel) {
            let lanes = f32x16::load_array_ref(simd, lanes);
            for (sum, strip) in sums.iter_mut().zip(block) {
                *sum = f32x16::splat(simd, strip[k]).mul_add(lanes, *sum);
            }
        }
        for sum in sums {
            let out = &mut target.out.row(target.row)[target.first_col..];
            target.row += 1;
            match (out.first_chunk_mut(), target.write) {
                (Some(out), Write::Replace) => sum.store_array(out),
                (Some(out), Write::Add) => {
                    (f32x16::load_array_ref(simd, out) + sum).store_array(out)
                }
                (None, write) => write_edge(sum.to_array(), out, write),
            }
        }
    }
    rest
}

#[cold]
fn write_edge(sums: [f32; LANES], out: &mut [f32], write: Write) {
    for (out, sum) in out.iter_mut().zip(sums) {
        *out = if write == Write::Add { *out + sum } else { sum };
    }
}
