//! Weight matrices in memory: the stored bits, reordered for the matrix product.
//!
//! A cell is `LANES` rows by `DEPTH` columns, with the rows' 32-bit words side by side, so that
//! one vector holds the same word of each row. Its codes come first, then its scales and biases.
//! Within a band of `BAND` rows, the cells of the same columns lie together, since a product reads
//! them one after another.

use std::cell::RefCell;

use anyhow::Result;
use rayon::prelude::*;

use super::Cpu;
use super::buffer::Buffer;
use super::float::{Float, convert};
use super::gemm::kernel::Form;
use super::gemm::{self, DEPTH, LANES, Panel, Panels, Write};
use super::grid::{Grid, View};
use super::simd::Level;
use super::unpack::{self, Words};
use crate::model::encoding::{Dtype, Encoding, MXFP4_GROUP};
use crate::model::stored::StoredMatrix;
use crate::trace::ledger::{Element, Label};

const BAND: usize = 256;
const TASKS_EACH: usize = 3;
/// The most outputs of one task, which adds to them once for each `DEPTH` columns, so they must stay
/// in the cache. Each thread has room to sum as many, for outputs that are kept in bf16.
pub const SUMS_FLOATS: usize = gemm::ROWS * 512;

thread_local! {
    static SUMS: RefCell<Vec<f32>> = RefCell::new(vec![0.0; SUMS_FLOATS]);
}

/// Allocates this thread's sums now, so that the peak does not depend on which threads get work.
pub fn reserve_sums() {
    SUMS.with(|_| {});
}

pub struct Packed {
    pub rows: usize,
    pub cols: usize,
    layout: Layout,
    multiplier: f32,
    words: Buffer<Words>,
}

#[derive(Clone, Copy)]
struct Layout {
    encoding: Encoding,
    cols: usize,
}

/// One expert's product, and how many such run at once.
#[derive(Clone, Copy)]
pub struct Job {
    pub expert: usize,
    pub beside: usize,
}

impl Job {
    pub const ALONE: Self = Self { expert: 0, beside: 1 };
}

impl Layout {
    fn has_four_bit_codes(self) -> bool {
        matches!(self.encoding, Encoding::Affine { bits: 4, .. })
    }

    /// The bytes of codes in `cols` columns of one row.
    fn code_bytes(self, cols: usize) -> usize {
        match self.encoding {
            Encoding::Dense(dtype) => cols * dtype.bytes(),
            Encoding::Affine { bits, .. } => cols * bits / 8,
            Encoding::Mxfp4 => cols / 2,
        }
    }

    /// The same for scales, with their biases.
    fn scale_bytes(self, cols: usize) -> usize {
        match self.encoding {
            Encoding::Dense(_) => 0,
            Encoding::Affine { group, scales, .. } => cols / group * 2 * scales.bytes(),
            Encoding::Mxfp4 => cols / MXFP4_GROUP,
        }
    }

    fn words(self, cols: usize) -> usize {
        self.code_bytes(cols).div_ceil(4) + self.scale_bytes(cols).div_ceil(4)
    }

    /// A cell's place in a band of `panels` panels, and how many of its words are codes.
    fn cell(
        self,
        panels: usize,
        panel: usize,
        first_col: usize,
    ) -> (std::ops::Range<usize>, usize) {
        let depth = DEPTH.min(self.cols - first_col);
        let start = panels * self.words(first_col) + panel * self.words(depth);
        (start..start + self.words(depth), self.code_bytes(depth).div_ceil(4))
    }
}

impl Packed {
    pub fn load(cpu: &Cpu, stored: &StoredMatrix) -> Result<Self> {
        let StoredMatrix { rows, cols, experts, encoding, multiplier, .. } = *stored;
        let layout = Layout { encoding, cols };
        let size = [experts, rows.next_multiple_of(LANES), layout.words(cols)];
        let mut words = cpu.allocate(Label::WEIGHTS, &size, Element::U32)?;
        let matrix_words = rows.div_ceil(LANES) * layout.words(cols);
        words.par_chunks_mut(matrix_words).enumerate().try_for_each(|(expert, matrix)| {
            let bands = matrix.par_chunks_mut(BAND / LANES * layout.words(cols)).enumerate();
            bands.try_for_each(|(index, band)| {
                read_band(stored, expert, index * BAND..rows.min((index + 1) * BAND), band)
            })
        })?;
        Ok(Self { rows, cols, layout, multiplier, words })
    }

    /// out = x · matrixᵀ, on all cores.
    pub fn apply<T: Float, U: Float>(&self, level: Level, x: &[T], out: &mut [U]) {
        self.apply_expert(level, Job::ALONE, x, out);
    }

