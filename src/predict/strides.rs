//! How an array lies in its buffer, which decides whether MLX can use it without a copy.

use super::ledger::Shape;

/// The strides of an array whose rows lie one after another.
pub fn row_major(shape: &[usize]) -> Shape {
    let mut strides = Shape::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
    }
    strides
}

/// Whether its values lie row after row.
pub fn is_row_major(shape: &[usize], strides: &[usize]) -> bool {
    let dense = row_major(shape);
    (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == dense[axis])
}

/// The strides that show the same values in the shape `new`. `None` where that takes a copy.
pub fn reshaped(shape: &[usize], strides: &[usize], new: &[usize]) -> Option<Shape> {
    if shape.contains(&0) {
        return Some(row_major(new));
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
