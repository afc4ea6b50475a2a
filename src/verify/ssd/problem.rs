//! Seeded inputs of the SSD scan and its gated norm, as plain arrays.

use fastrand::Rng;

use crate::model::network::SsdShape;
use crate::verify::scan::Feeding;

/// Arrays of tokens are [batch, tokens, width].
pub struct Inputs {
    pub shape: SsdShape,
    pub batch: usize,
    pub tokens: usize,
    pub xbc: Vec<f32>,
    pub dt: Vec<f32>,
    pub dt_bias: Vec<f32>,
    pub a_log: Vec<f32>,
    pub d: Vec<f32>,
}

pub struct Problem {
    pub feeding: Feeding,
    pub inputs: Inputs,
    pub gate: Vec<f32>,
    pub gain: Vec<f32>,
}

impl Problem {
    pub fn new(shape: SsdShape, feeding: Feeding, seed: u64) -> Self {
        let (mut rng, batch, tokens) = (Rng::with_seed(seed), feeding.batch, feeding.length());
        let mut noise = |len, range| feeding.noise(&mut rng, len, range);
        let inputs = Inputs {
            shape,
            batch,
            tokens,
            xbc: noise(batch * tokens * shape.channels(), (-1.0, 1.0)),
            dt: noise(batch * tokens * shape.heads, feeding.raw_dt),
            dt_bias: noise(shape.heads, (-0.2, 0.2)),
            a_log: noise(shape.heads, feeding.a_log),
            d: noise(shape.heads, (-0.2, 0.2)),
        };
        Self {
            feeding,
            inputs,
            gate: noise(batch * tokens * shape.inner(), (-2.0, 2.0)),
            gain: noise(shape.inner(), (0.5, 1.5)),
        }
    }
}
