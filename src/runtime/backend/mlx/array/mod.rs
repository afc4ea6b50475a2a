//! Lazy arrays, either in MLX or in a dry run's graph. The kernels cannot tell which.

#[cfg(feature = "mlx")]
pub mod native;
pub mod op;
mod primitives;

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;

use crate::trace::ledger::{Element, Label, Shape};
use crate::trace::mlx::{Graph, Node};
use op::{Binary, Op, Span, Unary};

/// Where arrays are made.
#[derive(Clone)]
pub enum Backend {
    #[cfg(feature = "mlx")]
    Native,
    Dry(Rc<Graph>),
}

#[derive(Clone)]
pub struct Array {
    pub shape: Shape,
    pub element: Element,
    handle: Handle,
}

#[derive(Clone)]
enum Handle {
    #[cfg(feature = "mlx")]
    Native(mlx_rs::Array),
    Dry(Rc<Node>),
}

impl Backend {
    /// An array whose bytes `fill` writes in place. A dry run does not call it.
    pub fn filled(
        &self,
        label: Label,
        shape: &[usize],
        element: Element,
        #[cfg_attr(not(feature = "mlx"), expect(unused_variables))] fill: impl FnOnce(
            &mut [u8],
        )
            -> Result<()>,
    ) -> Result<Array> {
        let handle = match self {
            #[cfg(feature = "mlx")]
            Self::Native => Handle::Native(native::filled(shape, element, fill)?),
            Self::Dry(graph) => Handle::Dry(graph.filled(label, shape, element)),
        };
        Ok(Array { shape: Shape::from_slice(shape), element, handle })
    }

    /// A small array, copied from the host. A dry run does not ask for its `bytes`.
    pub fn constant(
        &self,
        shape: &[usize],
        element: Element,
        #[cfg_attr(not(feature = "mlx"), expect(unused_variables))] bytes: impl FnOnce() -> Vec<u8>,
    ) -> Result<Array> {
        let handle = match self {
            #[cfg(feature = "mlx")]
            Self::Native => Handle::Native(native::copied(shape, element, &bytes())?),
            Self::Dry(graph) => {
                Handle::Dry(graph.filled(Label::activations("constants"), shape, element))
            }
        };
        Ok(Array { shape: Shape::from_slice(shape), element, handle })
    }

    pub fn indices(&self, len: usize, values: impl Iterator<Item = u32>) -> Result<Array> {
        self.constant(&[len], Element::U32, || values.flat_map(u32::to_le_bytes).collect())
    }

    pub fn floats(
        &self,
        shape: &[usize],
        element: Element,
        values: impl IntoIterator<Item = f32>,
    ) -> Result<Array> {
        self.constant(shape, element, || {
            element.float().map(|dtype| dtype.encode(values)).unwrap_or_default()
        })
    }

    pub fn zeros(&self, shape: &[usize], element: Element) -> Result<Array> {
        self.apply(Op::Zeros(Shape::from_slice(shape), element), &[])
    }

    pub fn arange(&self, range: Range<usize>, element: Element) -> Result<Array> {
        self.apply(Op::Arange(range, element), &[])
    }

    /// [rows, cols]: whether the token of each row may see that of each column.
    pub fn causal_mask(&self, rows: Range<usize>, cols: Range<usize>) -> Result<Array> {
        let rows = self.arange(rows.clone(), Element::U32)?.reshape(&[rows.len(), 1])?;
        rows.binary(Binary::GreaterEqual, &self.arange(cols, Element::U32)?)
    }

    pub fn apply(&self, op: Op, inputs: &[&Array]) -> Result<Array> {
        let (shape, element) = (op.shape(inputs), op.element(inputs));
        let handle = match self {
            #[cfg(feature = "mlx")]
            Self::Native => {
                let inputs: Vec<_> = inputs.iter().filter_map(|input| input.native()).collect();
                Handle::Native(native::apply(&op, &inputs, &shape, element)?)
            }
            Self::Dry(graph) => {
                let inputs = inputs.iter().filter_map(|input| input.node()).cloned().collect();
                Handle::Dry(primitives::of(graph, &op, inputs, &shape, element.into()))
            }
        };
        Ok(Array { shape, element, handle })
    }

    pub fn evaluate(&self, arrays: &[&Array]) -> Result<()> {
        match self {
            #[cfg(feature = "mlx")]
            Self::Native => {
                native::evaluate(&arrays.iter().filter_map(|it| it.native()).collect::<Vec<_>>())?
            }
            Self::Dry(graph) => {
                graph.evaluate(arrays.iter().filter_map(|array| array.node()).cloned().collect())
            }
        }
        Ok(())
    }
}

impl Array {
    #[cfg(feature = "mlx")]
    fn native(&self) -> Option<&mlx_rs::Array> {
        match &self.handle {
            Handle::Native(array) => Some(array),
            Handle::Dry(_) => None,
        }
    }

