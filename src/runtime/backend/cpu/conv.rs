//! The causal depthwise convolution that comes before a scan. It writes over its input.

use anyhow::Result;
use fearless_simd::dispatch;

use super::float::{Float, convert};
use super::grid::{Grid, Tile, View};
use super::rowwise::silu;
use super::simd::Level;
use super::tensor::{Tensor, with_buffer};
use super::{Cpu, Vector};
use crate::trace::ledger::Label;

/// The channels of one task.
const TILE: usize = 1024;

pub fn convolve(
    cpu: &Cpu,
    mut x: Tensor,
    history: &mut Tensor,
    weight: &Vector,
    bias: Option<&Vector>,
) -> Result<Tensor> {
    let (channels, kernel) = (x.cols, history.rows + 1);
    // The last row is the bias.
    let mut taps = cpu.floats(Label::activations("convolution taps"), &[kernel + 1, channels])?;
    for (index, value) in cpu.widened(weight)?.iter().enumerate() {
        taps[index % kernel * channels + index / kernel] = *value;
    }
    let size = [kernel + 1, TILE.min(channels)];
    let mut scratch =
        cpu.scratch(Label::activations("convolution input"), channels.div_ceil(TILE), size)?;
    if cpu.is_dry() {
        return Ok(x);
    }
    if let Some(bias) = bias {
        taps[kernel * channels..].copy_from_slice(&cpu.widened(bias)?);
    }
    let (taps, rows) = (View::new(&taps, channels), x.rows);
    // A kernel of one tap has no history.
    let histories = Grid::new(history.floats_mut()?, channels).tiles(kernel, TILE).into_iter();
    let histories = histories.map(|tile| Some(tile.grid)).chain(std::iter::repeat_with(|| None));
    with_buffer!(&mut x.values, all => {
        let tasks = Grid::new(all, channels).tiles(rows, TILE).into_iter().zip(histories);
        scratch.for_each(tasks, |(tile, history), scratch| convolve_tile(cpu.level, tile, history, taps, scratch));
    });
    Ok(x)
}

fn convolve_tile<T: Float>(
    level: Level,
    tile: Tile<T>,
    mut history: Option<Grid>,
    taps: View,
    scratch: &mut [f32],
) {
    let (mut x, kernel) = (tile.grid, taps.rows - 1);
    let (taps, width) = (taps.cols(tile.first_col, x.cols), x.cols);
    // The last `kernel` rows of input, in a ring. The history's first row is number 0.
    let (inputs, out) = scratch[..(kernel + 1) * width].split_at_mut(kernel * width);
    let place = |row: usize| row % kernel * width..(row % kernel + 1) * width;
    if let Some(history) = &mut history {
        (0..history.rows).for_each(|row| inputs[place(row)].copy_from_slice(history.row(row)));
    }
    dispatch!(level.vectors, _ => for row in 0..x.rows {
        convert(x.row(row), &mut inputs[place(row + kernel - 1)]);
        out.copy_from_slice(taps.row(kernel));
        for tap in 0..kernel {
            for ((out, x), weight) in out.iter_mut().zip(&inputs[place(row + tap)]).zip(taps.row(tap)) {
                *out += x * weight;
            }
        }
        for (x, out) in x.row(row).iter_mut().zip(&*out) {
            *x = T::narrow(silu(*out));
        }
    });
    if let Some(history) = &mut history {
        (0..history.rows)
            .for_each(|row| history.row(row).copy_from_slice(&inputs[place(x.rows + row)]));
    }
}
