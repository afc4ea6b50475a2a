//! What each of MLX's operations does to memory.
//!
//! A view costs nothing. Some kernels write over an input that nothing else holds, and some make
//! buffers for themselves.

use super::ledger::{Element, Shape, ValueType};
use super::machine::Chip;
use super::{Device, strides};

const SORTED_IN_ONE_BLOCK: usize = 2048;

#[derive(Clone, PartialEq)]
pub enum Primitive {
    Reshape,
    Transpose(Shape),
    Broadcast,
    Slice,
    Contiguous,
    /// Its first input under another name.
    Alias,
    /// A step inside a compiled kernel, whose result is never stored.
    Fused,
    Elementwise,
    OverFirstInput,
    Scan,
    Norm,
    Matmul,
    QuantizedMatmul,
    Convolution,
    /// Along this axis. A partition is one too.
    Sort(usize),
    /// Any other, which makes its output and nothing more.
    Kernel,
}

/// An evaluated array, as far as an operation's choices depend on it.
pub struct Operand<'a> {
    pub shape: &'a [usize],
    pub strides: &'a [usize],
    pub values: ValueType,
    /// Whether it is all of its buffer.
    pub fills_its_buffer: bool,
}

/// The names of MLX's primitives that work element by element.
const ELEMENTWISE: &str = "Abs Add ArcTan2 AsType BitwiseBinary Ceil Cos Divide Equal Erf Exp Expm1 \
    Floor Greater GreaterEqual Less LessEqual Log Log1p LogAddExp LogicalAnd LogicalNot LogicalOr \
    Maximum Minimum Multiply Negative NotEqual Power Remainder Round Select Sigmoid Sign Sin Sqrt \
    Square Subtract Tanh";

impl Primitive {
    /// By its name in an exported graph. Only a transposition and a sort have `axes`.
    pub fn named(name: &str, axes: Shape) -> Self {
        match name {
            "Reshape" | "Flatten" | "Unflatten" | "ExpandDims" | "Squeeze" => Self::Reshape,
            "Transpose" => Self::Transpose(axes),
            "Broadcast" => Self::Broadcast,
            "Slice" | "Split" => Self::Slice,
            "Contiguous" => Self::Contiguous,
            "Depends" | "StopGradient" | "Copy" | "CustomTransforms" | "View" | "AsStrided" => {
                Self::Alias
            }
            "Softmax" | "SliceUpdate" | "Scatter" | "ScatterAxis" | "Rowwise" => {
                Self::OverFirstInput
            }
            "Scan" => Self::Scan,
            "Matmul" => Self::Matmul,
            "QuantizedMatmul" | "GatherQMM" => Self::QuantizedMatmul,
            "Sort" | "ArgSort" | "Partition" | "ArgPartition" => {
                Self::Sort(axes.first().copied().unwrap_or(0))
            }
            "Convolution" => Self::Convolution,
            _ if ELEMENTWISE.split(' ').any(|it| it == name) => Self::Elementwise,
            _ => Self::Kernel,
        }
    }

    /// Whether the output is its first input carried on, as a cache is by a slice or an update.
    pub fn continues_its_input(&self) -> bool {
        use Primitive::*;
        matches!(self, Reshape | Transpose(_) | Slice | Contiguous | Alias | OverFirstInput)
    }

    /// The strides of an output of `shape`, if it is a view of the `first` input.
    pub fn view(&self, first: &Operand, shape: &[usize]) -> Option<Shape> {
        match self {
            Self::Reshape => strides::reshaped(first.shape, first.strides, shape),
            Self::Transpose(axes) => {
                axes.iter().map(|&axis| first.strides.get(axis).copied()).collect()
            }
            Self::Broadcast => {
                let added = std::iter::repeat_n(0, shape.len().saturating_sub(first.shape.len()));
                let own = first.shape.iter().zip(first.strides);
                Some(
                    added
                        .chain(own.map(|(&size, &stride)| if size == 1 { 0 } else { stride }))
                        .collect(),
                )
            }
            Self::Slice => Some(first.strides.into()),
            Self::Contiguous
                if first.fills_its_buffer && strides::is_row_major(shape, first.strides) =>
            {
                Some(first.strides.into())
            }
            Self::Alias => Some(strides::row_major(shape)),
            _ => None,
        }
    }

