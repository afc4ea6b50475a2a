//! The reference: Mamba-2's recurrence in f64, one token at a time. It shares no code with the
//! engines, and has no chunks to get wrong.

use super::problem::{Inputs, Problem};
use crate::model::network::SsdShape;
use crate::verify::scan::{NORM_EPS, Solution};

/// S = exp(dt·A)·S + dt·x·Bᵀ and y = S·C + D·x. Returns y, and leaves the last S in `state`.
pub fn recur(inputs: &Inputs, state: &mut [f64]) -> Vec<f64> {
    let SsdShape { heads, head_size, groups, state_size, dt_limit } = inputs.shape;
    let (inner, mut y) = (heads * head_size, Vec::new());
    for (row, xbc) in inputs.xbc.chunks(inner + 2 * groups * state_size).enumerate() {
        for head in 0..heads {
            let raw = f64::from(inputs.dt[row * heads + head]) + f64::from(inputs.dt_bias[head]);
            let softplus = if raw > 40.0 { raw } else { raw.exp().ln_1p() };
            let dt = softplus.clamp(dt_limit.0.into(), dt_limit.1.into());
            let decay = (-dt * f64::from(inputs.a_log[head]).exp()).exp();
            let group = head / (heads / groups);
            let (b, c) =
                (&xbc[inner + group * state_size..], &xbc[inner + (groups + group) * state_size..]);
            let state = &mut state[(row / inputs.tokens * heads + head) * state_size * head_size..];
            for channel in 0..head_size {
                let x = f64::from(xbc[head * head_size + channel]);
                let mut sum = f64::from(inputs.d[head]) * x;
                for n in 0..state_size {
                    let entry = &mut state[n * head_size + channel];
                    *entry = decay * *entry + dt * x * f64::from(b[n]);
                    sum += *entry * f64::from(c[n]);
                }
                y.push(sum);
            }
        }
    }
    y
}

/// The RMS norm of y · silu(gate), over each of `groups` ranges of channels.
pub fn gated_norm(problem: &Problem, y: &[f64], groups: usize) -> Vec<f64> {
    let gated: Vec<_> = y
        .iter()
        .zip(&problem.gate)
        .map(|(y, &z)| y * f64::from(z) / (1.0 + f64::from(-z).exp()))
        .collect();
    let normed = gated.chunks(problem.gain.len() / groups).flat_map(|group| {
        let mean_square = group.iter().map(|value| value * value).sum::<f64>() / group.len() as f64;
        group.iter().map(move |value| value / (mean_square + f64::from(NORM_EPS)).sqrt())
    });
    normed.zip(problem.gain.iter().cycle()).map(|(value, &gain)| value * f64::from(gain)).collect()
}

pub fn solve(problem: &Problem) -> Solution {
    let Inputs { shape, batch, .. } = problem.inputs;
    let mut state = vec![0.0; batch * shape.inner() * shape.state_size];
    let y = recur(&problem.inputs, &mut state);
    Solution { normed: gated_norm(problem, &y, shape.groups), y, state }
}
