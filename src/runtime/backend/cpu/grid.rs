//! Views of matrices inside flat buffers.

use std::marker::PhantomData;

/// A matrix to read, with any strides.
#[derive(Clone, Copy)]
pub struct View<'a, T = f32> {
    pub values: &'a [T],
    pub rows: usize,
    pub cols: usize,
    pub row_stride: usize,
    pub col_stride: usize,
}

impl<'a, T> View<'a, T> {
    pub fn new(values: &'a [T], cols: usize) -> Self {
        Self { values, rows: values.len() / cols, cols, row_stride: cols, col_stride: 1 }
    }

    pub fn rows(self, first: usize, rows: usize) -> Self {
        Self { values: &self.values[first * self.row_stride..], rows, ..self }
    }

    pub fn cols(self, first: usize, cols: usize) -> Self {
        Self { values: &self.values[first * self.col_stride..], cols, ..self }
    }

    pub fn transposed(self) -> Self {
        let Self { values, rows, cols, row_stride, col_stride } = self;
        Self { values, rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride }
    }

    /// Only for a view that is not transposed.
    pub fn row(&self, row: usize) -> &'a [T] {
        debug_assert_eq!(self.col_stride, 1);
        &self.values[row * self.row_stride..][..self.cols]
    }
}

/// A rectangle to write. Unlike slices, grids can split a matrix by columns between threads.
pub struct Grid<'a, T = f32> {
    start: *mut T,
    pub rows: usize,
    pub cols: usize,
    stride: usize,
    buffer: PhantomData<&'a mut [T]>,
}

// SAFETY: a grid is the only way to its elements, as a `&mut [T]` is.
unsafe impl<T: Send> Send for Grid<'_, T> {}

pub struct Tile<'a, T = f32> {
    pub first_row: usize,
    pub first_col: usize,
    pub grid: Grid<'a, T>,
}

impl<'a, T> Grid<'a, T> {
    pub fn new(values: &'a mut [T], cols: usize) -> Self {
        let rows = values.len() / cols;
        Self { start: values.as_mut_ptr(), rows, cols, stride: cols, buffer: PhantomData }
    }

    pub fn cols(self, first: usize, cols: usize) -> Self {
        assert!(first + cols <= self.cols);
        Self { start: self.start.wrapping_add(first), cols, ..self }
    }

    /// Disjoint rectangles of at most `rows` by `cols` that cover the grid, row by row.
    pub fn tiles(self, rows: usize, cols: usize) -> Vec<Tile<'a, T>> {
        let tile = |first_row: usize, first_col: usize| {
            let start = self.start.wrapping_add(first_row * self.stride + first_col);
            let (rows, cols) = (rows.min(self.rows - first_row), cols.min(self.cols - first_col));
            Tile { first_row, first_col, grid: Self { start, rows, cols, ..self } }
        };
        let first_rows = (0..self.rows).step_by(rows);
        first_rows
            .flat_map(|row| (0..self.cols).step_by(cols).map(move |col| tile(row, col)))
            .collect()
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: the row lies inside the borrowed buffer, and no other grid overlaps this one.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.cols) }
    }
}
