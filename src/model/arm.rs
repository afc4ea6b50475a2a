//! The built-in arms: how each cuts a prompt into windows, and a window into SSD blocks.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::engine::{Engine, EngineKind, ScanInput};

pub const DEFAULT_WINDOW: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Arm {
    /// The whole prompt as one SSD block
    Quadratic,
    /// One chunk at a time, each evaluated before the next is built
    Chunked,
    /// Chunked, with the whole model fed one window at a time
    Streamed,
    /// Chunked without the evaluation between chunks (mlx only)
    ChunkedLazy,
}

impl Arm {
    pub const DEFAULT: [Self; 3] = [Self::Quadratic, Self::Chunked, Self::Streamed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Quadratic => "quadratic",
            Self::Chunked => "chunked",
            Self::Streamed => "streamed",
            Self::ChunkedLazy => "chunked-lazy",
        }
    }

    pub fn all_on(engine: EngineKind) -> Vec<Self> {
        let lazy = (engine == EngineKind::Mlx).then_some(Self::ChunkedLazy);
        Self::DEFAULT.into_iter().chain(lazy).collect()
    }

    pub fn check_engine(self, engine: EngineKind) -> Result<()> {
        ensure!(
            Self::all_on(engine).contains(&self),
            "the arm {} needs --engine mlx: the cpu engine is not lazy",
            self.name()
        );
        Ok(())
    }
}

/// An arm with the sizes that apply to it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Strategy {
    pub arm: Arm,
    pub chunk_size: Option<usize>,
    pub window: Option<usize>,
}

impl Strategy {
    /// The default window is rounded up to whole chunks.
    pub fn new(arm: Arm, chunk_size: usize, window: Option<usize>) -> Self {
        let window = window.unwrap_or(DEFAULT_WINDOW.next_multiple_of(chunk_size));
        Self {
            arm,
            chunk_size: (arm != Arm::Quadratic).then_some(chunk_size),
            window: (arm == Arm::Streamed).then_some(window),
        }
    }

    /// The tokens that go through the model together, out of `tokens`.
    pub fn window_of(&self, tokens: usize) -> usize {
        self.window.unwrap_or(tokens).clamp(1, tokens.max(1))
    }

    /// The longest SSD block in a prompt of `tokens`.
    pub fn block_of(&self, tokens: usize) -> usize {
        self.chunk_size.unwrap_or(tokens).clamp(1, self.window_of(tokens))
    }
}

/// Computes a Mamba-2 layer's scan. `verify` has scanners of its own.
pub trait Scanner<E: Engine> {
    fn scan(&mut self, engine: &E, input: ScanInput<E>, state: &mut E::Tensor)
    -> Result<E::Tensor>;
}

/// What the scans really ran, summed over layers and windows: the scan marker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub tokens: usize,
    /// The longest block.
    pub block_length: usize,
    pub blocks: usize,
    /// The blocks that were evaluated before the next was built.
    pub evaluations: usize,
    pub scans: usize,
}

/// The scan of every built-in arm.
pub struct Blocks {
    strategy: Strategy,
    pub tally: Tally,
}

impl Blocks {
    pub fn new(strategy: Strategy) -> Self {
        Self { strategy, tally: Tally::default() }
    }
}

impl<E: Engine> Scanner<E> for Blocks {
    fn scan(
        &mut self,
        engine: &E,
        input: ScanInput<E>,
        state: &mut E::Tensor,
    ) -> Result<E::Tensor> {
        let tokens = input.tokens;
        let length = self.strategy.chunk_size.unwrap_or(tokens);
        let mut scan = engine.begin_scan(input)?;
        for first in (0..tokens).step_by(length) {
            let block = first..tokens.min(first + length);
            self.tally.tokens += block.len();
            self.tally.block_length = self.tally.block_length.max(block.len());
            self.tally.blocks += 1;
            engine.scan_block(&mut scan, block, state)?;
            if self.strategy.arm != Arm::ChunkedLazy {
                engine.evaluate_scan(&scan, state)?;
                self.tally.evaluations += 1;
            }
        }
        self.tally.scans += 1;
        engine.end_scan(scan)
    }
}
