//! MLX's primitives, grouped by what they do to memory.

use crate::trace::ledger::Shape;

#[derive(Clone, PartialEq)]
pub enum Primitive {
    Reshape,
    /// With its permutation of the axes.
    Transpose(Shape),
    Broadcast,
    /// With its step along each axis.
    Slice(Shape),
    Split,
    Contiguous,
    /// Each output is the input at the same index, under another name.
    Alias,
    Elementwise,
    /// Several elementwise operations that `mx.compile` has fused.
    Compiled,
    Full,
    Concatenate,
    Pad,
    /// A copy of its first input, with a part of it replaced.
    Update,
    Scan,
    Softmax,
    Norm,
    /// With the number of dimensions that it rotates.
    Rope(usize),
    Attention,
    /// A kernel that takes only row-major inputs.
    Custom,
    Matmul,
    QuantizedMatmul {
        group: usize,
        is_transposed: bool,
    },
    GatherQuantizedMatmul,
    Convolution,
    /// Along this axis. A partition is a sort too.
    Sort(usize),
    /// Any other, which makes its output and nothing more.
    Kernel,
}

/// The primitives that work element by element (`is_fusable` in `compile.cpp`).
const ELEMENTWISE: &str = "Abs Add ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh AsType \
    BitwiseBinary BitwiseInvert Ceil Cos Cosh Divide Equal Erf ErfInv Exp Expm1 Floor Greater \
    GreaterEqual Less LessEqual Log Log1p LogAddExp LogicalAnd LogicalNot LogicalOr Maximum Minimum \
    Multiply Negative NotEqual Power Remainder Round Select Sigmoid Sign Sin Sinh Sqrt Square \
    Subtract Tan Tanh";

impl Primitive {
    /// From its name in an exported graph, and the arguments that `tracer.py` keeps for that name.
    pub fn named(name: &str, arguments: &[usize]) -> Self {
        let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
        match name {
            "Reshape" | "Flatten" | "Unflatten" | "ExpandDims" | "Squeeze" => Self::Reshape,
            "Transpose" => Self::Transpose(arguments.into()),
            "Broadcast" => Self::Broadcast,
            "Slice" => Self::Slice(arguments.into()),
            "Split" => Self::Split,
            "Contiguous" => Self::Contiguous,
            "Depends" | "StopGradient" | "Copy" | "CustomTransforms" | "View" | "AsStrided" => {
                Self::Alias
            }
            "Full" => Self::Full,
            "Concatenate" => Self::Concatenate,
            "Pad" => Self::Pad,
            "SliceUpdate" | "DynamicSliceUpdate" | "Scatter" | "ScatterAxis" => Self::Update,
            "Scan" => Self::Scan,
            "Softmax" => Self::Softmax,
            "Norm" => Self::Norm,
            "Rope" => Self::Rope(argument(0)),
            "Attention" => Self::Attention,
            "Custom" | "Quantize" => Self::Custom,
            "Matmul" | "AddMM" => Self::Matmul,
            "QuantizedMatmul" => {
                Self::QuantizedMatmul { group: argument(0), is_transposed: argument(1) > 0 }
            }
            "GatherQMM" => Self::GatherQuantizedMatmul,
            "Sort" | "ArgSort" | "Partition" | "ArgPartition" => Self::Sort(argument(0)),
            "Convolution" => Self::Convolution,
            _ if ELEMENTWISE.split(' ').any(|it| it == name) => Self::Elementwise,
            _ => Self::Kernel,
        }
    }

    /// Whether the output is its first input carried on, as a cache is by a slice or an update.
    pub fn continues_its_input(&self) -> bool {
        use Primitive::*;
        matches!(self, Reshape | Transpose(_) | Slice(_) | Contiguous | Alias | Update | Softmax)
    }
}
