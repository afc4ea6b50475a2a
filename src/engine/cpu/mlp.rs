//! MLPs, dense and routed.

use anyhow::Result;
use rayon::prelude::*;

use super::packed::Packed;
use super::simd::Level;
use super::{Tensor, rowwise, zeroed};
use crate::checkpoint::architecture::Mlp;
use crate::engine::Route;

/// The routes computed together. It bounds the experts' workspace, whatever the routing.
pub const BATCH_ROWS: usize = 512;

/// The workspace for one row: the up projection, and the gate if there is one.
fn hidden_width(mlp: &Mlp<Packed>) -> usize {
    mlp.up.rows * (1 + usize::from(mlp.gate.is_some()))
}

/// Returns the part of `workspace` that holds the activations.
fn activations<'a>(
    level: Level,
    mlp: &Mlp<Packed>,
    expert: usize,
    x: &[f32],
    workspace: &'a mut [f32],
) -> &'a [f32] {
    let width = mlp.up.rows;
    let (up, gate) = workspace.split_at_mut(x.len() / mlp.up.cols * width);
    mlp.up.apply(level, expert, x, up);
    if let Some(weight) = &mlp.gate {
        weight.apply(level, expert, x, gate);
        let rows = up.par_chunks_mut(width).zip(gate.par_chunks(width));
        rows.with_min_len(32).for_each(|(up, gate)| rowwise::times_silu(level, up, gate));
    } else {
        up.par_chunks_mut(width).with_min_len(32).for_each(|up| rowwise::relu_squared(level, up));
    }
    up
}

pub fn dense(level: Level, x: &Tensor, mlp: &Mlp<Packed>) -> Result<Tensor> {
    let mut workspace = zeroed(x.rows() * hidden_width(mlp))?;
    let hidden = activations(level, mlp, 0, &x.values, &mut workspace);
    let mut out = Tensor::zeros(x.rows(), mlp.down.rows)?;
    mlp.down.apply(level, 0, hidden, &mut out.values);
    Ok(out)
}

pub fn routed(level: Level, x: &Tensor, mlps: &Mlp<Packed>, routes: &[Route]) -> Result<Tensor> {
    let (cols, width, batch_rows) = (x.cols, hidden_width(mlps), BATCH_ROWS.min(routes.len()));
    let mut out = Tensor::zeros(x.rows(), cols)?;
    let (mut rows, mut workspace) = (zeroed(batch_rows * cols)?, zeroed(batch_rows * width)?);
    for batch in routes.chunks(BATCH_ROWS) {
        let (mut rows_left, mut workspace_left) = (&mut rows[..], &mut workspace[..]);
        let jobs: Vec<_> = batch
            .chunk_by(|a, b| a.expert == b.expert)
            .filter_map(|routes| {
                let rows = rows_left.split_off_mut(..routes.len() * cols)?;
                Some((routes, rows, workspace_left.split_off_mut(..routes.len() * width)?))
            })
            .collect();
        jobs.into_par_iter().with_max_len(1).for_each(|(routes, rows, workspace)| {
            for (row, route) in rows.chunks_mut(cols).zip(routes) {
                row.copy_from_slice(&x.values[route.token as usize * cols..][..cols]);
            }
            let expert = routes[0].expert as usize;
            let hidden = activations(level, mlps, expert, rows, workspace);
            mlps.down.apply(level, expert, hidden, rows);
        });
        // In order of expert, so that each token's sum is the same on any number of threads.
        for (row, route) in rows.chunks(cols).zip(batch) {
            let out = &mut out.values[route.token as usize * cols..][..cols];
            rowwise::add_scaled(level, out, row, route.weight);
        }
    }
    Ok(out)
}
