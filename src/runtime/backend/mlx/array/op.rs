//! The operations of MLX that the kernels use, and the shape and type of each one's result.

use std::ops::Range;

use super::Array;
use crate::trace::ledger::{Element, Shape};

#[derive(Clone, Copy)]
pub enum Unary {
    Exp,
    Negative,
    Sigmoid,
    Square,
    Cos,
    Sin,
}

/// Both inputs have one type, and their shapes broadcast.
#[derive(Clone, Copy)]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    Maximum,
    Minimum,
    LogAddExp,
    GreaterEqual,
}

/// How a quantized matrix is packed. Its arrays are the codes, the scales and, if affine, the biases.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "mlx"), expect(dead_code))]
pub struct Packing {
    pub bits: usize,
    pub group: usize,
    pub affine: bool,
}

/// Which values each entry of a cumulative sum adds up.
#[derive(Clone, Copy, PartialEq)]
pub enum Span {
    UpToAndIncluding,
    After,
}

// Only MLX itself reads the fields that do not bear on a shape.
#[cfg_attr(not(feature = "mlx"), expect(dead_code))]
pub enum Op {
    Zeros(Shape, Element),
    Arange(Range<usize>, Element),
    Unary(Unary),
    Binary(Binary),
    /// Of a condition, the value where it holds, and the value where it does not.
    Select,
    Cast(Element),
    Contiguous,
    Reshape(Shape),
    Transpose(Shape),
    Slice {
        axis: usize,
        range: Range<usize>,
    },
    /// The first input, with the second written into it from `first` on.
    Update {
        axis: usize,
        first: usize,
    },
    /// The rows of the first input that the second lists.
    Take,
    Concatenate {
        axis: usize,
    },
    CumulativeSum {
        axis: usize,
        span: Span,
    },
    Sum {
        axis: usize,
    },
    /// Over the last axis, accumulated in f32.
    Softmax,
    /// Over the last axis, with no gain.
    RmsNorm {
        eps: f32,
    },
    Matmul,
    /// Of [rows, 1, in], [experts, in, out] and each row's expert, sorted.
    GatherMatmul,
    /// x · wᵀ, of x, the sorted experts if `gathered`, and the arrays of w.
    QuantizedMatmul {
        packing: Packing,
        gathered: bool,
    },
    Dequantize(Packing, Element),
    /// Depthwise and unpadded, of [1, tokens, channels] and [channels, kernel, 1].
    Convolve,
    /// Causal, of q, k and v as [1, heads, tokens, head size].
    FusedAttention {
        scale: f32,
    },
}

impl Op {
    pub(super) fn shape(&self, inputs: &[&Array]) -> Shape {
        let of = |index: usize| &inputs[index].shape[..];
        let with = |axis: usize, size| {
            let mut shape = Shape::from_slice(of(0));
            shape[axis] = size;
            shape
        };
        let last = || of(0).len() - 1;
        match self {
            Self::Zeros(shape, _) | Self::Reshape(shape) => shape.clone(),
            Self::Arange(range, _) => Shape::from_slice(&[range.len()]),
            Self::Binary(_) => broadcast(of(0), of(1)),
            Self::Select => broadcast(&broadcast(of(0), of(1)), of(2)),
            Self::Transpose(axes) => axes.iter().map(|&axis| of(0)[axis]).collect(),
            Self::Slice { axis, range } => with(*axis, range.len()),
            Self::Take => with(0, of(1)[0]),
            Self::Concatenate { axis } => {
                with(*axis, inputs.iter().map(|input| input.shape[*axis]).sum())
            }
            Self::Sum { axis } => with(*axis, 1),
            Self::Matmul => {
                let (left, right) = (of(0).len() - 2, of(1).len() - 2);
                let mut shape = broadcast(&of(0)[..left], &of(1)[..right]);
                shape.extend([of(0)[left], of(1)[right + 1]]);
                shape
            }
            Self::GatherMatmul => with(last(), of(1)[2]),
            Self::QuantizedMatmul { gathered, .. } => {
                let codes = of(1 + usize::from(*gathered));
                with(last(), codes[codes.len() - 2])
            }
            Self::Dequantize(packing, _) => with(last(), of(0)[last()] * 32 / packing.bits),
            Self::Convolve => with(1, of(0)[1] + 1 - of(1)[1]),
            Self::Unary(_)
            | Self::Cast(_)
            | Self::Contiguous
            | Self::Update { .. }
            | Self::CumulativeSum { .. }
            | Self::Softmax
            | Self::RmsNorm { .. }
            | Self::FusedAttention { .. } => Shape::from_slice(of(0)),
        }
    }

    pub(super) fn element(&self, inputs: &[&Array]) -> Element {
        match self {
            Self::Zeros(_, element)
            | Self::Arange(_, element)
            | Self::Cast(element)
            | Self::Dequantize(_, element) => *element,
            Self::Binary(Binary::GreaterEqual) => Element::Bool,
            Self::Select => inputs[1].element,
            _ => inputs[0].element,
        }
    }
}

fn broadcast(first: &[usize], second: &[usize]) -> Shape {
    let (longer, shorter) =
        if first.len() < second.len() { (second, first) } else { (first, second) };
    let mut shape = Shape::from_slice(longer);
    for (size, &other) in shape.iter_mut().rev().zip(shorter.iter().rev()) {
        if *size == 1 {
            *size = other;
        }
    }
    shape
}
