//! Cutting a window's scan into blocks.

use anyhow::Result;

use super::arm::{ArmKind, Strategy};
use super::markers::ScanMarker;
use crate::model::network::SsdShape;
use crate::runtime::backend::{Engine, ScanInput};

/// Computes a layer's scan. `verify` has scanners of its own.
pub trait Scanner<E: Engine> {
    fn scan(&mut self, engine: &E, input: ScanInput<E>, state: &mut E::Tensor)
    -> Result<E::Tensor>;

    /// The channels that Mamba-2's gated norm takes together.
    fn norm_width(&self, shape: SsdShape) -> usize {
        shape.inner() / shape.groups
    }
}

/// The scan of every built-in arm.
pub struct BlockScanner {
    strategy: Strategy,
    pub tally: ScanMarker,
}

impl BlockScanner {
    pub fn new(strategy: Strategy) -> Self {
        Self { strategy, tally: ScanMarker::default() }
    }
}

impl<E: Engine> Scanner<E> for BlockScanner {
    fn scan(
        &mut self,
        engine: &E,
        input: ScanInput<E>,
        state: &mut E::Tensor,
    ) -> Result<E::Tensor> {
        let (tokens, lazy) = (input.tokens, self.strategy.arm == ArmKind::ChunkedLazy);
        let length = self.strategy.chunk_size.unwrap_or(tokens);
        let mut scan = engine.begin_scan(input, length)?;
        let blocks = tokens.div_ceil(length);
        // MLX schedules a lazy scan's blocks breadth first, so all of them bear on its peak.
        for index in engine.steps(blocks, if lazy { blocks } else { 2 }) {
            let block = index * length..tokens.min((index + 1) * length);
            self.tally.tokens += block.len();
            self.tally.block_length = self.tally.block_length.max(block.len());
            self.tally.blocks += 1;
            engine.scan_block(&mut scan, block, state)?;
            if !lazy {
                engine.evaluate_scan(&scan, state)?;
                self.tally.evaluations += 1;
            }
        }
        self.tally.scans += 1;
        engine.end_scan(scan)
    }
}
