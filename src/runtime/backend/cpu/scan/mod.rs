//! A scan, one block at a time: what SSD and gated delta have in common.

mod delta;
mod ssd;
mod steps;

use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::buffer::{Buffer, Scratch};
use super::float::convert;
use super::grid::View;
use super::simd::Level;
use super::tensor::{Tensor, Values, with_buffer};
use super::{Cpu, gemm};
use crate::runtime::backend::{ScanInput, ScanRule};
use crate::trace::ledger::Label;
use steps::Steps;

pub struct Scan {
    rule: Rule,
    /// In each sequence.
    tokens: usize,
    /// The outputs take the place of the first columns, block by block.
    channels: Tensor,
    inner: usize,
    dt: Buffer,
    a: Buffer,
    /// One block's outputs, and its inputs if they must be widened.
    y: Buffer,
    wide_channels: Buffer,
    /// Each head's `Steps`.
    steps: Buffer,
    /// A square matrix for every head: the buffer that is quadratic in the block's length.
    squares: Buffer,
    /// For `Steps::advance`.
    scratch: Scratch,
}

enum Rule {
    Ssd(ssd::Ssd),
    Delta(delta::Delta),
}

/// One block of one sequence.
struct Block<'a> {
    level: Level,
    /// The first of its rows in the scan's inputs.
    first_row: usize,
    channels: View<'a>,
    steps: &'a [f32],
}

/// What a block writes.
struct Outputs<'a> {
    y: &'a mut [f32],
    states: &'a mut [f32],
    squares: &'a mut [f32],
    scratch: &'a mut Scratch,
}

impl Scan {
    pub fn new(cpu: &Cpu, input: ScanInput<Cpu>, block_length: usize) -> Result<Self> {
        let ScanInput { tokens, mut channels, dt, .. } = input;
        let (heads, inner, len) = (dt.cols, input.rule.inner(), block_length.min(tokens));
        let (bias, (low, high)) = (cpu.widened(input.dt_bias)?, input.rule.dt_limit());
        let mut dt = dt.into_floats(cpu, Label::activations("dt"))?;
        dt.par_chunks_mut(heads).with_min_len(32).for_each(|row| {
            for (dt, bias) in row.iter_mut().zip(bias.iter()) {
                let raw = *dt + bias;
                *dt = (raw.max(0.0) + (-raw.abs()).exp().ln_1p()).clamp(low, high);
            }
        });
        let mut a = cpu.widened(input.a_log)?;
        a.iter_mut().for_each(|a_log| *a_log = -a_log.exp());
        let rule = match input.rule {
            ScanRule::Ssd { shape, d } => Rule::Ssd(ssd::Ssd { shape, d: cpu.widened(d)? }),
            ScanRule::Delta { shape, beta } => {
                Rule::Delta(delta::Delta::new(cpu, shape, &mut channels, beta, len)?)
            }
        };
        let scratch_size = [len.min(gemm::DEPTH), inner / heads];
        let widened_rows = if matches!(channels.values, Values::Narrow(_)) { len } else { 0 };
        Ok(Self {
            rule,
            inner,
            wide_channels: cpu
                .floats(Label::scan("a block's inputs"), &[widened_rows, channels.cols])?,
            tokens,
            channels,
            dt,
            a,
            y: cpu.floats(Label::scan("a block's outputs"), &[len, inner])?,
            steps: cpu.floats(Label::scan("cumulative decays"), &[heads, Steps::ROWS, len])?,
            squares: cpu.floats(Label::DECAY, &[heads, len, len])?,
            scratch: cpu.scratch(Label::scan("state update"), heads, scratch_size)?,
        })
    }

    pub fn block(&mut self, level: Level, tokens: Range<usize>, states: &mut [f32]) {
        let (heads, inner, len) = (self.a.len(), self.inner, tokens.len());
        let (batch, cols) = (self.channels.rows / self.tokens, self.channels.cols);
        for (sequence, states) in states.chunks_mut(states.len() / batch).enumerate() {
            let first_row = sequence * self.tokens + tokens.start;
            let steps = &mut self.steps[..heads * Steps::ROWS * len];
            steps.par_chunks_mut(Steps::ROWS * len).enumerate().for_each(|(head, storage)| {
                let dt = self.dt[first_row * heads + head..].iter().step_by(heads);
                Steps::fill(storage, dt, self.a[head], matches!(self.rule, Rule::Ssd(_)));
            });
            let rows = first_row * cols..(first_row + len) * cols;
            let channels = match &self.channels.values {
                Values::Wide(all) => &all[rows.clone()],
                Values::Narrow(all) => {
                    let wide = self.wide_channels.par_chunks_mut(32 * cols);
                    wide.zip(all[rows.clone()].par_chunks(32 * cols))
                        .for_each(|(to, from)| convert(from, to));
                    &self.wide_channels[..len * cols]
                }
            };
            let channels = View::new(channels, cols);
            let block = Block { level, first_row, channels, steps };
            let outputs = Outputs {
                y: &mut self.y[..len * inner],
                states,
                squares: &mut self.squares[..heads * len * len],
                scratch: &mut self.scratch,
            };
            match &mut self.rule {
                Rule::Ssd(ssd) => ssd.block(&block, outputs),
                Rule::Delta(delta) => delta.block(&block, outputs),
            }
            with_buffer!(&mut self.channels.values, all => {
                let rows = all[rows].par_chunks_mut(cols).zip(self.y.par_chunks(inner));
                rows.with_min_len(32).for_each(|(row, y)| convert(y, row));
            });
        }
    }

    pub fn into_outputs(self, cpu: &Cpu) -> Result<Tensor> {
        self.channels.into_first_columns(cpu, Label::SCANNED, self.inner)
    }
}

impl Block<'_> {
    fn len(&self) -> usize {
        self.channels.rows
    }

    fn steps(&self, head: usize) -> Steps<'_> {
        let size = Steps::ROWS * self.len();
        Steps::new(self.level, &self.steps[head * size..][..size])
    }
}
