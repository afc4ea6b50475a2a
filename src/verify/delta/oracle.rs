//! The reference: the gated delta rule in f64, one token at a time. It shares no code with the
//! engines, and has no chunks to get wrong.

use super::problem::{Inputs, Problem};
use crate::model::network::DeltaShape;
use crate::verify::scan::{NORM_EPS, Solution};

/// What one value head takes from one token.
pub struct Token {
    pub q: Vec<f64>,
    pub k: Vec<f64>,
    pub v: Vec<f64>,
    pub decay: f64,
    pub beta: f64,
}

impl Token {
    pub fn read(inputs: &Inputs, row: usize, head: usize, key_head: usize) -> Self {
        let shape @ DeltaShape { value_heads, key_size, value_size, .. } = inputs.shape;
        let wide = |first: usize, len| -> Vec<f64> {
            inputs.qkv[row * shape.channels() + first..][..len]
                .iter()
                .map(|&it| it.into())
                .collect()
        };
        let unit = |first, scale: f64| {
            let values = wide(first, key_size);
            let length = (values.iter().map(|it| it * it).sum::<f64>() + 1e-6).sqrt();
            values.iter().map(|it| scale * it / length).collect()
        };
        let raw = f64::from(inputs.dt[row * value_heads + head]) + f64::from(inputs.dt_bias[head]);
        let softplus = if raw > 40.0 { raw } else { raw.exp().ln_1p() };
        Self {
            q: unit(key_head * key_size, (key_size as f64).sqrt().recip()),
            k: unit(shape.keys() + key_head * key_size, 1.0),
            v: wide(2 * shape.keys() + head * value_size, value_size),
            decay: (-softplus * f64::from(inputs.a_log[head]).exp()).exp(),
            beta: (1.0 + f64::from(-inputs.beta[row * value_heads + head]).exp()).recip(),
        }
    }
}

/// S = decay·S, then S = S + k·(β·(v - Sᵀk))ᵀ and y = Sᵀq. Returns y, and leaves the last S in
/// `state`.
pub fn recur(inputs: &Inputs, state: &mut [f64]) -> Vec<f64> {
    let DeltaShape { key_heads, value_heads, key_size, value_size } = inputs.shape;
    let mut y = Vec::new();
    for row in 0..inputs.dt.len() / value_heads {
        for head in 0..value_heads {
            let Token { q, k, v, decay, beta } =
                Token::read(inputs, row, head, head / (value_heads / key_heads));
            let first = (row / inputs.tokens * value_heads + head) * key_size * value_size;
            for (channel, value) in v.iter().enumerate() {
                let at = |n: usize| first + n * value_size + channel;
                (0..key_size).for_each(|n| state[at(n)] *= decay);
                let held: f64 = (0..key_size).map(|n| state[at(n)] * k[n]).sum();
                (0..key_size).for_each(|n| state[at(n)] += k[n] * beta * (value - held));
                y.push((0..key_size).map(|n| state[at(n)] * q[n]).sum());
            }
        }
    }
    y
}

/// The RMS norm of each head of y, times silu(gate).
pub fn gated_norm(problem: &Problem, y: &[f64]) -> Vec<f64> {
    let size = problem.gain.len();
    let mut normed = Vec::new();
    for (head, gates) in y.chunks(size).zip(problem.gate.chunks(size)) {
        let mean_square = head.iter().map(|value| value * value).sum::<f64>() / size as f64;
        for ((value, &z), &gain) in head.iter().zip(gates).zip(&problem.gain) {
            let silu = f64::from(z) / (1.0 + f64::from(-z).exp());
            normed
                .push(value / (mean_square + f64::from(NORM_EPS)).sqrt() * f64::from(gain) * silu);
        }
    }
    normed
}

pub fn solve(problem: &Problem) -> Solution {
    let shape = problem.inputs.shape;
    let mut state = vec![0.0; problem.feeding.batch * shape.inner() * shape.key_size];
    let y = recur(&problem.inputs, &mut state);
    Solution { normed: gated_norm(problem, &y), y, state }
}
