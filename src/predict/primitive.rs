//! What each of MLX's operations does to memory.
//!
//! A view costs nothing. Some kernels write over an input that nothing else holds, and some make
//! buffers for themselves.

use super::ledger::{Element, Shape, ValueType};
use super::{Device, strides};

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
    Convolution,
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
    /// By its name in an exported graph. Only a transposition has `axes`.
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
                copied.map(copy).collect()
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

impl Operand<'_> {
    fn suits_a_product(&self, device: Device) -> bool {
        let ([.., rows, cols], [.., row_stride, col_stride]) = (self.shape, self.strides) else {
            return true;
        };
        match device {
            Device::Cpu => {
                (row_stride, *col_stride) == (cols, 1) || (*row_stride, col_stride) == (1, rows)
            }
            Device::Metal => *row_stride == 1 || *col_stride == 1,
        }
    }
}
