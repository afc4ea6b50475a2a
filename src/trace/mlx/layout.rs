//! How an array lies in its buffer, which decides whether MLX can use it without a copy.

use crate::trace::ledger::Shape;

/// The fields of these names in MLX's `array`.
#[derive(Clone)]
pub struct Layout {
    pub strides: Shape,
    /// The elements from its first to its last, with any gaps between them.
    pub data_size: usize,
    /// Whether there are no gaps. Its axes may still be permuted or broadcast.
    pub is_contiguous: bool,
}

pub fn elements(shape: &[usize]) -> usize {
    shape.iter().fold(1, |all, &size| size.saturating_mul(all))
}

impl Layout {
    pub fn row_major(shape: &[usize]) -> Self {
        Self { strides: row_strides(shape), data_size: elements(shape), is_contiguous: true }
    }

    pub fn is_row_major(&self, shape: &[usize]) -> bool {
        is_dense(shape.iter().zip(&self.strides).rev())
    }

    pub fn is_column_major(&self, shape: &[usize]) -> bool {
        is_dense(shape.iter().zip(&self.strides))
    }

    /// `shape` without what is only broadcast.
    pub fn stored_shape(&self, shape: &[usize]) -> Shape {
        let axes = shape.iter().zip(&self.strides);
        axes.map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size }).collect()
    }

    /// `None` where the `new` shape takes a copy.
    pub fn reshaped(&self, shape: &[usize], new: &[usize]) -> Option<Self> {
        Some(Self { strides: reshaped(shape, &self.strides, new)?, ..*self })
    }

    pub fn transposed(&self, axes: &[usize]) -> Option<Self> {
        let strides = axes.iter().map(|&axis| self.strides.get(axis).copied());
        Some(Self { strides: strides.collect::<Option<_>>()?, ..*self })
    }

    pub fn broadcast(&self, shape: &[usize], new: &[usize]) -> Self {
        let added = std::iter::repeat_n(0, new.len().saturating_sub(shape.len()));
        let own =
            shape.iter().zip(&self.strides).map(|(&size, &it)| if size == 1 { 0 } else { it });
        Self { strides: added.chain(own).collect(), ..*self }
    }

    /// A slice spans everything between its ends (`backend/common/slicing.cpp`). Missing `steps` are 1.
    pub fn sliced(&self, new: &[usize], steps: &[usize]) -> Self {
        let steps = steps.iter().chain(std::iter::repeat(&1));
        let strides: Shape = self.strides.iter().zip(steps).map(|(it, step)| it * step).collect();
        let spans = new.iter().zip(&strides).map(|(size, it)| it.saturating_mul(size.max(&1) - 1));
        let data_size = spans.fold(1, usize::saturating_add).min(self.data_size);
        let sliced = Self { strides, data_size, is_contiguous: true };
        Self { is_contiguous: elements(&sliced.stored_shape(new)) == data_size, ..sliced }
    }

    /// Unlike a slice, a part of a split counts only its own elements (`backend/common/common.cpp`).
    pub fn split(&self, new: &[usize]) -> Self {
        Self { data_size: elements(&self.stored_shape(new)), ..self.sliced(new, &[]) }
    }
}

fn row_strides(shape: &[usize]) -> Shape {
    (1..=shape.len()).map(|inner| elements(&shape[inner..]).max(1)).collect()
}

/// `axes` are sizes and strides, from the innermost axis out.
fn is_dense<'a>(mut axes: impl Iterator<Item = (&'a usize, &'a usize)>) -> bool {
    let mut expected = 1usize;
    axes.all(|(&size, &stride)| {
        let is_next = size == 1 || stride == expected;
        expected = expected.saturating_mul(size);
        is_next
    })
}

/// The strides that show the same values in the shape `new`. `None` where that takes a copy.
fn reshaped(shape: &[usize], strides: &[usize], new: &[usize]) -> Option<Shape> {
    if shape.contains(&0) {
        return Some(row_strides(new));
    }
    // Runs of axes that lie like one axis, as (size, stride), the innermost first.
    let mut runs: Vec<(usize, usize)> = Vec::with_capacity(shape.len());
    for (&size, &stride) in shape.iter().zip(strides).rev().filter(|(size, _)| **size > 1) {
        match runs.last_mut() {
            Some((inner_size, inner_stride))
                if stride == inner_size.saturating_mul(*inner_stride) =>
            {
                *inner_size = inner_size.saturating_mul(size);
            }
            _ => runs.push((size, stride)),
        }
    }
    let mut result = Shape::from_elem(1, new.len());
    let mut runs = runs.into_iter();
    let (mut left, mut stride) = (1, 1);
    for (axis, &size) in new.iter().enumerate().rev() {
        if size > 1 && left == 1 {
            (left, stride) = runs.next()?;
        }
        if !left.is_multiple_of(size) {
            return None;
        }
        result[axis] = stride;
        left /= size;
        stride = stride.saturating_mul(size);
    }
    Some(result)
}

#[test]
fn a_reshape_copies_only_where_it_joins_axes_that_lie_apart() {
    // Six columns out of ten.
    let (shape, strides) = ([4, 6], [10, 1]);
    assert_eq!(reshaped(&shape, &strides, &[2, 2, 3, 2]).unwrap()[..], [20, 10, 2, 1]);
    assert_eq!(reshaped(&shape, &strides, &[24]), None);
    assert_eq!(reshaped(&shape, &[6, 1], &[3, 8]).unwrap()[..], [8, 1]);
    assert_eq!(reshaped(&shape, &[1, 4], &[3, 8]), None);
}
