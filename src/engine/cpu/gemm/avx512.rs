//! The matrix product's inner loop in AVX-512, two panels at a time.
//!
//! It needs only AVX-512F. `fearless_simd` offers these registers from Ice Lake on, which leaves
//! out Skylake and Cascade Lake. Each sum is the same chain of operations as in AVX2.

use std::arch::x86_64::{__m512, _mm512_add_ps, _mm512_fmadd_ps, _mm512_set1_ps};

use bytemuck::cast;

use super::strip::{QUADS, Quad, Target, for_each_strip, strips};
use super::{LANES, Panel, Write};

/// Proof that the processor has AVX-512F.
#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx512f").then_some(Self(()))
    }

    /// `target` must have all the columns of both panels.
    pub fn times_panels(self, copy: &[Quad], panels: &[Panel; 2], depth: usize, target: Target) {
        // SAFETY: only `detect` makes a `Self`.
        unsafe { times_panels(copy, panels.each_ref().map(|panel| &panel.0[..depth]), target) }
    }
}

#[target_feature(enable = "avx512f")]
fn times_panels(copy: &[Quad], panels: [&[[f32; LANES]]; 2], mut target: Target) {
    for_each_strip!(copy, strip => times_strip(strip, panels, &mut target));
}

#[inline]
#[target_feature(enable = "avx512f")]
fn times_strip<const N: usize>(
    strip: &[[Quad; N]],
    panels: [&[[f32; LANES]]; 2],
    target: &mut Target,
) {
    target.prefetch(N, 2);
    let mut sums = [[_mm512_set1_ps(0.0); 2]; N];
    let [(first, first_rest), (second, second_rest)] = panels.map(|panel| panel.as_chunks::<4>());
    for ((quads, first), second) in strip.iter().zip(first).zip(second) {
        accumulate(&mut sums, quads, first, second);
    }
    if let Some(quads) = strip.get(first.len()) {
        accumulate(&mut sums, quads, first_rest, second_rest);
    }
    let write = target.write;
    for pair in sums {
        let row = target.next_row()[..2 * LANES].as_chunks_mut::<LANES>().0;
        for (out, sum) in row.iter_mut().zip(pair) {
            *out = cast(if write == Write::Add { _mm512_add_ps(cast(*out), sum) } else { sum });
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn accumulate<const N: usize>(
    sums: &mut [[__m512; 2]; N],
    quads: &[Quad; N],
    first: &[[f32; LANES]],
    second: &[[f32; LANES]],
) {
    for ((step, first), second) in (0..4).zip(first).zip(second) {
        for (pair, quad) in sums.iter_mut().zip(quads) {
            let left = _mm512_set1_ps(quad[step]);
            pair[0] = _mm512_fmadd_ps(left, cast(*first), pair[0]);
            pair[1] = _mm512_fmadd_ps(left, cast(*second), pair[1]);
        }
    }
}
