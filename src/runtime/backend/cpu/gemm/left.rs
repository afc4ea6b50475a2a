//! Copying a strip of the left operand into the form that the inner loop reads.

use super::DEPTH;
use super::kernel::Form;
use super::strip::Quad;
use crate::runtime::backend::cpu::float::{Bf16, Float, convert};
use crate::runtime::backend::cpu::grid::View;

/// The values that are rounded to bytes with one scale. They make two quads: one of the even ones,
/// and one of the odd. Twice as many would nearly double the error in SmolLM2's predictions.
pub const RUN: usize = 32;

#[inline(always)]
pub fn copy<T: Float>(part: View<T>, form: Form, strip: &mut [Quad]) {
    if form == Form::Floats {
        return interleave(part, strip);
    }
    for row in 0..part.rows {
        // Only a scan has transposed operands, and it is in f32.
        let (mut values, own) = ([0.0; DEPTH], strip[row..].iter_mut().step_by(part.rows));
        convert(part.row(row), &mut values);
        match form {
            Form::Bytes => to_bytes(&values[..part.cols], own),
            _ => {
                let mut pairs: [Bf16; DEPTH] = [0; DEPTH];
                convert(&values, &mut pairs);
                own.zip(pairs.as_chunks::<8>().0)
                    .for_each(|(quad, eight)| *quad = bytemuck::cast(*eight));
            }
        }
    }
}

#[inline(always)]
fn interleave<T: Float>(part: View<T>, strip: &mut [Quad]) {
    let whole = if part.col_stride == 1 { part.cols / 4 } else { 0 };
    let mut turns = strip.chunks_exact_mut(part.rows);
    for (turn, quads) in (0..whole).zip(&mut turns) {
        for (row, quad) in quads.iter_mut().enumerate() {
            convert(&part.values[row * part.row_stride + 4 * turn..][..4], quad);
        }
    }
    for (first, quads) in (4 * whole..part.cols).step_by(4).zip(turns) {
        for step in 0..4.min(part.cols - first) {
            let column = &part.values[(first + step) * part.col_stride..];
            for (row, quad) in quads.iter_mut().enumerate() {
                quad[step] = column[row * part.row_stride].widen();
            }
        }
    }
}

/// A stored word's low nibbles are its even codes and its high ones the odd, so the bytes are too.
#[inline(always)]
fn to_bytes<'a>(values: &[f32], mut quads: impl Iterator<Item = &'a mut Quad>) {
    // Adding it leaves the nearest integer in the low bits.
    const ROUND: f32 = 1.5 * (1 << 23) as f32;
    // Its scale still has a finite inverse.
    const SMALLEST: f32 = 1e-30;
    for values in values.as_chunks::<RUN>().0 {
        // By their bits, so that NaN is the largest and reaches the output.
        let largest = values.iter().fold(0, |most, value| most.max(value.abs().to_bits()));
        let scale = f32::from_bits(largest.max(SMALLEST.to_bits())) / 127.0;
        let (inverse, mut sum) = (scale.recip(), 0i32);
        let mut bytes = [0i8; RUN];
        for (byte, value) in bytes.iter_mut().zip(values) {
            *byte = (value * inverse + ROUND).to_bits() as i8;
            sum += i32::from(*byte);
        }
        let mut halves = [[0u8; RUN / 2]; 2];
        for (index, pair) in bytemuck::cast::<_, [u16; RUN / 2]>(bytes).into_iter().enumerate() {
            (halves[0][index], halves[1][index]) = (pair as u8, (pair >> 8) as u8);
        }
        for (half, quad) in halves.into_iter().zip(&mut quads) {
            *quad = bytemuck::cast(half);
        }
        if let Some(quad) = quads.next() {
            *quad = [scale, scale * sum as f32, 0.0, 0.0];
        }
    }
}
