//! Arrays in MLX itself, through its C interface.
//!
//! mlx-rs owns the handles, but the calls are made here: it does not wrap them all, and it keeps
//! the text of an error to itself unless it made the call.

use std::ffi::{CStr, c_int};

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype, Stream};
use mlx_sys as sys;

use super::op::{Binary, Op, Packing, Span, Unary};
use crate::runtime::backend::mlx::runtime::check;
use crate::trace::ledger::Element;

const ABSENT: sys::mlx_array = sys::mlx_array { ctx: std::ptr::null_mut() };

fn dtype(element: Element) -> Dtype {
    match element {
        Element::F32 => Dtype::Float32,
        Element::F16 => Dtype::Float16,
        Element::Bf16 => Dtype::Bfloat16,
        Element::U32 => Dtype::Uint32,
        Element::U8 => Dtype::Uint8,
        Element::Bool => Dtype::Bool,
    }
}

fn ints(sizes: &[usize]) -> Result<Vec<c_int>> {
    let converted: Result<_, _> = sizes.iter().map(|&size| c_int::try_from(size)).collect();
    converted.map_err(|_| anyhow::anyhow!("an array of {sizes:?} is too large for MLX"))
}

/// An evaluated array whose bytes `fill` writes in place, so that they are never held twice.
pub fn filled(
    shape: &[usize],
    element: Element,
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Array> {
    let array = apply(&Op::Zeros(shape.into(), element), &[], shape, element)?;
    evaluate(&[&array])?;
    ensure_dense(&array)?;
    // SAFETY: the array is evaluated and dense, its buffer is in memory that the CPU shares with
    // the device, and nothing else refers to it yet.
    fill(unsafe {
        std::slice::from_raw_parts_mut(
            sys::mlx_array_data_uint8(array.as_ptr()).cast_mut(),
            array.nbytes(),
        )
    })?;
    Ok(array)
}

pub fn copied(shape: &[usize], element: Element, bytes: &[u8]) -> Result<Array> {
    let expected = shape.iter().product::<usize>() * element.bytes();
    ensure!(bytes.len() == expected, "{} bytes cannot fill an array of {shape:?}", bytes.len());
    // MLX reads whole values, so they must be aligned.
    let mut aligned = vec![0u32; expected.div_ceil(4)];
    bytemuck::cast_slice_mut(&mut aligned)[..expected].copy_from_slice(bytes);
    let shape = ints(shape)?;
    // SAFETY: `aligned` holds every value of the shape, and MLX copies them before it returns.
    let handle = unsafe {
        let (data, rank) = (aligned.as_ptr().cast(), shape.len() as c_int);
        sys::mlx_array_new_data(data, shape.as_ptr(), rank, dtype(element).into())
    };
    check(c_int::from(handle.ctx.is_null()))?;
    // SAFETY: the handle is new, and nothing else owns it.
    Ok(unsafe { Array::from_ptr(handle) })
}

/// The values of an evaluated f32 array.
pub fn floats(array: &Array) -> Result<Vec<f32>> {
    ensure_dense(array)?;
    ensure!(array.dtype() == Dtype::Float32, "MLX gave an array that is not f32");
    // SAFETY: the array is evaluated, dense and f32, and outlives the slice.
    let values = unsafe {
        std::slice::from_raw_parts(sys::mlx_array_data_float32(array.as_ptr()), array.size())
    };
    Ok(values.to_vec())
}

fn ensure_dense(array: &Array) -> Result<()> {
    let mut expected = 1;
    for (&size, &stride) in array.shape().iter().zip(array.strides()).rev() {
        ensure!(size == 1 || stride == expected, "MLX did not give a dense array");
        expected *= size as usize;
    }
    Ok(())
}

pub fn evaluate(arrays: &[&Array]) -> Result<()> {
    // SAFETY: the list is valid during the call.
    check(with_list(arrays, |list| unsafe { sys::mlx_eval(list) }))
}

fn with_list(arrays: &[&Array], call: impl FnOnce(sys::mlx_vector_array) -> c_int) -> c_int {
    let handles: Vec<_> = arrays.iter().map(|array| array.as_ptr()).collect();
    // SAFETY: the handles are valid, and the list takes references of its own.
    let list = unsafe { sys::mlx_vector_array_new_data(handles.as_ptr(), handles.len()) };
    let status = call(list);
    // SAFETY: the list was made above, and is freed once.
    unsafe { sys::mlx_vector_array_free(list) };
    status
}

/// `shape` and `element` are what a dry run takes the result to be, so MLX must agree with them.
pub fn apply(op: &Op, inputs: &[&Array], shape: &[usize], element: Element) -> Result<Array> {
    let (mut out, shape) = (ABSENT, ints(shape)?);
    check(call(op, inputs, &shape, &mut out)?)?;
    // SAFETY: the call succeeded, so `out` is a new handle that nothing else owns.
    let array = unsafe { Array::from_ptr(out) };
    ensure!(
        array.shape() == shape && array.dtype() == dtype(element),
        "MLX gave {:?} {:?} where {element:?} {shape:?} was expected: please report this",
        array.dtype(),
        array.shape()
    );
    Ok(array)
}

/// Returns MLX's status.
fn call(op: &Op, inputs: &[&Array], shape: &[c_int], out: &mut sys::mlx_array) -> Result<c_int> {
    let stream = Stream::thread_local_or_default();
    let stream = stream.as_ptr();
    let input = |index: usize| inputs.get(index).map_or(ABSENT, |array| array.as_ptr());
    let (x, y, rank) = (input(0), input(1), shape.len());
    let optional = |element: Option<Element>| sys::mlx_optional_dtype {
        value: dtype(element.unwrap_or(Element::F32)).into(),
        has_value: element.is_some(),
    };
    // SAFETY: every handle and list outlives its call, each list has the length that is given with
    // it, and the only handles that are absent are those that MLX takes as optional.
    Ok(unsafe {
        match op {
            Op::Zeros(_, element) => {
                sys::mlx_zeros(out, shape.as_ptr(), rank, dtype(*element).into(), stream)
            }
            Op::Arange(range, element) => {
                let (start, end) = (range.start as f64, range.end as f64);
                sys::mlx_arange(out, start, end, 1.0, dtype(*element).into(), stream)
            }
            Op::Unary(Unary::Exp) => sys::mlx_exp(out, x, stream),
            Op::Unary(Unary::Negative) => sys::mlx_negative(out, x, stream),
            Op::Unary(Unary::Sigmoid) => sys::mlx_sigmoid(out, x, stream),
            Op::Unary(Unary::Square) => sys::mlx_square(out, x, stream),
            Op::Unary(Unary::Cos) => sys::mlx_cos(out, x, stream),
            Op::Unary(Unary::Sin) => sys::mlx_sin(out, x, stream),
            Op::Binary(Binary::Add) => sys::mlx_add(out, x, y, stream),
            Op::Binary(Binary::Subtract) => sys::mlx_subtract(out, x, y, stream),
            Op::Binary(Binary::Multiply) => sys::mlx_multiply(out, x, y, stream),
            Op::Binary(Binary::Maximum) => sys::mlx_maximum(out, x, y, stream),
            Op::Binary(Binary::Minimum) => sys::mlx_minimum(out, x, y, stream),
            Op::Binary(Binary::LogAddExp) => sys::mlx_logaddexp(out, x, y, stream),
            Op::Binary(Binary::GreaterEqual) => sys::mlx_greater_equal(out, x, y, stream),
            Op::Select => sys::mlx_where(out, x, y, input(2), stream),
            Op::Cast(element) => sys::mlx_astype(out, x, dtype(*element).into(), stream),
            Op::Contiguous => sys::mlx_contiguous(out, x, false, stream),
            Op::Reshape(_) => sys::mlx_reshape(out, x, shape.as_ptr(), rank, stream),
            Op::Transpose(axes) => {
                sys::mlx_transpose_axes(out, x, ints(axes)?.as_ptr(), rank, stream)
            }
            Op::Slice { axis, range } => {
                let [start, stop, step] = bounds(shape, *axis, range.start);
                let (start, stop, step) = (start.as_ptr(), stop.as_ptr(), step.as_ptr());
                sys::mlx_slice(out, x, start, rank, stop, rank, step, rank, stream)
            }
            Op::Update { axis, first } => {
                let [start, stop, step] = bounds(inputs[1].shape(), *axis, *first);
                let (start, stop, step) = (start.as_ptr(), stop.as_ptr(), step.as_ptr());
                sys::mlx_slice_update(out, x, y, start, rank, stop, rank, step, rank, stream)
            }
            Op::Take => sys::mlx_take_axis(out, x, y, 0, stream),
            Op::Concatenate { axis } => with_list(inputs, |list| {
                sys::mlx_concatenate_axis(out, list, *axis as c_int, stream)
            }),
            Op::CumulativeSum { axis, span } => {
                let (axis, after) = (*axis as c_int, *span == Span::After);
                sys::mlx_cumsum_axis(out, x, axis, after, !after, optional(None), stream)
            }
            Op::Sum { axis } => sys::mlx_sum_axis(out, x, *axis as c_int, true, stream),
            Op::Softmax => sys::mlx_softmax_axis(out, x, -1, true, stream),
            Op::RmsNorm { eps } => sys::mlx_fast_rms_norm(out, x, ABSENT, *eps, stream),
            Op::Matmul => sys::mlx_matmul(out, x, y, stream),
            Op::GatherMatmul => sys::mlx_gather_mm(out, x, y, ABSENT, input(2), true, stream),
            Op::QuantizedMatmul { packing, gathered: false } => {
                let ((group, bits, mode), [scales, biases]) = (format(packing), [2, 3].map(input));
                sys::mlx_quantized_matmul(
                    out,
                    x,
                    y,
                    scales,
                    biases,
                    true,
                    group,
                    bits,
                    mode.as_ptr(),
                    stream,
                )
            }
            Op::QuantizedMatmul { packing, gathered: true } => {
                let ((group, bits, mode), [w, scales, biases]) =
                    (format(packing), [2, 3, 4].map(input));
                let mode = mode.as_ptr();
                sys::mlx_gather_qmm(
                    out, x, w, scales, biases, ABSENT, y, true, group, bits, mode, true, stream,
                )
            }
            Op::Dequantize(packing, element) => {
                let ((group, bits, mode), to) = (format(packing), optional(Some(*element)));
                let mode = mode.as_ptr();
                sys::mlx_dequantize(out, x, y, input(2), group, bits, mode, ABSENT, to, stream)
            }
            Op::Convolve => sys::mlx_conv1d(out, x, y, 1, 0, 1, shape[2], stream),
            Op::FusedAttention { scale } => {
                let (v, mask) = (input(2), c"causal".as_ptr());
                sys::mlx_fast_scaled_dot_product_attention(
                    out, x, y, v, *scale, mask, ABSENT, ABSENT, false, stream,
                )
            }
        }
    })
}

/// The start, stop and step on each axis of a part of `shape` that begins at `first` on `axis`.
fn bounds(shape: &[c_int], axis: usize, first: usize) -> [Vec<c_int>; 3] {
    let (mut start, mut stop) = (vec![0; shape.len()], shape.to_vec());
    start[axis] = first as c_int;
    stop[axis] += first as c_int;
    [start, stop, vec![1; shape.len()]]
}

/// The group size, the bits and the mode.
fn format(packing: &Packing) -> (sys::mlx_optional_int, sys::mlx_optional_int, &'static CStr) {
    let int = |value: usize| sys::mlx_optional_int { value: value as c_int, has_value: true };
    (int(packing.group), int(packing.bits), if packing.affine { c"affine" } else { c"mxfp4" })
}