    pub fn apply_expert<T: Float, U: Float>(&self, level: Level, job: Job, x: &[T], out: &mut [U]) {
        let x = View::new(x, self.cols);
        // Every task copies its part of `x`, and rounding it to bytes costs more than unpacking does.
        let in_bytes = level.allowed.bytes && self.layout.has_four_bit_codes();
        let height =
            gemm::balanced_height(x.rows, if in_bytes { gemm::ROWS / 2 } else { gemm::ROWS });
        let width = self.task_width(height, job.beside * x.rows.div_ceil(height));
        let tiles = Grid::new(out, self.rows).tiles(height, width);
        tiles.into_par_iter().with_max_len(1).for_each(|mut tile| {
            let rows = tile.first_col..tile.first_col + tile.grid.cols;
            let weights = Transposed { packed: self, expert: job.expert, rows };
            let (x, cols) = (x.rows(tile.first_row, tile.grid.rows), tile.grid.cols);
            let multiply = |sums: &mut Grid| {
                gemm::multiply(level, x, &weights, sums, Write::Replace);
                if self.multiplier != 1.0 {
                    for row in 0..sums.rows {
                        sums.row(row).iter_mut().for_each(|value| *value *= self.multiplier);
                    }
                }
            };
            if let Some(out) = U::as_wide(&mut tile.grid) {
                return multiply(out);
            }
            SUMS.with_borrow_mut(|sums| {
                let sums = &mut sums[..x.rows * cols];
                multiply(&mut Grid::new(sums, cols));
                fearless_simd::dispatch!(level.vectors, _ => for (row, sums) in sums.chunks(cols).enumerate() {
                    convert(sums, tile.grid.row(row));
                });
            });
        });
    }

    /// How many rows of the matrix one task takes. Wide tasks cost less, but each thread needs
    /// several for all to finish together. There are `parts_of_x` for each such part.
    fn task_width(&self, height: usize, parts_of_x: usize) -> usize {
        let wanted = (TASKS_EACH * rayon::current_num_threads()).div_ceil(parts_of_x.max(1));
        let parts = wanted.max(self.rows.div_ceil(SUMS_FLOATS / height / BAND * BAND));
        self.rows.div_ceil(parts).next_multiple_of(2 * LANES).max(BAND)
    }

    pub fn read_row(&self, level: Level, row: usize, out: &mut [f32]) {
        let (weights, mut panel) =
            (Transposed { packed: self, expert: 0, rows: 0..0 }, Panel::new());
        for (index, out) in out.chunks_mut(DEPTH).enumerate() {
            weights.fill(level, Form::Floats, index * DEPTH, row, &mut panel);
            out.iter_mut().zip(&panel.0).for_each(|(out, lanes)| *out = lanes[row % LANES]);
        }
    }

    /// The cell that holds `row` from `first_col`, and how many of its words are codes.
    fn cell(&self, expert: usize, row: usize, first_col: usize) -> (&[Words], usize) {
        let band = row - row % BAND;
        let first_panel = expert * self.rows.div_ceil(LANES) + band / LANES;
        let panels = BAND.min(self.rows - band).div_ceil(LANES);
        let (cell, code_words) = self.layout.cell(panels, row % BAND / LANES, first_col);
        (&self.words[first_panel * self.layout.words(self.cols)..][cell], code_words)
    }
}

/// Some rows of one matrix, as the right operand of a product.
struct Transposed<'a> {
    packed: &'a Packed,
    expert: usize,
    rows: std::ops::Range<usize>,
}

impl Panels for Transposed<'_> {
    fn has_four_bit_codes(&self) -> bool {
        self.packed.layout.has_four_bit_codes()
    }

    fn fill(
        &self,
        level: Level,
        form: Form,
        first_row: usize,
        first_col: usize,
        panel: &mut Panel,
    ) {
        let (packed, expert, row) = (self.packed, self.expert, self.rows.start + first_col);
        let (cell, code_words) = packed.cell(expert, row, first_row);
        let (codes, scales) = cell.split_at(code_words);
        match (form, packed.layout.encoding) {
            (Form::Bytes, Encoding::Affine { group, scales: dtype, .. }) => {
                unpack::cell_as_bytes(level, (group, dtype), codes, scales, panel);
            }
            (Form::Pairs, Encoding::Dense(Dtype::Bf16)) => {
                panel.0[..codes.len()].copy_from_slice(bytemuck::cast_slice(codes));
            }
            (_, encoding) => {
                unpack::cell(level, encoding, codes, scales, panel);
                if form == Form::Pairs {
                    panel.narrow(level, DEPTH.min(packed.cols - first_row));
                }
            }
        }
        // A product takes two cells at a time. The next two arrive while these are multiplied.
        let (next_row, next_col) = match row + 2 * LANES {
            next if next < self.rows.end => (next, first_row),
            _ => (self.rows.start + first_col % (2 * LANES), first_row + DEPTH),
        };
        if next_row < self.rows.end && next_col < packed.cols {
            packed
                .cell(expert, next_row, next_col)
                .0
                .iter()
                .for_each(|line| super::simd::prefetch(line));
        }
    }
}

