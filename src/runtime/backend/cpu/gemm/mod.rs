//! The blocked matrix product, on one thread.
//!
//! The right operand is read one panel at a time, `DEPTH` by `LANES`, into a buffer that stays in
//! the first-level cache. For quantized weights that is the only place where they are unpacked.
//! The left operand is copied in strips.

pub mod kernel;
pub mod left;
#[cfg(target_arch = "aarch64")]
pub mod neon;
mod strip;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use std::cell::RefCell;

use fearless_simd::dispatch;

use super::float::{Bf16, Float, convert};
use super::grid::{Grid, View};
use super::simd::Level;
use kernel::{Form, Product, Shortcuts};
use strip::{QUADS, Quad, Target, strips};

pub const LANES: usize = 16;
pub const DEPTH: usize = 256;
/// Rows of the left operand that are copied together, to stay in the second-level cache.
pub const ROWS: usize = 264;

#[repr(align(64))]
pub struct Panel(pub [[f32; LANES]; DEPTH]);

impl Panel {
    pub fn new() -> Self {
        Self([[0.0; LANES]; DEPTH])
    }

    /// Rounds its first `depth` rows to bf16, with two in each word.
    pub fn narrow(&mut self, level: Level, depth: usize) {
        if depth % 2 == 1 {
            self.0[depth] = [0.0; LANES];
        }
        dispatch!(level.vectors, _ => for word in 0..depth.div_ceil(2) {
            let (low, high) = (self.0[2 * word], self.0[2 * word + 1]);
            for (lane, out) in self.0[word].iter_mut().enumerate() {
                let [low, high] = [low[lane], high[lane]].map(|it| u32::from(Bf16::narrow(it)));
                *out = f32::from_bits(high << 16 | low);
            }
        });
    }
}

pub trait Panels {
    /// Writes the rows from `first_row` of the `LANES` columns from `first_col`. Lanes past the
    /// last column may hold anything.
    fn fill(&self, level: Level, form: Form, first_row: usize, first_col: usize, panel: &mut Panel);

    fn has_four_bit_codes(&self) -> bool {
        false
    }
}

impl<T: Float> Panels for View<'_, T> {
    fn fill(
        &self,
        level: Level,
        form: Form,
        first_row: usize,
        first_col: usize,
        panel: &mut Panel,
    ) {
        let (depth, lanes) = (DEPTH.min(self.rows - first_row), LANES.min(self.cols - first_col));
        let part = self.rows(first_row, depth).cols(first_col, lanes);
        if part.col_stride == 1 && lanes == LANES {
            for (row, out) in panel.0[..depth].iter_mut().enumerate() {
                convert(&part.row(row)[..LANES], out);
            }
        } else {
            for lane in 0..lanes {
                let column = &part.values[lane * part.col_stride..];
                for (row, out) in panel.0[..depth].iter_mut().enumerate() {
                    out[lane] = column[row * part.row_stride].widen();
                }
            }
        }
        if form == Form::Pairs {
            panel.narrow(level, depth);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    Replace,
    Add,
}

/// What each thread keeps: a copy of the left operand's rows, and two panels.
pub const SCRATCH_FLOATS: usize = ROWS * DEPTH + 2 * DEPTH * LANES;

thread_local! {
    static SCRATCH: RefCell<(Vec<Quad>, Box<[Panel; 2]>)> =
        RefCell::new((Vec::with_capacity(ROWS * QUADS), Box::new([Panel::new(), Panel::new()])));
}

/// Allocates this thread's scratch now, so that the peak does not depend on which threads get work.
pub fn reserve_scratch() {
    SCRATCH.with(|_| {});
}

/// The height that cuts `rows` into equal parts, none more than `most`, a multiple of 12.
pub fn balanced_height(rows: usize, most: usize) -> usize {
    rows.div_ceil(rows.div_ceil(most).max(1)).next_multiple_of(12).max(1)
}

/// out = left · right, or out += left · right. It takes any shortcut that `level` allows.
pub fn multiply<T: Float>(
    level: Level,
    left: View<T>,
    right: &dyn Panels,
    out: &mut Grid,
    write: Write,
) {
    let form = match level.allowed {
        Shortcuts { bytes: true, .. } if right.has_four_bit_codes() => Form::Bytes,
        Shortcuts { pairs: true, .. } => Form::Pairs,
        _ => Form::Floats,
    };
    let width = level.panels_at_once(form) * LANES;
    SCRATCH.with_borrow_mut(|(copy, panels)| {
        let height = balanced_height(left.rows, ROWS);
        if copy.len() < height * QUADS {
            copy.resize(height * QUADS, Quad::default());
        }
        for first_row in (0..left.rows).step_by(height) {
            let rows = height.min(left.rows - first_row);
            let copy = &mut copy[..rows * QUADS];
            for first in (0..left.cols).step_by(DEPTH) {
                let depth = DEPTH.min(left.cols - first);
                dispatch!(level.vectors, _ => for strip in strips(rows) {
                    let part = left.rows(first_row + strip.start, strip.len()).cols(first, depth);
                    left::copy(part, form, &mut copy[strip.start * QUADS..strip.end * QUADS]);
                });
                let write = if first == 0 { write } else { Write::Add };
                for first_col in (0..out.cols).step_by(width) {
                    let cols = (first_col..out.cols.min(first_col + width)).step_by(LANES);
                    for (panel, col) in panels.iter_mut().zip(cols) {
                        right.fill(level, form, first, col, panel);
                    }
                    let target = Target { out, row: first_row, first_col, write };
                    level.run(Product { copy, panels, form, depth, target });
                }
            }
        }
    });
}

#[test]
fn every_strip_height_and_edge_agrees_with_f64() {
    let mut rng = fastrand::Rng::with_seed(0);
    for rows in (1..=25).chain([ROWS + 7]) {
        let (depth, cols) = (rng.usize(1..2 * DEPTH), rng.usize(1..6 * LANES));
        let [left, right, start] = [rows * depth, depth * cols, rows * cols]
            .map(|len| (0..len).map(|_| rng.f32() - 0.5).collect::<Vec<_>>());
        let right = View::new(&right, cols);
        for left in [View::new(&left, depth), View::new(&left, rows).transposed()] {
            let at = |it: View, row: usize, col: usize| {
                f64::from(it.values[row * it.row_stride + col * it.col_stride])
            };
            let mut on_avx512 = None;
            for level @ Level { name, .. } in super::simd::available() {
                let mut out = start.clone();
                multiply(level, left, &right, &mut Grid::new(&mut out, cols), Write::Add);
                for (index, (&found, &start)) in out.iter().zip(&start).enumerate() {
                    let terms =
                        (0..depth).map(|k| at(left, index / cols, k) * at(right, k, index % cols));
                    let error = f64::from(found) - f64::from(start) - terms.sum::<f64>();
                    assert!(error.abs() < 1e-4, "{name}: {rows} by {depth} by {cols}: {error}");
                }
                match (name, &on_avx512) {
                    ("avx512", _) => on_avx512 = Some(out),
                    ("avx2", Some(wide)) => assert_eq!(&out, wide, "{rows} by {depth} by {cols}"),
                    _ => {}
                }
            }
        }
    }
}
