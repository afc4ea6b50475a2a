//! Activations, in f32 or in bf16.

use anyhow::Result;
use rayon::prelude::*;

use super::Cpu;
use super::buffer::Buffer;
use super::float::{Bf16, Float, convert};
use crate::trace::ledger::{Element, Label};

pub struct Tensor {
    pub(super) values: Values,
    pub(super) rows: usize,
    pub(super) cols: usize,
}

pub enum Values {
    Wide(Buffer),
    Narrow(Buffer<Bf16>),
}

/// Gets a row's index, the row, and room for a row of another tensor.
type RowChange<'a> = &'a (dyn Fn(usize, &mut [f32], &mut Vec<f32>) + Sync);

/// Evaluates `$body` with `$buffer` bound to the buffer, whichever its type.
macro_rules! with_buffer {
    ($values:expr, $buffer:ident => $body:expr) => {
        match $values {
            $crate::runtime::backend::cpu::tensor::Values::Wide($buffer) => $body,
            $crate::runtime::backend::cpu::tensor::Values::Narrow($buffer) => $body,
        }
    };
}
pub(super) use with_buffer;

/// Changes each row of `all` as f32, on all threads.
pub(super) fn edit_rows<T: Float>(all: &mut [T], cols: usize, change: RowChange) {
    let rows = all.par_chunks_mut(cols).enumerate().with_min_len(8);
    rows.for_each_init(<(Vec<f32>, Vec<f32>)>::default, |(own, other), (index, row)| {
        T::edit(row, own, |row| change(index, row, other));
    });
}

impl From<Buffer> for Values {
    fn from(buffer: Buffer) -> Self {
        Self::Wide(buffer)
    }
}

impl From<Buffer<Bf16>> for Values {
    fn from(buffer: Buffer<Bf16>) -> Self {
        Self::Narrow(buffer)
    }
}

impl Cpu {
    pub(super) fn typed<T: Float>(&self, label: Label, shape: &[usize]) -> Result<Buffer<T>> {
        self.allocate(label, shape, if size_of::<T>() == 2 { Element::Bf16 } else { Element::F32 })
    }

    pub(super) fn tensor_of(
        &self,
        label: Label,
        [rows, cols]: [usize; 2],
        is_narrow: bool,
    ) -> Result<Tensor> {
        let values = if is_narrow {
            self.typed::<Bf16>(label, &[rows, cols])?.into()
        } else {
            self.floats(label, &[rows, cols])?.into()
        };
        Ok(Tensor { values, rows, cols })
    }

    /// In the engine's type. One row, such as the last position's logits, is worth no rounding.
    pub(super) fn matrix(&self, label: Label, rows: usize, cols: usize) -> Result<Tensor> {
        self.tensor_of(label, [rows, cols], self.is_narrow && rows > 1)
    }
}

impl Tensor {
    pub(super) fn row<'a>(&'a self, index: usize, spare: &'a mut Vec<f32>) -> &'a [f32] {
        with_buffer!(&self.values, all => Float::widened(&all[index * self.cols..][..self.cols], spare))
    }

    /// On all threads.
    pub(super) fn edit_rows(&mut self, change: RowChange) {
        with_buffer!(&mut self.values, all => edit_rows(all, self.cols, change));
    }

    pub(super) fn to_vec(&self) -> Vec<f32> {
        with_buffer!(&self.values, all => all.iter().map(|value| value.widen()).collect())
    }

    pub(super) fn into_floats(self, cpu: &Cpu, label: Label) -> Result<Buffer> {
        match self.values {
            Values::Wide(buffer) => Ok(buffer),
            Values::Narrow(narrow) => {
                let mut wide = cpu.floats(label, &[self.rows, self.cols])?;
                convert(&narrow, &mut wide);
                Ok(wide)
            }
        }
    }

    /// For a state, which is always in f32.
    pub(super) fn floats_mut(&mut self) -> Result<&mut [f32]> {
        match &mut self.values {
            Values::Wide(buffer) => Ok(buffer),
            Values::Narrow(_) => anyhow::bail!("a state must be in f32"),
        }
    }

    /// Keeps the first `cols` columns, under another name, and gives the other memory back.
    pub(super) fn into_first_columns(self, cpu: &Cpu, label: Label, cols: usize) -> Result<Self> {
        fn shrink<T: Float>(
            cpu: &Cpu,
            all: Buffer<T>,
            label: Label,
            [rows, from, to]: [usize; 3],
        ) -> Result<Buffer<T>> {
            let mut all = all.into_vec();
            if cpu.is_dry() {
                return cpu.typed(label, &[rows, to]);
            }
            (1..rows).for_each(|row| all.copy_within(row * from..row * from + to, row * to));
            all.truncate(rows * to);
            all.shrink_to_fit();
            Ok(all.into())
        }
        let sizes = [self.rows, self.cols, cols];
        let values = with_buffer!(self.values, all => shrink(cpu, all, label, sizes)?.into());
        Ok(Self { values, rows: self.rows, cols })
    }
}