fn read_band(
    stored: &StoredMatrix,
    expert: usize,
    rows: std::ops::Range<usize>,
    band: &mut [Words],
) -> Result<()> {
    let layout = Layout { encoding: stored.encoding, cols: stored.cols };
    let widths: Vec<_> =
        layout.encoding.planes(layout.cols).iter().map(|plane| plane.row_bytes()).collect();
    let mut planes: Vec<_> = widths.iter().map(|width| vec![0; LANES * width]).collect();
    let (panels, mut scales) = (rows.len().div_ceil(LANES), Vec::new());
    for (panel, first_row) in rows.clone().step_by(LANES).enumerate() {
        let lanes = LANES.min(rows.end - first_row);
        for (index, (plane, width)) in planes.iter_mut().zip(&widths).enumerate() {
            stored.read_rows(
                expert,
                index,
                first_row..first_row + lanes,
                &mut plane[..lanes * width],
            )?;
        }
        pair_scales(layout.encoding, &planes, &mut scales);
        let (code_width, scale_width) = (widths[0], layout.scale_bytes(layout.cols));
        for first_col in (0..layout.cols).step_by(DEPTH) {
            let (cell, code_words) = layout.cell(panels, panel, first_col);
            let (cell_codes, cell_scales) = band[cell].split_at_mut(code_words);
            for lane in 0..lanes {
                let codes = &planes[0][lane * code_width..][..code_width];
                set_lane(cell_codes, lane, &codes[layout.code_bytes(first_col)..]);
                let scales = &scales[lane * scale_width..][..scale_width];
                set_lane(cell_scales, lane, &scales[layout.scale_bytes(first_col)..]);
            }
        }
    }
    Ok(())
}

/// Puts each group's bias straight after its scale.
fn pair_scales(encoding: Encoding, planes: &[Vec<u8>], out: &mut Vec<u8>) {
    fn interleave<const N: usize>(planes: &[Vec<u8>], out: &mut Vec<u8>) {
        out.resize(2 * planes[1].len(), 0);
        let pairs = planes[1].as_chunks::<N>().0.iter().zip(planes[2].as_chunks::<N>().0);
        for (out, (scale, bias)) in
            out.as_chunks_mut::<N>().0.as_chunks_mut().0.iter_mut().zip(pairs)
        {
            *out = [*scale, *bias];
        }
    }
    match encoding {
        Encoding::Dense(_) => {}
        Encoding::Affine { scales, .. } if scales.bytes() == 2 => interleave::<2>(planes, out),
        Encoding::Affine { .. } => interleave::<4>(planes, out),
        Encoding::Mxfp4 => out.clone_from(&planes[1]),
    }
}

/// Fills one lane of `words` from the start of `bytes`, padding the last word with zeros.
fn set_lane(words: &mut [Words], lane: usize, bytes: &[u8]) {
    let (whole, rest) = bytes.as_chunks();
    for (word, bytes) in words.iter_mut().zip(whole) {
        word[lane] = u32::from_le_bytes(*bytes);
    }
    if let Some(word) = words.get_mut(whole.len()) {
        word[lane] = rest.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
    }
}

#[test]
fn every_shortcut_agrees_with_the_product_in_f32() {
    use crate::runtime::backend::cpu::float::Bf16;
    let mut rng = fastrand::Rng::with_seed(0);
    let affine = |bits, group| Encoding::Affine { bits, group, scales: Dtype::Bf16 };
    let encodings =
        [affine(4, 32), affine(4, 64), affine(4, 128), affine(8, 64), Encoding::Dense(Dtype::Bf16)];
    for (encoding, tokens) in
        encodings.into_iter().flat_map(|it| [1, 2, 3, 4, 5, 6, 31, 270].map(|tokens| (it, tokens)))
    {
        let is_dense = matches!(encoding, Encoding::Dense(_));
        let (rows, cols) =
            (rng.usize(1..600), if is_dense { rng.usize(1..600) } else { 128 * rng.usize(1..5) });
        let layout = Layout { encoding, cols };
        // As two bf16, each word is between -2 and 2.
        let word = |_| std::array::from_fn(|_| rng.u32(..) & 0x80FF_80FF | 0x3F00_3F00);
        let words: Vec<Words> = (0..rows.div_ceil(LANES) * layout.words(cols)).map(word).collect();
        let packed = Packed { rows, cols, layout, multiplier: 0.5, words: words.into() };
        let x: Vec<_> = (0..tokens * cols).map(|_| Bf16::narrow(rng.f32() - 0.5)).collect();
        let (mut exact, mut found) =
            (vec![0.0f32; tokens * rows], vec![Bf16::default(); tokens * rows]);
        packed.apply(super::simd::portable(), &x, &mut exact);
        let largest = exact.iter().fold(0.0f32, |most, it| most.max(it.abs()));
        for level in super::simd::available() {
            let allowed = level.shortcuts();
            assert!(allowed.bytes || !level.name.starts_with("avx"), "{}", level.name);
            packed.apply(Level { allowed, ..level }, &x, &mut found);
            let error =
                exact.iter().zip(&found).map(|(a, b)| (a - b.widen()).abs()).fold(0.0, f32::max);
            assert!(
                error < 0.02 * largest,
                "{}: {tokens} by {cols} by {rows}: {error} of {largest}",
                level.name
            );
        }
    }
}
