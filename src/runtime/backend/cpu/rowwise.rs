//! Elementwise kernels, written without branches so that each SIMD level vectorises them.

use fearless_simd::dispatch;

use super::gemm::LANES;
use super::simd::Level;
use crate::model::rotary::Rotary;
use crate::runtime::backend::Gate;

/// eˣ to about one unit in the last place. Below e⁻⁶⁰ it is zero, which keeps products of decays
/// clear of slow subnormal arithmetic. NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const ROUND: f32 = 1.5 * (1 << 23) as f32;
    // ln 2, in a part whose small multiples are exact and the rest.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    let bounded = x.clamp(-60.0, 88.0);
    let shifted = bounded * std::f32::consts::LOG2_E + ROUND;
    let twos = shifted - ROUND;
    let r = bounded - twos * LN_2.0 - twos * LN_2.1;
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { series * power }
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    (1.0 + exp(-x)).recip()
}

/// Folds `term` of every value. Value `i` goes to lane `i mod LANES`, so trailing identities
/// leave the result's bits alone.
#[inline(always)]
pub fn reduce(
    values: &[f32],
    identity: f32,
    term: impl Fn(f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (mut lanes, (whole, rest)) = ([identity; LANES], values.as_chunks::<LANES>());
    for chunk in whole {
        for (lane, value) in lanes.iter_mut().zip(chunk) {
            *lane = join(*lane, term(*value));
        }
    }
    for (lane, value) in lanes.iter_mut().zip(rest) {
        *lane = join(*lane, term(*value));
    }
    lanes.into_iter().fold(identity, join)
}

pub fn add_scaled(level: Level, x: &mut [f32], y: &[f32], scale: f32) {
    dispatch!(level.vectors, _ => for (x, y) in x.iter_mut().zip(y) {
        *x += scale * y;
    });
}

/// x · kind(gate), where `gate` has a value for each of `x`, or one for all.
pub fn gate(level: Level, x: &mut [f32], gate: &[f32], kind: Gate) {
    match (kind, gate) {
        (Gate::Silu, &[gate]) => x.iter_mut().for_each(|x| *x *= silu(gate)),
        (Gate::Sigmoid, &[gate]) => x.iter_mut().for_each(|x| *x *= sigmoid(gate)),
        (Gate::Silu, _) => dispatch!(level.vectors, _ => for (x, gate) in x.iter_mut().zip(gate) {
            *x *= silu(*gate);
        }),
        (Gate::Sigmoid, _) => {
            dispatch!(level.vectors, _ => for (x, gate) in x.iter_mut().zip(gate) {
                *x *= sigmoid(*gate);
            })
        }
    }
}

pub fn relu_squared(level: Level, x: &mut [f32]) {
    dispatch!(level.vectors, _ => for x in x {
        *x = if *x < 0.0 { 0.0 } else { *x * *x };
    });
}

pub fn rms_norm(level: Level, x: &mut [f32], gain: &[f32], eps: f32) {
    dispatch!(level.vectors, _ => {
        let mean = reduce(x, 0.0, |x| x * x, |a, b| a + b) / x.len() as f32;
        // A sum that overflowed must not pass for a row of zeros.
        let scale = if mean.is_finite() { (mean + eps).sqrt().recip() } else { f32::NAN };
        for (x, gain) in x.iter_mut().zip(gain) {
            *x = *x * scale * gain;
        }
    });
}

/// x / √(Σx² + eps), times `scale`.
pub fn l2_norm(level: Level, x: &mut [f32], eps: f32, scale: f32) {
    dispatch!(level.vectors, _ => {
        let factor = scale / (reduce(x, 0.0, |x| x * x, |a, b| a + b) + eps).sqrt();
        for x in x {
            *x *= factor;
        }
    });
}

/// Turns each head of one token.
pub fn rotate(row: &mut [f32], rotary: &Rotary, head_size: usize, position: usize) {
    let pairs = rotary.frequencies.len();
    for (pair, frequency) in rotary.frequencies.iter().enumerate() {
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        let (sin, cos) = (sin * rotary.scale, cos * rotary.scale);
        for head in row.chunks_mut(head_size) {
            let (first, second) = (head[pair], head[pairs + pair]);
            head[pair] = first * cos - second * sin;
            head[pairs + pair] = second * cos + first * sin;
        }
    }
}

#[test]
fn exp_is_close_to_the_f64_one() {
    for step in -6000..8800 {
        let x = step as f32 / 100.0;
        let error = (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs();
        assert!(error < 3e-7, "exp({x}) is off by {error}");
    }
    assert!(exp(f32::NAN).is_nan());
    assert_eq!(exp(f32::NEG_INFINITY), 0.0);
}
