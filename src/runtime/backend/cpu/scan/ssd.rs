//! One block of the SSD scan (<https://arxiv.org/abs/2405.21060>, section 6).
//!
//! With cum(t) the sum of dt·A up to t, for each head:
//!
//! ```text
//! M[t, s] = exp(cum(t) - cum(s)) · dt(s) · C(t)·B(s)     for s <= t, else 0
//! y       = M·x + exp(cum) · C·S + D·x
//! S'      = exp(cum(last)) · S + Bᵀ·(exp(cum(last) - cum) · dt · x)
//! ```

use rayon::prelude::*;

use super::{Block, Outputs};
use crate::model::network::SsdShape;
use crate::runtime::backend::cpu::buffer::Buffer;
use crate::runtime::backend::cpu::gemm::{self, Write};
use crate::runtime::backend::cpu::grid::{Grid, View};
use crate::runtime::backend::cpu::rowwise::add_scaled;

/// The rows of M in one task.
const TILE_ROWS: usize = 24;

pub struct Ssd {
    pub shape: SsdShape,
    pub d: Buffer,
}

impl Ssd {
    /// The squares hold M of every head, as [t, heads, s].
    pub fn block(&self, block: &Block, outputs: Outputs) {
        let (SsdShape { heads, head_size, state_size, .. }, len) = (self.shape, block.len());
        let tiles = outputs.squares.par_chunks_mut(TILE_ROWS * heads * len).enumerate();
        tiles
            .with_max_len(1)
            .for_each(|(tile, rows)| self.fill_decay(block, tile * TILE_ROWS, rows));

        let decay = View::new(outputs.squares, heads * len);
        let ys = Grid::new(outputs.y, self.shape.inner()).tiles(len, head_size);
        let tasks = ys.into_iter().zip(outputs.states.chunks_mut(state_size * head_size));
        outputs.scratch.for_each(tasks.enumerate(), |(head, (mut y, state)), scratch| {
            let x = block.channels.cols(head * head_size, head_size);
            let ([b, c], steps) = (self.b_and_c(block, head), block.steps(head));
            steps.read_state(c, state, &mut y.grid);
            for t in 0..len {
                add_scaled(block.level, y.grid.row(t), x.row(t), self.d[head]);
            }
            gemm::multiply(block.level, decay.cols(head * len, len), &x, &mut y.grid, Write::Add);
            steps.advance(b, x, state, scratch);
        });
    }

    /// B and C of the group that `head` is in.
    fn b_and_c<'a>(&self, block: &Block<'a>, head: usize) -> [View<'a>; 2] {
        let SsdShape { heads, groups, state_size, .. } = self.shape;
        let b = self.shape.inner() + head / (heads / groups) * state_size;
        [b, b + groups * state_size].map(|first| block.channels.cols(first, state_size))
    }

    /// Writes the rows of M from `first`, for all heads.
    fn fill_decay(&self, block: &Block, first: usize, rows: &mut [f32]) {
        let (len, heads) = (block.len(), self.shape.heads);
        let (count, in_group) = (rows.len() / (heads * len), heads / self.shape.groups);
        for leader in (0..heads).step_by(in_group) {
            // C·Bᵀ goes to the place of the group's first head, and is copied to the others.
            let [b, c] = self.b_and_c(block, leader);
            let mut products = Grid::new(rows, heads * len).cols(leader * len, first + count);
            let c = c.rows(first, count);
            gemm::multiply(block.level, c, &b.transposed(), &mut products, Write::Replace);
            for (t, row) in (first..).zip(rows.chunks_mut(heads * len)) {
                for head in (leader..leader + in_group).rev() {
                    row.copy_within(leader * len..=leader * len + t, head * len);
                    let (past, future) = row[head * len..][..len].split_at_mut(t + 1);
                    block.steps(head).weigh(t, 0, past);
                    future.fill(0.0);
                }
            }
        }
    }
}
