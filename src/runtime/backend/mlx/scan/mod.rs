//! A scan as an MLX graph, one block at a time. `cpu/scan` gives the equations.
//!
//! Heads are laid out as [batch, groups, heads in a group], so that what a group shares (B and C,
//! or q and k) broadcasts over its heads.

mod delta;
mod ssd;

use std::ops::Range;

use anyhow::Result;

use super::Mlx;
use super::array::Array;
use super::array::op::{Binary, Span, Unary};
use crate::model::network::{DeltaShape, SsdShape};
use crate::runtime::backend::{ScanInput, ScanRule};
use crate::trace::ledger::{Element, Label};

const BLOCK_INPUTS: Label = Label::scan("a block's inputs");
const BLOCK_OUTPUTS: Label = Label::scan("a block's outputs");
/// The axes of a block's arrays that run over rows and columns.
const ROWS: usize = 3;
const COLS: usize = 4;

pub struct Scan {
    rule: Rule,
    groups: usize,
    /// [batch, tokens, channels]
    channels: Array,
    /// [batch, tokens, heads]
    dt: Array,
    /// [groups, heads in a group, 1, 1]
    a: Array,
    /// [batch, tokens, inner], in the type of `channels`.
    pub y: Array,
}

enum Rule {
    /// `d` has the shape of `a`.
    Ssd { shape: SsdShape, d: Array },
    /// `beta` has the shape of `dt`.
    Delta { shape: DeltaShape, beta: Array },
}

/// The tokens of one block, and how the state decays over them.
struct Block<'a> {
    scan: &'a Scan,
    tokens: Range<usize>,
    /// [len, len]: whether the row's token comes at or after the column's.
    causal: Array,
    /// The log of each token's decay, as a column and as a row.
    log_column: Array,
    log_row: Array,
}

impl Scan {
    pub fn new(input: ScanInput<Mlx>) -> Result<Self> {
        let ScanInput { batch, tokens, channels, .. } = input;
        let heads = input.dt.shape[1];
        let groups = match &input.rule {
            ScanRule::Ssd { shape, .. } => shape.groups,
            ScanRule::Delta { shape, .. } => shape.key_heads,
        };
        let by_head =
            |values: &Array| values.cast(Element::F32)?.reshape(&[groups, heads / groups, 1, 1]);
        let by_token = |values: Array| values.reshape(&[batch, tokens, values.shape[1]]);

        let raw = input.dt.cast(Element::F32)?.add(&input.dt_bias.cast(Element::F32)?)?;
        let (low, high) = input.rule.dt_limit();
        let dt = raw.binary(Binary::LogAddExp, &raw.scalar(0.0)?)?;
        let dt = dt.binary(Binary::Maximum, &raw.scalar(low)?)?;
        let dt = dt.binary(Binary::Minimum, &raw.scalar(high)?)?;
        let y = channels.backend().zeros(&[batch, tokens, input.rule.inner()], channels.element)?;
        let rule = match input.rule {
            ScanRule::Ssd { shape, d } => Rule::Ssd { shape, d: by_head(d)? },
            ScanRule::Delta { shape, beta } => {
                let beta = by_token(beta.cast(Element::F32)?.unary(Unary::Sigmoid)?)?;
                Rule::Delta { shape, beta: beta.named(Label::activations("beta")) }
            }
        };
        Ok(Self {
            rule,
            groups,
            channels: by_token(channels)?,
            dt: by_token(dt)?.named(Label::activations("dt")),
            a: by_head(input.a_log)?.exp()?.unary(Unary::Negative)?,
            y: y.named(Label::SCANNED),
        })
    }

    pub fn block(&mut self, engine: &Mlx, tokens: Range<usize>, state: &mut Array) -> Result<()> {
        let (batch, heads, len) = (self.y.shape[0], self.dt.shape[2], tokens.len());
        let rows_each = state.shape[0] / (batch * heads);
        let before =
            state.reshape(&[batch, self.groups, heads / self.groups, rows_each, state.shape[1]])?;
        let block = Block::new(self, tokens.clone())?;
        let (y, after) = match &self.rule {
            Rule::Ssd { shape, d } => ssd::block(&block, *shape, d, &before)?,
            Rule::Delta { shape, beta } => delta::block(engine, &block, *shape, beta, &before)?,
        };
        *state = after.reshape(&state.shape)?.named(Label::STATE);
        let y = y.cast(self.y.element)?.named(BLOCK_OUTPUTS).transpose(&[0, 3, 1, 2, 4])?;
        let y = y.reshape(&[batch, len, self.y.shape[2]])?.named(BLOCK_OUTPUTS);
        self.y.update(1, tokens.start, &y)
    }

    /// Columns of `all` as f32 [batch, groups, heads in a group or 1, tokens, width].
    fn part(
        &self,
        all: &Array,
        tokens: &Range<usize>,
        cols: Range<usize>,
        width: usize,
    ) -> Result<Array> {
        let split =
            [all.shape[0], tokens.len(), self.groups, cols.len() / (self.groups * width), width];
        let part = all.slice(1, tokens.clone())?.slice(2, cols)?.reshape(&split)?;
        Ok(part.transpose(&[0, 2, 3, 1, 4])?.contiguous()?.cast(Element::F32)?.named(BLOCK_INPUTS))
    }
}

impl<'a> Block<'a> {
    fn new(scan: &'a Scan, tokens: Range<usize>) -> Result<Self> {
        let dt = scan.part(&scan.dt, &tokens, 0..scan.dt.shape[2], 1)?;
        let log_column = dt.multiply(&scan.a)?.named(BLOCK_INPUTS);
        let mut as_row = log_column.shape.clone();
        as_row.swap(ROWS, COLS);
        Ok(Self {
            causal: dt.backend().causal_mask(0..tokens.len(), 0..tokens.len())?,
            log_row: log_column.reshape(&as_row)?,
            log_column,
            scan,
            tokens,
        })
    }

    fn channels(&self, cols: Range<usize>, width: usize) -> Result<Array> {
        self.scan.part(&self.scan.channels, &self.tokens, cols, width)
    }

    /// One value for each head and token, as a column.
    fn column(&self, all: &Array) -> Result<Array> {
        self.scan.part(all, &self.tokens, 0..all.shape[2], 1)
    }

    /// The decay from the column's token to the row's, and 1 above the diagonal. Each entry sums
    /// its own span: differences of one long sum would lose precision.
    fn between(&self) -> Result<Array> {
        let spans = self.log_row.masked(&self.causal, 0.0)?.cumulative_sum(COLS, Span::After)?;
        Ok(spans.exp()?.named(Label::DECAY))
    }

    /// The decay from the block's start to each token, as a column.
    fn since_start(&self) -> Result<Array> {
        self.log_column.cumulative_sum(ROWS, Span::UpToAndIncluding)?.exp()
    }

    /// `queries · keysᵀ` on and below the diagonal.
    fn products(&self, queries: &Array, keys: &Array) -> Result<Array> {
        let products = queries.matmul(&keys.transposed()?)?.masked(&self.causal, 0.0)?;
        Ok(products.named(Label::scan("products of tokens")))
    }

    /// The state after the block, where each token adds `keysᵀ · values` to it.
    fn advance(&self, before: &Array, keys: &Array, values: &Array) -> Result<Array> {
        let until_end = self.log_column.cumulative_sum(ROWS, Span::After)?.exp()?;
        let added = keys.transposed()?.matmul(&values.multiply(&until_end)?)?;
        let last = self.tokens.len() - 1;
        before.multiply(&self.since_start()?.slice(ROWS, last..last + 1)?)?.add(&added)
    }
}
