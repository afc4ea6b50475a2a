//! MLPs, dense and routed.

use anyhow::Result;
use rayon::prelude::*;

use super::buffer::Buffer;
use super::float::Float;
use super::packed::{Job, Packed};
use super::simd::Level;
use super::tensor::edit_rows;
use super::{Cpu, rowwise};
use crate::model::network::Mlp;
use crate::runtime::backend::Gate;
use crate::runtime::backend::routing::Routes;
use crate::trace::ledger::Label;

/// The routes computed together. It bounds the experts' workspace, whatever the routing.
const BATCH_ROWS: usize = 384;

/// The workspace for one row: the up projection, and the gate if there is one.
fn hidden_width(mlp: &Mlp<Packed>) -> usize {
    mlp.up.rows * (1 + usize::from(mlp.gate.is_some()))
}

/// Returns the part of `workspace` that holds the activations.
fn activations<'a, T: Float>(
    level: Level,
    mlp: &Mlp<Packed>,
    job: Job,
    x: &[T],
    workspace: &'a mut [T],
) -> &'a [T] {
    let width = mlp.up.rows;
    let (up, gates) = workspace.split_at_mut(x.len() / mlp.up.cols * width);
    mlp.up.apply_expert(level, job, x, up);
    if let Some(weight) = &mlp.gate {
        weight.apply_expert(level, job, x, gates);
    }
    edit_rows(up, width, &|index, up, spare| match gates.chunks(width).nth(index) {
        Some(gate) => rowwise::gate(level, up, T::widened(gate, spare), Gate::Silu),
        None => rowwise::relu_squared(level, up),
    });
    up
}

pub fn dense<T: Float>(
    cpu: &Cpu,
    x: Buffer<T>,
    tokens: usize,
    mlp: &Mlp<Packed>,
) -> Result<Buffer<T>> {
    let mut workspace = cpu.typed(Label::MLP_HIDDEN, &[tokens, hidden_width(mlp)])?;
    let hidden =
        (!cpu.is_dry()).then(|| activations(cpu.products(), mlp, Job::ALONE, &x, &mut workspace));
    drop(x);
    let mut out = cpu.typed(Label::MLP_OUTPUT, &[tokens, mlp.down.rows])?;
    if let Some(hidden) = hidden {
        mlp.down.apply(cpu.products(), hidden, &mut out);
    }
    Ok(out)
}

pub fn routed<T: Float>(
    cpu: &Cpu,
    x: &[T],
    tokens: usize,
    mlps: &Mlp<Packed>,
    routes: &Routes,
) -> Result<Buffer<T>> {
    let (level, cols, width) = (cpu.products(), mlps.up.cols, hidden_width(mlps));
    let batch_rows = BATCH_ROWS.min(routes.count);
    let mut out = cpu.typed(Label::MLP_OUTPUT, &[tokens, cols])?;
    let mut rows = cpu.typed::<T>(Label::EXPERT_ROWS, &[batch_rows, cols])?;
    let mut workspace = cpu.typed(Label::MLP_HIDDEN, &[batch_rows, width])?;
    let (mut own, mut other) = (Vec::new(), Vec::new());
    for batch in routes.list.chunks(BATCH_ROWS) {
        let (mut rows_left, mut workspace_left) = (&mut rows[..], &mut workspace[..]);
        let jobs: Vec<_> = batch
            .chunk_by(|a, b| a.expert == b.expert)
            .filter_map(|routes| {
                let rows = rows_left.split_off_mut(..routes.len() * cols)?;
                Some((routes, rows, workspace_left.split_off_mut(..routes.len() * width)?))
            })
            .collect();
        let beside = jobs.len();
        jobs.into_par_iter().with_max_len(1).for_each(|(routes, rows, workspace)| {
            for (row, route) in rows.chunks_mut(cols).zip(routes) {
                row.copy_from_slice(&x[route.token as usize * cols..][..cols]);
            }
            let job = Job { expert: routes[0].expert as usize, beside };
            let hidden = activations(level, mlps, job, rows, workspace);
            mlps.down.apply_expert(level, job, hidden, rows);
        });
        // In order of expert, so that each token's sum is the same on any number of threads.
        for (row, route) in rows.chunks(cols).zip(batch) {
            let (out, row) =
                (&mut out[route.token as usize * cols..][..cols], T::widened(row, &mut other));
            T::edit(out, &mut own, |out| rowwise::add_scaled(level, out, row, route.weight));
        }
    }
    Ok(out)
}
