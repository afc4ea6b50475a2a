//! The copies and partial sums that matrix products make.

use super::kernels::{Call, Operand, Plan, wide};
use super::layout::elements;
use crate::trace::Device;
use crate::trace::ledger::Shape;
use crate::trace::machine::{Chip, GpuSize};

impl Call<'_> {
    /// `backend/metal/matmul.cpp`.
    pub fn matmul(&self) -> Plan {
        let ([left, right, ..], [batch @ .., rows, cols]) = (self.inputs, &self.shape[..]) else {
            return self.fresh();
        };
        let factors = [(left, *rows == 1), (right, *cols == 1)].into_iter();
        let copied = factors.filter(|(it, is_vector)| !self.suits_a_product(it, *is_vector));
        let plan = self.fresh().with(copied.map(|(it, _)| it.copy()));
        let mut right_batch = right.shape.iter().zip(&right.layout.strides).rev().skip(2);
        let is_one_product = elements(batch) == 1
            || (left.is_row_major() && right_batch.all(|(&size, &it)| size == 1 || it == 0));
        let (rows, inner) = (rows * elements(batch), left.shape.last().copied().unwrap_or(0));
        if self.device != Device::Metal || !is_one_product || rows.min(*cols) == 1 {
            return plan;
        }
        plan.with(dense_splits(self.chip, rows, *cols, inner).map(|it| wide(&[it, rows, *cols])))
    }

    fn suits_a_product(&self, input: &Operand, is_vector: bool) -> bool {
        let ([.., rows, cols], [.., row_stride, col_stride]) =
            (input.shape, &input.layout.strides[..])
        else {
            return true;
        };
        let takes_gaps = self.device == Device::Metal && !is_vector;
        let is_dense = |size, stride| size == &1 || stride == &1;
        (is_dense(cols, col_stride) && (takes_gaps || row_stride == cols || *rows == 1))
            || (is_dense(rows, row_stride) && (takes_gaps || col_stride == rows || *cols == 1))
    }

    /// `backend/metal/quantized.cpp`. A `group` size is given where the product may be split along K.
    pub fn quantized_matmul(&self, group: Option<usize>) -> Plan {
        let plan = self.fresh().with(self.copies_unless(has_whole_rows));
        let (Some(group), [x, weights, ..], [.., cols], Device::Metal) =
            (group, self.inputs, &self.shape[..], self.device)
        else {
            return plan;
        };
        let (rows, inner) = (elements(self.shape) / cols, x.shape.last().copied().unwrap_or(0));
        let is_one_product = (weights.shape.len() == 2 && (x.is_row_major() || !has_whole_rows(x)))
            || x.shape.iter().nth_back(1) == Some(&rows);
        if !is_one_product || rows < fewest_matrix_rows(self.chip, inner.max(*cols)) {
            return plan;
        }
        // `qmm_splitk` aims at 512 threadgroups, with whole groups in each part.
        let (most, unit) =
            (512 / rows.div_ceil(32).saturating_mul(cols.div_ceil(32)), group.max(32));
        let splits = (2..=most).rfind(|splits| inner.is_multiple_of(splits * unit));
        plan.with(splits.map(|splits| (Shape::from_slice(&[splits, rows, *cols]), self.values)))
    }
}

/// `ensure_row_contiguous_matrix`.
fn has_whole_rows(input: &Operand) -> bool {
    match (input.shape, &input.layout.strides[..]) {
        ([.., rows, cols], [.., row_stride, col_stride]) => {
            (*rows == 1 || row_stride == cols) && (*cols == 1 || *col_stride == 1)
        }
        _ => true,
    }
}

/// The parts into which `steel_matmul_axpby` splits the inner dimension, if it does.
fn dense_splits(chip: Chip, rows: usize, cols: usize, inner: usize) -> Option<usize> {
    let longer = rows.max(cols);
    if chip.has_matrix_units() {
        let part = match inner {
            ..=1024 => inner / 2,
            1025..=2048 => 1024,
            2049..=4096 => 2048,
            _ => 4096,
        };
        let is_split = inner >= 3 * longer || (longer <= 1024 && inner > 2 * longer);
        return is_split.then(|| inner.div_ceil(part));
    }
    let tiles = |side: usize| rows.div_ceil(side).saturating_mul(cols.div_ceil(side));
    let most_tiles = if chip.gpu_size() >= GpuSize::Large { 2048 } else { 1024 };
    (tiles(16) <= most_tiles && inner >= longer.max(128))
        .then(|| (inner / 16 / tiles(32)).next_power_of_two().clamp(2, 32))
}

/// Fewer rows are multiplied as vectors (`get_qmv_batch_limit`). `side` is the weights' longer one.
fn fewest_matrix_rows(chip: Chip, side: usize) -> usize {
    let limits = match (chip.gpu_size(), chip.generation()) {
        (GpuSize::Ultra, _) => [32, 18, 12],
        (_, 5..) => [33, 25, 13],
        (_, 3..) => [13, 15, 13],
        _ => [14, 10, 6],
    };
    limits[usize::from(side > 2048) + usize::from(side > 4096)]
}
