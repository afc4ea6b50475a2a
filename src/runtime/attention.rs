//! The attention mixer.

use anyhow::Result;

use super::Window;
use crate::model::network::Attention;
use crate::runtime::backend::{Attended, AttentionInput, Engine, Gate};

pub struct AttentionLayer<'a, E: Engine> {
    weights: &'a Attention<E::Matrix, E::Vector>,
    cache: E::KvCache,
}

impl<'a, E: Engine> AttentionLayer<'a, E> {
    pub fn new(
        engine: &E,
        weights: &'a Attention<E::Matrix, E::Vector>,
        capacity: usize,
    ) -> Result<Self> {
        Ok(Self { weights, cache: engine.kv_cache(weights.shape, capacity)? })
    }

    pub fn forward(&mut self, window: &mut Window<E>) -> Result<E::Tensor> {
        let (engine, weights, x) = (window.engine, self.weights, window.input()?);
        let q = self.place(window, engine.linear(&x, &weights.q, "queries")?, &weights.q_norm)?;
        let k = self.place(window, engine.linear(&x, &weights.k, "keys")?, &weights.k_norm)?;
        let v = engine.linear(&x, &weights.v, "values")?;
        drop(x);

        let input = AttentionInput { q, k, v, position: window.position, scores: window.scores };
        let Attended { mut y, held_scores } = engine.attend(input, &mut self.cache)?;
        engine.evaluate(&[&y])?;
        window.attention.count(engine.rows(&y), held_scores);
        if let Some(gate) = &weights.gate {
            y = window.gate(y, gate, Gate::Sigmoid)?;
        }
        engine.linear(&y, &weights.out, "mixer output")
    }

    /// Norms queries or keys, and turns them to their positions, where the family does either.
    fn place(
        &self,
        window: &Window<E>,
        mut x: E::Tensor,
        gain: &Option<E::Vector>,
    ) -> Result<E::Tensor> {
        let (engine, head_size) = (window.engine, self.weights.shape.head_size);
        if let Some(gain) = gain {
            x = engine.norm_groups(x, gain, head_size, window.norm_eps)?;
        }
        match &self.weights.rotary {
            Some(rotary) => engine.rotate(x, rotary, head_size, window.position),
            None => Ok(x),
        }
    }
}
