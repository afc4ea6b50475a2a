//! What the `cpu` engine holds. Each line follows a stage of `Session` and its kernel.

use super::{Held, MixerSpec, Pass};
use crate::checkpoint::architecture::{MatrixSpec, Mixer, Mlp};
use crate::engine::Route;
use crate::engine::cpu::EXPERT_BATCH_ROWS;
use crate::probe::host;
use crate::units::MIB;

fn mlp_width(mlp: &Mlp<MatrixSpec>) -> usize {
    mlp.up.rows + mlp.gate.as_ref().map_or(0, |gate| gate.rows)
}

pub fn stages(pass: &Pass, mixer: &MixerSpec) -> Vec<Held> {
    let hidden = pass.architecture.hidden();
    // The residual stream, and `columns` more floats for each token.
    let with = |columns: usize| 4 * pass.window * (hidden + columns) as u128;
    let held = |columns| Held::activations(with(columns));
    match mixer {
        Mixer::Mamba(mamba) => {
            let (inner, channels, heads) =
                (mamba.shape.inner(), mamba.shape.channels(), mamba.shape.heads);
            // The decay matrices, and three floats of steps for each of their rows.
            let scan = 4 * heads as u128 * pass.block * (pass.block + 3);
            vec![
                held(hidden + 2 * channels),
                Held { activations: with(hidden + channels + heads + inner), scan },
                held(hidden + 2 * inner),
            ]
        }
        Mixer::Attention(attention) => {
            let (q, kv) = (attention.q.rows, attention.k.rows);
            vec![held(hidden + q + 2 * kv), held(2 * q)]
        }
        Mixer::Mlp(mlp) => vec![held(2 * hidden + mlp_width(mlp))],
        Mixer::Experts(experts) => {
            let routes = pass.window * experts.routing.chosen as u128;
            let (cols, route_bytes) = (experts.routed.up.cols, routes * size_of::<Route>() as u128);
            let batch = 4
                * routes.min(EXPERT_BATCH_ROWS as u128)
                * (cols + mlp_width(&experts.routed)) as u128;
            let latent = experts.latent.as_ref().map_or(0, |_| cols);
            let shared = experts.shared.as_ref().map_or(0, |shared| hidden + mlp_width(shared));
            let stages = [
                with(hidden + experts.routing.experts),
                with(hidden + latent + cols) + batch,
                with(2 * hidden + latent.max(shared)),
            ];
            stages.map(|bytes| Held::activations(bytes + route_bytes)).to_vec()
        }
    }
}

pub fn runtime(pass: &Pass, weights_bytes: u128) -> u128 {
    // Code and heap, then each thread's stack, copies of operands and attention scores.
    let process = (12 * MIB + 2 * MIB * host::cores() as u64) as u128;
    // Each weight buffer may end inside a page of its own, and the prompt is read as text.
    process + weights_bytes / 4096 + 16 * pass.tokens
}
