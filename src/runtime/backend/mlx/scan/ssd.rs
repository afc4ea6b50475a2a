//! One block of the SSD scan.

use anyhow::Result;

use super::Block;
use crate::model::network::SsdShape;
use crate::runtime::backend::mlx::array::Array;
use crate::trace::ledger::Label;

/// The outputs, and the state after them.
pub fn block(block: &Block, shape: SsdShape, d: &Array, before: &Array) -> Result<(Array, Array)> {
    let (inner, group_width) = (shape.inner(), shape.groups * shape.state_size);
    let x = block.channels(0..inner, shape.head_size)?;
    let b = block.channels(inner..inner + group_width, shape.state_size)?;
    let c = block.channels(inner + group_width..shape.channels(), shape.state_size)?;
    let dt_x = x.multiply(&block.column(&block.scan.dt)?)?;

    let mixing = block.between()?.multiply(&block.products(&c, &b)?)?.named(Label::DECAY);
    let carried = c.matmul(before)?.multiply(&block.since_start()?)?;
    let y = mixing.matmul(&dt_x)?.add(&carried)?.add(&x.multiply(d)?)?;
    Ok((y, block.advance(before, &b, &dt_x)?))
}