    /// How many of its first inputs it may write over.
    pub fn overwritable_inputs(&self, device: Device) -> usize {
        match self {
            Self::Elementwise => usize::MAX,
            Self::OverFirstInput => 1,
            Self::Scan | Self::Norm => usize::from(device == Device::Metal),
            _ => 0,
        }
    }

    /// The buffers that it makes for itself, for an output of `shape` and `values`.
    pub fn scratch(
        &self,
        device: Device,
        chip: Chip,
        inputs: &[Operand],
        shape: &Shape,
        values: ValueType,
    ) -> Vec<(Shape, ValueType)> {
        let wide = |shape: &[usize]| (Shape::from(shape), Element::F32.into());
        let half = usize::from(values != Element::F32.into());
        match (self, device, inputs) {
            (Self::Matmul, ..) => {
                let copied = inputs.iter().filter(|input| !input.suits_a_product(device));
                let copy = |input: &Operand| {
                    let matrix = &input.shape[input.shape.len() - 2..];
                    (shape[..shape.len() - 2].iter().chain(matrix).copied().collect(), input.values)
                };
                let splits = device == Device::Metal && chip.has_matrix_units();
                let partial_sums =
                    split_along_k(inputs, shape).filter(|_| splits).map(|it| wide(&it));
                copied.map(copy).chain(partial_sums).collect()
            }
            (Self::QuantizedMatmul, ..) => {
                inputs.iter().filter(|it| !it.has_whole_rows(2)).map(Operand::copy).collect()
            }
            (Self::Convolution, Device::Metal, _) => inputs
                .iter()
                .filter(|it| !it.has_whole_rows(usize::MAX))
                .map(Operand::copy)
                .collect(),
            // It merges blocks back and forth between two copies of the values and of their indices.
            (Self::Sort(axis), Device::Metal, [input])
                if input.shape.get(*axis) > Some(&SORTED_IN_ONE_BLOCK) =>
            {
                let indices = (Shape::from(input.shape), Element::U32.into());
                vec![input.copy(), input.copy(), indices.clone(), indices]
            }
            // The CPU device has no kernel for the norm, and takes its squares in f32.
            (Self::Norm, Device::Cpu, _) => vec![wide(shape); 1 + 2 * half],
            // It pads and unrolls the input in f32, to convolve by a matrix product.
            (Self::Convolution, Device::Cpu, [input, Operand { shape: [_, taps, 1], .. }]) => {
                let unrolled = [&shape[..], &[*taps]].concat();
                [vec![wide(input.shape), wide(&unrolled)], vec![wide(shape); half]].concat()
            }
            _ => Vec::new(),
        }
    }
}

/// The shape of the partial sums of one product whose inner size is long enough to be split.
fn split_along_k(inputs: &[Operand], shape: &[usize]) -> Option<[usize; 3]> {
    let ([left, right], [.., cols]) = (inputs, shape) else { return None };
    let (inner, rows) = (*left.shape.last()?, shape.iter().product::<usize>() / cols.max(&1));
    let is_one_matrix = right
        .shape
        .iter()
        .zip(right.strides)
        .rev()
        .skip(2)
        .all(|(&size, &stride)| size == 1 || stride == 0);
    (is_one_matrix && rows > 1 && inner >= 3 * rows.max(*cols))
        .then(|| [inner.div_ceil(4096).max(2), rows, *cols])
}

impl Operand<'_> {
    fn copy(&self) -> (Shape, ValueType) {
        (self.shape.into(), self.values)
    }

    /// Whether its last `axes` are laid out row after row.
    fn has_whole_rows(&self, axes: usize) -> bool {
        let first = self.shape.len().saturating_sub(axes);
        self.strides.contains(&0)
            || strides::is_row_major(&self.shape[first..], &self.strides[first..])
    }

    fn suits_a_product(&self, device: Device) -> bool {
        let ([.., rows, cols], [.., row_stride, col_stride]) = (self.shape, self.strides) else {
            return true;
        };
        match device {
            Device::Metal => *row_stride == 1 || *col_stride == 1,
            _ => (row_stride, *col_stride) == (cols, 1) || (*row_stride, col_stride) == (1, rows),
        }
    }
}
