//! From a cell of stored words to a panel, sixteen rows at a time.

use fearless_simd::{dispatch, f32x16, i32x16, prelude::*, u32x16};

use super::gemm::left::RUN;
use super::gemm::{LANES, Panel};
use super::simd::Level;
use crate::model::encoding::{Dtype, Encoding};

/// The same word of each of a cell's rows.
pub type Words = [u32; LANES];

pub fn cell(
    level: Level,
    encoding: Encoding,
    codes: &[Words],
    scales: &[Words],
    panel: &mut Panel,
) {
    let out = &mut panel.0;
    match encoding {
        Encoding::Dense(dtype) => dispatch!(level.vectors, simd => dense(simd, dtype, codes, out)),
        Encoding::Affine { bits, group, scales: dtype } => {
            let groups = Groups { words: scales, dtype, runs_each: group / RUN };
            match bits {
                2 => dispatch!(level.vectors, simd => affine::<_, 2>(simd, codes, groups, out)),
                3 => dispatch!(level.vectors, simd => affine::<_, 3>(simd, codes, groups, out)),
                4 => dispatch!(level.vectors, simd => affine::<_, 4>(simd, codes, groups, out)),
                5 => dispatch!(level.vectors, simd => affine::<_, 5>(simd, codes, groups, out)),
                6 => dispatch!(level.vectors, simd => affine::<_, 6>(simd, codes, groups, out)),
                _ => dispatch!(level.vectors, simd => affine::<_, 8>(simd, codes, groups, out)),
            }
        }
        Encoding::Mxfp4 => dispatch!(level.vectors, simd => mxfp4(simd, codes, scales, out)),
    }
}

/// 4-bit codes as bytes. `Form::Bytes` describes them.
pub fn cell_as_bytes(
    level: Level,
    (group, dtype): (usize, Dtype),
    codes: &[Words],
    scales: &[Words],
    panel: &mut Panel,
) {
    let blocks = codes.as_chunks::<4>().0.iter().zip(panel.0.as_chunks_mut::<{ RUN / 4 + 4 }>().0);
    dispatch!(level.vectors, simd => for (index, (codes, out)) in blocks.enumerate() {
        let (bytes, last) = out.split_at_mut(RUN / 4);
        for (place, word) in codes.iter().enumerate() {
            let word = u32x16::load_array_ref(simd, word);
            (word & 0x0F0F_0F0F).bitcast::<f32x16<_>>().store_array(&mut bytes[place]);
            ((word >> 4) & 0x0F0F_0F0F).bitcast::<f32x16<_>>().store_array(&mut bytes[4 + place]);
        }
        let [scale, bias] = float_pair(simd, dtype, scales, index * RUN / group);
        scale.store_array(&mut last[0]);
        bias.store_array(&mut last[1]);
    });
}

/// Floats `2 · index` and `2 · index + 1` of each row.
#[inline(always)]
fn float_pair<S: Simd>(simd: S, dtype: Dtype, words: &[Words], index: usize) -> [f32x16<S>; 2] {
    if dtype == Dtype::F32 {
        let first = u32x16::load_array_ref(simd, &words[2 * index]);
        return [first.bitcast(), u32x16::load_array_ref(simd, &words[2 * index + 1]).bitcast()];
    }
    let word = u32x16::load_array_ref(simd, &words[index]);
    let (low, high) = (word << 16, word & 0xFFFF_0000);
    if dtype == Dtype::Bf16 {
        [low.bitcast(), high.bitcast()]
    } else {
        [from_f16(simd, low), from_f16(simd, high)]
    }
}

/// `bits` holds an f16 in its upper half.
#[inline(always)]
fn from_f16<S: Simd>(simd: S, bits: u32x16<S>) -> f32x16<S> {
    // The product moves the exponent's bias from 15 to 127, and normalises subnormals.
    let shifted: f32x16<S> = ((bits & 0x7FFF_0000) >> 3).bitcast();
    let magnitude = shifted * f32::from_bits((127 + 112) << 23);
    let special =
        magnitude.simd_ge(65536.0).select(u32x16::splat(simd, 0xFF << 23), u32x16::splat(simd, 0));
    (magnitude.bitcast::<u32x16<S>>() | special | (bits & 0x8000_0000)).bitcast()
}

#[inline(always)]
fn dense<S: Simd>(simd: S, dtype: Dtype, words: &[Words], out: &mut [[f32; LANES]]) {
    if dtype == Dtype::F32 {
        return out[..words.len()].copy_from_slice(bytemuck::cast_slice(words));
    }
    for (index, out) in (0..words.len()).zip(out.as_chunks_mut::<2>().0) {
        let [first, second] = float_pair(simd, dtype, words, index);
        first.store_array(&mut out[0]);
        second.store_array(&mut out[1]);
    }
}

#[derive(Clone, Copy)]
struct Groups<'a> {
    words: &'a [Words],
    dtype: Dtype,
    runs_each: usize,
}

#[inline(always)]
fn small_to_float<S: Simd>(code: u32x16<S>) -> f32x16<S> {
    code.bitcast::<i32x16<S>>().to_float()
}

#[inline(always)]
fn affine<S: Simd, const BITS: usize>(
    simd: S,
    codes: &[Words],
    groups: Groups,
    out: &mut [[f32; LANES]],
) {
    let runs = codes.as_chunks::<BITS>().0.iter().zip(out.as_chunks_mut::<RUN>().0);
    for (run, (words, out)) in runs.enumerate() {
        let [scale, bias] = float_pair(simd, groups.dtype, groups.words, run / groups.runs_each);
        // The compiler unrolls a loop of 8, which makes every shift a constant, but not one of 32.
        // Writing out all 32 takes minutes to compile.
        macro_rules! eight_from {
            ($($first:literal)*) => {$(
                for index in $first..$first + 8 {
                    let step = small_to_float(code::<S, BITS>(simd, words, index));
                    step.mul_add(scale, bias).store_array(&mut out[index]);
                }
            )*};
        }
        eight_from!(0 8 16 24);
    }
}

#[inline(always)]
fn code<S: Simd, const BITS: usize>(simd: S, words: &[Words; BITS], index: usize) -> u32x16<S> {
    let (word, shift) = (index * BITS / 32, (index * BITS % 32) as u32);
    let mut code = u32x16::load_array_ref(simd, &words[word]) >> shift;
    if shift + BITS as u32 > 32 {
        code |= u32x16::load_array_ref(simd, &words[word + 1]) << (32 - shift);
    }
    code & ((1 << BITS) - 1)
}

#[inline(always)]
fn mxfp4<S: Simd>(simd: S, codes: &[Words], scales: &[Words], out: &mut [[f32; LANES]]) {
    let runs = codes.as_chunks::<4>().0.iter().zip(out.as_chunks_mut::<RUN>().0);
    for (run, (words, out)) in runs.enumerate() {
        let exponent = u32x16::load_array_ref(simd, &scales[run / 4]) >> (run as u32 % 4 * 8);
        let scale: f32x16<S> = ((exponent & 0xFF) << 23).bitcast();
        for (index, out) in out.iter_mut().enumerate() {
            let code = code::<S, 4>(simd, words, index);
            // 0, 0.5, 1, 1.5, 2, 3, 4, 6 is the upper envelope of three lines.
            let step = small_to_float(code & 7);
            let magnitude = (step * 0.5).max(step - 2.0).max(step * 2.0 - 8.0);
            let value: f32x16<S> =
                (magnitude.bitcast::<u32x16<S>>() | ((code & 8) << 28)).bitcast();
            (value * scale).store_array(out);
        }
    }
}
