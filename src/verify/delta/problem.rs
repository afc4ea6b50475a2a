//! Seeded inputs of the gated-delta scan and its gated norm, as plain arrays.

use fastrand::Rng;

use crate::model::network::DeltaShape;
use crate::verify::scan::Feeding;

/// Arrays of tokens are [batch, tokens, width].
pub struct Inputs {
    pub shape: DeltaShape,
    pub tokens: usize,
    pub qkv: Vec<f32>,
    pub dt: Vec<f32>,
    pub beta: Vec<f32>,
    pub dt_bias: Vec<f32>,
    pub a_log: Vec<f32>,
}

pub struct Problem {
    pub feeding: Feeding,
    pub inputs: Inputs,
    pub gate: Vec<f32>,
    pub gain: Vec<f32>,
}

impl Problem {
    pub fn new(shape: DeltaShape, feeding: Feeding, seed: u64) -> Self {
        let (mut rng, rows) = (Rng::with_seed(seed), feeding.batch * feeding.length());
        let mut noise = |len, range| feeding.noise(&mut rng, len, range);
        let inputs = Inputs {
            shape,
            tokens: feeding.length(),
            qkv: noise(rows * shape.channels(), (-1.0, 1.0)),
            dt: noise(rows * shape.value_heads, feeding.raw_dt),
            beta: noise(rows * shape.value_heads, (-2.0, 4.0)),
            dt_bias: noise(shape.value_heads, (-0.2, 0.2)),
            a_log: noise(shape.value_heads, feeding.a_log),
        };
        Self {
            feeding,
            inputs,
            gate: noise(rows * shape.inner(), (-2.0, 2.0)),
            gain: noise(shape.value_size, (0.5, 1.5)),
        }
    }

    /// Moves every key to within a fiftieth of the first token's. Then each correction nearly
    /// undoes the one before, which is where the block form's triangular system is hardest.
    pub fn with_keys_alike(mut self) -> Self {
        let shape = self.inputs.shape;
        let keys = shape.keys()..2 * shape.keys();
        let first = self.inputs.qkv[keys.clone()].to_vec();
        for row in self.inputs.qkv.chunks_mut(shape.channels()) {
            for (key, first) in row[keys.clone()].iter_mut().zip(&first) {
                *key = first + *key / 50.0;
            }
        }
        self
    }
}
