//! The primitives that MLX builds for each operation (`mlx/ops.cpp`), for a dry run.
//!
//! Views cost no memory, but they change the order of evaluation, and so what is alive together.

use std::rc::Rc;

use super::op::Op;
use crate::trace::ledger::{Element, Shape, ValueType};
use crate::trace::mlx::primitive::Primitive;
use crate::trace::mlx::{Graph, Inputs, Node};

pub fn of(
    graph: &Rc<Graph>,
    op: &Op,
    mut inputs: Inputs,
    shape: &Shape,
    values: ValueType,
) -> Rc<Node> {
    let view = |primitive, input: &Rc<Node>, shape: Shape| {
        if input.shape == shape {
            return input.clone();
        }
        graph.lazy(primitive, Inputs::from_elem(input.clone(), 1), shape, input.values)
    };
    let batch = &shape[..shape.len().saturating_sub(2)];
    let primitive = match op {
        Op::Zeros(..) => {
            inputs.push(view(Primitive::Broadcast, &graph.unlisted(&[], values), shape.clone()));
            Primitive::Full
        }
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) => {
            inputs.iter_mut().for_each(|it| *it = view(Primitive::Broadcast, it, shape.clone()));
            Primitive::Elementwise
        }
        Op::Matmul if inputs[1].shape.len() > 2 => {
            for input in &mut inputs {
                let matrix = &input.shape[input.shape.len() - 2..];
                *input = view(Primitive::Broadcast, input, [batch, matrix].concat().into());
            }
            Primitive::Matmul
        }
        Op::Take => {
            let mut with_an_axis = shape.clone();
            with_an_axis.insert(1, 1);
            let gathered = graph.lazy(Primitive::Kernel, inputs, with_an_axis, values);
            return view(Primitive::Reshape, &gathered, shape.clone());
        }
        Op::QuantizedMatmul { gathered: true, .. } => {
            let rows = Shape::from_slice(batch);
            let each_row = graph.lazy(Primitive::Kernel, Inputs::new(), rows, Element::U32.into());
            let experts = inputs.remove(1);
            inputs.extend([each_row, experts]);
            Primitive::GatherQuantizedMatmul
        }
        Op::QuantizedMatmul { packing, .. } => {
            Primitive::QuantizedMatmul { group: packing.group, is_transposed: true }
        }
        Op::Reshape(_) => return view(Primitive::Reshape, &inputs[0], shape.clone()),
        Op::Matmul => Primitive::Matmul,
        Op::Softmax => Primitive::Softmax,
        Op::Update { .. } => Primitive::Update,
        Op::CumulativeSum { .. } => Primitive::Scan,
        Op::RmsNorm { .. } => Primitive::Norm,
        Op::Contiguous => Primitive::Contiguous,
        Op::Transpose(axes) => Primitive::Transpose(axes.clone()),
        Op::Slice { .. } => Primitive::Slice(Shape::new()),
        Op::Concatenate { .. } => Primitive::Concatenate,
        Op::Convolve => Primitive::Convolution,
        Op::FusedAttention { .. } => Primitive::Attention,
        Op::Dequantize(..) => Primitive::Custom,
        Op::Arange(..) | Op::Sum { .. } | Op::GatherMatmul => Primitive::Kernel,
    };
    graph.lazy(primitive, inputs, shape.clone(), values)
}
