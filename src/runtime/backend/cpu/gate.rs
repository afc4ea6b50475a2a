//! A gate that is projected a few rows at a time, so that it is never held whole.

use anyhow::Result;

use super::float::Float;
use super::packed::Packed;
use super::tensor::edit_rows;
use super::{Cpu, gemm, rowwise};
use crate::runtime::backend::Gate;
use crate::trace::ledger::Label;

/// x · kind(input · weightᵀ), in place. Both `x` and `input` have `tokens` rows.
pub fn by_projection<T: Float, U: Float>(
    cpu: &Cpu,
    x: &mut [T],
    input: &[U],
    tokens: usize,
    weight: &Packed,
    kind: Gate,
) -> Result<()> {
    // Each pair of threads gets as many rows as one task of a product takes.
    let height = gemm::balanced_height(tokens, gemm::ROWS * cpu.threads.div_ceil(2)).min(tokens);
    let mut gates = cpu.typed::<U>(Label::GATE, &[height, weight.rows])?;
    if cpu.is_dry() {
        return Ok(());
    }
    let cols = x.len() / tokens;
    for (x, input) in x.chunks_mut(height * cols).zip(input.chunks(height * weight.cols)) {
        let gates = &mut gates[..x.len() / cols * weight.rows];
        weight.apply(cpu.products(), input, gates);
        edit_rows(x, cols, &|index, row, spare| {
            let gate = &gates[index * weight.rows..][..weight.rows];
            rowwise::gate(cpu.level, row, U::widened(gate, spare), kind);
        });
    }
    Ok(())
}
