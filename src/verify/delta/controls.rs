//! Negative controls: a chunked gated-delta scan in f64 that makes, on request, one mistake.

use super::oracle::{Token, gated_norm};
use super::problem::Problem;
use crate::model::network::DeltaShape;
use crate::verify::scan::Solution;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mistake {
    /// The state decays after a token's update, and not before it.
    LateDecay,
    /// Value head h takes key head h mod key heads.
    TiledKeys,
    /// A token is corrected for the state that entered its chunk, but not for the chunk's own tokens.
    NoCorrection,
    /// A chunk starts from the state that the chunk before it started from.
    StaleState,
}

impl Mistake {
    pub const ALL: [Self; 4] =
        [Self::LateDecay, Self::TiledKeys, Self::NoCorrection, Self::StaleState];

    pub fn name(self) -> &'static str {
        match self {
            Self::LateDecay => "late-decay",
            Self::TiledKeys => "tiled-keys",
            Self::NoCorrection => "no-correction",
            Self::StaleState => "stale-state",
        }
    }
}

/// One head's state, as the part that entered the chunk and the part that the chunk has added.
/// Each is [key size, value size].
struct ChunkState {
    entered: Vec<f64>,
    added: Vec<f64>,
}

pub fn solve(problem: &Problem, mistake: Option<Mistake>) -> Solution {
    let (feeding, inputs) = (problem.feeding, &problem.inputs);
    let shape @ DeltaShape { key_heads, value_heads, key_size, value_size } = inputs.shape;
    let (mut y, mut states) =
        (vec![0.0; feeding.batch * inputs.tokens * shape.inner()], Vec::new());
    for (sequence, head) in
        (0..feeding.batch * value_heads).map(|it| (it / value_heads, it % value_heads))
    {
        let key_head = match mistake {
            Some(Mistake::TiledKeys) => head % key_heads,
            _ => head * key_heads / value_heads,
        };
        let mut state = vec![0.0; key_size * value_size];
        for call in [0..feeding.carried, feeding.carried..inputs.tokens] {
            let mut stale = state.clone();
            for first in call.clone().step_by(feeding.chunk_size) {
                if mistake == Some(Mistake::StaleState) {
                    std::mem::swap(&mut stale, &mut state);
                }
                let mut chunk = ChunkState { added: vec![0.0; state.len()], entered: state };
                for t in first..call.end.min(first + feeding.chunk_size) {
                    let row = sequence * inputs.tokens + t;
                    let output = chunk.take(&Token::read(inputs, row, head, key_head), mistake);
                    y[row * shape.inner() + head * value_size..][..value_size]
                        .copy_from_slice(&output);
                }
                state = sum(&chunk.entered, &chunk.added);
            }
        }
        states.extend(state);
    }
    Solution { normed: gated_norm(problem, &y), y, state: states }
}

impl ChunkState {
    /// Returns the token's output.
    fn take(&mut self, token: &Token, mistake: Option<Mistake>) -> Vec<f64> {
        if mistake != Some(Mistake::LateDecay) {
            self.decay(token.decay);
        }
        let mut held = read(&self.entered, &token.k);
        if mistake != Some(Mistake::NoCorrection) {
            held = sum(&held, &read(&self.added, &token.k));
        }
        for (row, key) in self.added.chunks_mut(token.v.len()).zip(&token.k) {
            for ((entry, value), held) in row.iter_mut().zip(&token.v).zip(&held) {
                *entry += key * token.beta * (value - held);
            }
        }
        if mistake == Some(Mistake::LateDecay) {
            self.decay(token.decay);
        }
        sum(&read(&self.entered, &token.q), &read(&self.added, &token.q))
    }

    fn decay(&mut self, factor: f64) {
        self.entered.iter_mut().chain(&mut self.added).for_each(|entry| *entry *= factor);
    }
}

/// stateᵀ · key
fn read(state: &[f64], key: &[f64]) -> Vec<f64> {
    let mut out = vec![0.0; state.len() / key.len()];
    for (row, key) in state.chunks(out.len()).zip(key) {
        out.iter_mut().zip(row).for_each(|(out, entry)| *out += key * entry);
    }
    out
}

fn sum(first: &[f64], second: &[f64]) -> Vec<f64> {
    first.iter().zip(second).map(|(a, b)| a + b).collect()
}