    fn node(&self) -> Option<&Rc<Node>> {
        match &self.handle {
            #[cfg(feature = "mlx")]
            Handle::Native(_) => None,
            Handle::Dry(node) => Some(node),
        }
    }

    pub fn backend(&self) -> Backend {
        match &self.handle {
            #[cfg(feature = "mlx")]
            Handle::Native(_) => Backend::Native,
            Handle::Dry(node) => Backend::Dry(node.graph.clone()),
        }
    }

    /// Names this array in a ledger, and those that lead to it and have no name of their own.
    pub fn named(self, label: Label) -> Self {
        if let Some(node) = self.node() {
            node.label.set(Some(label));
        }
        self
    }

    /// Evaluates the array. A dry run has no values to give.
    pub fn to_host(&self) -> Result<Vec<f32>> {
        let dense = self.cast(Element::F32)?.contiguous()?;
        self.backend().evaluate(&[&dense])?;
        match &dense.handle {
            #[cfg(feature = "mlx")]
            Handle::Native(array) => native::floats(array),
            Handle::Dry(_) => Ok(Vec::new()),
        }
    }

    pub fn then(&self, op: Op, others: &[&Self]) -> Result<Self> {
        let mut inputs = smallvec::SmallVec::<[&Self; 5]>::from_slice(&[self]);
        inputs.extend_from_slice(others);
        self.backend().apply(op, &inputs)
    }

    /// `value` in this array's type, so that it does not promote the array.
    pub fn scalar(&self, value: f32) -> Result<Self> {
        self.backend().floats(&[], self.element, [value])
    }

    pub fn unary(&self, kind: Unary) -> Result<Self> {
        self.then(Op::Unary(kind), &[])
    }

    pub fn binary(&self, kind: Binary, other: &Self) -> Result<Self> {
        self.then(Op::Binary(kind), &[other])
    }

    pub fn add(&self, other: &Self) -> Result<Self> {
        self.binary(Binary::Add, other)
    }

    pub fn subtract(&self, other: &Self) -> Result<Self> {
        self.binary(Binary::Subtract, other)
    }

    pub fn multiply(&self, other: &Self) -> Result<Self> {
        self.binary(Binary::Multiply, other)
    }

    pub fn scaled(&self, factor: f32) -> Result<Self> {
        if factor == 1.0 { Ok(self.clone()) } else { self.multiply(&self.scalar(factor)?) }
    }

    pub fn exp(&self) -> Result<Self> {
        self.unary(Unary::Exp)
    }

    pub fn silu(&self) -> Result<Self> {
        self.multiply(&self.unary(Unary::Sigmoid)?)
    }

    /// This array where `mask` holds, and `elsewhere` where it does not.
    pub fn masked(&self, mask: &Self, elsewhere: f32) -> Result<Self> {
        mask.then(Op::Select, &[self, &self.scalar(elsewhere)?])
    }

    pub fn cast(&self, element: Element) -> Result<Self> {
        if self.element == element { Ok(self.clone()) } else { self.then(Op::Cast(element), &[]) }
    }

    pub fn contiguous(&self) -> Result<Self> {
        self.then(Op::Contiguous, &[])
    }

    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        self.then(Op::Reshape(Shape::from_slice(shape)), &[])
    }

    pub fn transpose(&self, axes: &[usize]) -> Result<Self> {
        self.then(Op::Transpose(Shape::from_slice(axes)), &[])
    }

    /// With its last two axes swapped.
    pub fn transposed(&self) -> Result<Self> {
        let mut axes: Shape = (0..self.shape.len()).collect();
        axes.swap(self.shape.len() - 2, self.shape.len() - 1);
        self.then(Op::Transpose(axes), &[])
    }

    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        if range.len() == self.shape[axis] {
            return Ok(self.clone());
        }
        self.then(Op::Slice { axis, range }, &[])
    }

    /// Writes `part` from `first` on. That takes no copy if nothing else refers to this array.
    pub fn update(&mut self, axis: usize, first: usize, part: &Self) -> Result<()> {
        let label = self.node().and_then(|node| node.label.get());
        *self = if part.shape == self.shape {
            part.clone()
        } else {
            self.then(Op::Update { axis, first }, &[part])?
        };
        if let Some(node) = self.node() {
            node.label.set(label);
        }
        Ok(())
    }

    /// A copy of the rows from `first` on. A slice would keep the whole array alive.
    pub fn copy_rows_from(&self, first: usize) -> Result<Self> {
        self.take(&self.backend().arange(first..self.shape[0], Element::U32)?)
    }

    pub fn take(&self, rows: &Self) -> Result<Self> {
        self.then(Op::Take, &[rows])
    }

    pub fn cumulative_sum(&self, axis: usize, span: Span) -> Result<Self> {
        self.then(Op::CumulativeSum { axis, span }, &[])
    }

    pub fn rms_norm(&self, eps: f32) -> Result<Self> {
        self.then(Op::RmsNorm { eps }, &[])
    }

    pub fn matmul(&self, other: &Self) -> Result<Self> {
        self.then(Op::Matmul, &[other])
    }
}
