//! Where each weight lies on disk. Engines read through these into their own memory.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::encoding::{Dtype, Encoding};
use super::shards::Shard;
use super::spec::{Adjustment, Runs};

pub struct Extent {
    pub(super) shard: Arc<Shard>,
    pub(super) offset: u64,
}

pub struct StoredMatrix {
    pub rows: usize,
    pub cols: usize,
    /// 1 for a plain matrix.
    pub experts: usize,
    pub encoding: Encoding,
    pub multiplier: f32,
    pub(super) runs: Vec<Runs>,
    /// For each expert, the start of each of `encoding.planes()`. Empty if only a config was read.
    pub(super) extents: Vec<Vec<Extent>>,
}

pub struct StoredVector {
    pub len: usize,
    pub(super) stored_dtype: Dtype,
    pub(super) adjustment: Option<Adjustment>,
    /// `None` if only a config was read.
    pub(super) extent: Option<Extent>,
}

/// A short list of floats in its stored precision.
#[derive(Clone)]
pub struct Floats {
    pub dtype: Dtype,
    pub bytes: Vec<u8>,
}

const NO_WEIGHTS: &str = "only the model's config was read, so it has no weights to load";

impl Extent {
    /// Fills `into`, starting `skip` bytes in.
    fn read(&self, skip: usize, into: &mut [u8]) -> Result<()> {
        let read = self.shard.file.read_exact_at(into, self.offset + skip as u64);
        read.with_context(|| format!("cannot read {}", self.shard.path.display()))
    }
}

impl StoredMatrix {
    /// Fills `into` with `rows` of one of an expert's planes.
    pub fn read_rows(
        &self,
        expert: usize,
        plane: usize,
        rows: Range<usize>,
        into: &mut [u8],
    ) -> Result<()> {
        let extent = &self.extents.get(expert).context(NO_WEIGHTS)?[plane];
        let row_bytes = into.len() / rows.len();
        let mut row = rows.start;
        while row < rows.end {
            let (stored_row, neighbours) = self.stored_row(row);
            let count = neighbours.min(rows.end - row);
            let part = &mut into[(row - rows.start) * row_bytes..][..count * row_bytes];
            extent.read(stored_row * row_bytes, part)?;
            row += count;
        }
        Ok(())
    }

    /// Where `row` is stored, and how many rows from it on are stored side by side.
    fn stored_row(&self, mut row: usize) -> (usize, usize) {
        for runs in &self.runs {
            if row < runs.len * runs.count {
                let (run, within) = (row / runs.len, row % runs.len);
                return (runs.first + run * runs.period + within, runs.len - within);
            }
            row -= runs.len * runs.count;
        }
        unreachable!("a matrix has as many rows as its runs")
    }
}

impl StoredVector {
    /// The type of what `read` gives.
    pub fn dtype(&self) -> Dtype {
        if self.adjustment.is_some() { Dtype::F32 } else { self.stored_dtype }
    }

    pub fn read(&self) -> Result<Floats> {
        let mut bytes = vec![0; self.len * self.stored_dtype.bytes()];
        self.extent.as_ref().context(NO_WEIGHTS)?.read(0, &mut bytes)?;
        let stored = Floats { dtype: self.stored_dtype, bytes };
        let Some(adjustment) = &self.adjustment else { return Ok(stored) };
        let mut values = stored.widen();
        adjustment.apply(&mut values);
        Ok(Floats::new(Dtype::F32, values))
    }
}

impl Floats {
    pub fn new(dtype: Dtype, values: impl IntoIterator<Item = f32>) -> Self {
        Self { dtype, bytes: dtype.encode(values) }
    }

    pub fn count(&self) -> usize {
        self.bytes.len() / self.dtype.bytes()
    }

    pub fn widen(&self) -> Vec<f32> {
        self.dtype.decode(&self.bytes)
    }
}
