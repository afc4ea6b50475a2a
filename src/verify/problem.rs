//! Seeded inputs of the scan and its gated norm, as plain arrays.

use fastrand::Rng;

use crate::checkpoint::architecture::ScanShape;
use crate::checkpoint::encoding::Dtype;

pub const NORM_EPS: f32 = 1e-5;

#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub shape: ScanShape,
    pub chunk_size: usize,
    pub batch: usize,
    /// The tokens that go through first, to leave a state.
    pub carried: usize,
    /// The tokens after those.
    pub tokens: usize,
    pub dtype: Dtype,
    /// The ranges of dt before its softplus, and of log(-A).
    pub raw_dt: (f32, f32),
    pub a_log: (f32, f32),
}

/// Arrays of tokens are [batch, tokens, width].
pub struct Inputs {
    pub shape: ScanShape,
    pub batch: usize,
    pub tokens: usize,
    pub xbc: Vec<f32>,
    pub dt: Vec<f32>,
    pub dt_bias: Vec<f32>,
    pub a_log: Vec<f32>,
    pub d: Vec<f32>,
}

pub struct Problem {
    pub recipe: Recipe,
    pub inputs: Inputs,
    pub gate: Vec<f32>,
    pub gain: Vec<f32>,
}

pub struct Solution {
    pub y: Vec<f64>,
    /// `y` after the gated norm.
    pub normed: Vec<f64>,
    /// [batch, heads, state size, head size]
    pub state: Vec<f64>,
}

impl Problem {
    /// Every value is one that `recipe.dtype` holds exactly.
    pub fn new(recipe: Recipe, seed: u64) -> Self {
        let Recipe { shape, batch, dtype, .. } = recipe;
        let (mut rng, tokens) = (Rng::with_seed(seed), recipe.carried + recipe.tokens);
        let mut noise = |len: usize, (low, high): (f32, f32)| {
            dtype.decode(&dtype.encode((0..len).map(|_| low + (high - low) * rng.f32())))
        };
        let inputs = Inputs {
            shape,
            batch,
            tokens,
            xbc: noise(batch * tokens * shape.channels(), (-1.0, 1.0)),
            dt: noise(batch * tokens * shape.heads, recipe.raw_dt),
            dt_bias: noise(shape.heads, (-0.2, 0.2)),
            a_log: noise(shape.heads, recipe.a_log),
            d: noise(shape.heads, (-0.2, 0.2)),
        };
        Self {
            recipe,
            inputs,
            gate: noise(batch * tokens * shape.inner(), (-2.0, 2.0)),
            gain: noise(shape.inner(), (0.5, 1.5)),
        }
    }
}

impl Solution {
    /// The largest errors of the outputs and of the state, each over its largest true value.
    pub fn errors_against(&self, truth: &Self) -> (f64, f64) {
        let error = |found: &[f64], truth: &[f64]| {
            let differences = found.iter().zip(truth).map(|(a, b)| (a - b).abs());
            let largest = differences
                .map(|it| if it.is_nan() { f64::INFINITY } else { it })
                .fold(0.0, f64::max);
            let scale = truth.iter().fold(0.0, |most, value| value.abs().max(most));
            if found.len() == truth.len() { largest / scale } else { f64::INFINITY }
        };
        (
            error(&self.y, &truth.y).max(error(&self.normed, &truth.normed)),
            error(&self.state, &truth.state),
        )
    }
}
