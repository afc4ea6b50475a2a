//! The `cpu` engine: eager, f32, on all cores.
//!
//! Every output is one fixed chain of operations whichever thread or tile computes it, so results
//! do not depend on the number of threads.

mod attention;
mod gemm;
mod grid;
mod mlp;
mod packed;
mod rowwise;
mod scan;
mod simd;
mod unpack;

use std::ops::Range;

use anyhow::{Result, anyhow};
use rayon::prelude::*;

use super::{AllocatorReading, Engine, EngineFacts, Route, ScanInput};
use crate::checkpoint::architecture::{AttentionShape, Mlp};
use crate::checkpoint::encoding::Dtype;
use crate::checkpoint::stored::{Floats, StoredMatrix};
use crate::probe::allocator;
use crate::units;
pub use mlp::BATCH_ROWS as EXPERT_BATCH_ROWS;
use packed::Packed;
use simd::Level;

#[derive(Clone, Copy)]
pub struct Cpu {
    level: Level,
}

pub struct Tensor {
    values: Vec<f32>,
    cols: usize,
}

impl Tensor {
    fn zeros(rows: usize, cols: usize) -> Result<Self> {
        Ok(Self { values: zeroed(rows.saturating_mul(cols))?, cols })
    }

    fn rows(&self) -> usize {
        self.values.len() / self.cols
    }
}

fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        let size = units::signed_size(len as f64 * size_of::<T>() as f64);
        anyhow!("cannot allocate {size}: `ssd-bench estimate --budget` gives the longest prompt that fits")
    })
}

impl Cpu {
    pub fn new() -> Result<Self> {
        Ok(Self { level: simd::chosen()? })
    }
}

impl Engine for Cpu {
    type Tensor = Tensor;
    type Matrix = Packed;
    type Vector = Floats;
    type Keys = attention::Keys;
    type Scan = scan::Scan;

    fn facts(&self) -> Result<EngineFacts> {
        Ok(EngineFacts {
            name: "cpu".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            device: format!("{}, {} threads", self.level.name, rayon::current_num_threads()),
            ..EngineFacts::default()
        })
    }

    fn allocator(&self) -> Result<AllocatorReading> {
        Ok(AllocatorReading {
            peak_bytes: allocator::peak(),
            active_bytes: allocator::active(),
            cache_bytes: None,
        })
    }

    fn reset_allocator_peak(&self) -> Result<()> {
        allocator::reset_peak();
        Ok(())
    }

    fn load_matrix(&self, stored: &StoredMatrix) -> Result<Packed> {
        Packed::load(stored)
    }

    fn load_vector(&self, values: Floats) -> Result<Floats> {
        Ok(values)
    }

    fn widen(&self, vector: &Floats) -> Result<Vec<f32>> {
        Ok(vector.widen())
    }

    fn tensor(&self, values: Vec<f32>, cols: usize, _: Dtype) -> Result<Tensor> {
        Ok(Tensor { values, cols })
    }

    fn to_host(&self, x: &Tensor) -> Result<Vec<f32>> {
        Ok(x.values.clone())
    }

    fn evaluate(&self, _: &[&Tensor]) -> Result<()> {
        Ok(())
    }

    fn embed(&self, table: &Packed, ids: &[u32], scale: f32, _: bool) -> Result<Tensor> {
        let mut x = Tensor::zeros(ids.len(), table.cols)?;
        x.values.par_chunks_mut(table.cols).zip(ids).for_each(|(row, &id)| {
            table.read_row(self.level, id as usize, row);
            row.iter_mut().for_each(|value| *value *= scale);
        });
        Ok(x)
    }

    fn last_row(&self, x: Tensor) -> Result<Tensor> {
        Ok(Tensor { values: x.values[x.values.len() - x.cols..].to_vec(), cols: x.cols })
    }

    fn add(&self, mut x: Tensor, y: Tensor, scale: f32) -> Result<Tensor> {
        let rows = x.values.par_chunks_mut(x.cols).zip(y.values.par_chunks(y.cols));
        rows.for_each(|(x, y)| rowwise::add_scaled(self.level, x, y, scale));
        Ok(x)
    }

    fn rms_norm(&self, x: &Tensor, gain: &Floats, eps: f32) -> Result<Tensor> {
        let (mut out, gain) = (Tensor::zeros(x.rows(), x.cols)?, gain.widen());
        out.values.par_chunks_mut(x.cols).zip(x.values.par_chunks(x.cols)).for_each(|(out, x)| {
            out.copy_from_slice(x);
            rowwise::rms_norm(self.level, out, &gain, eps);
        });
        Ok(out)
    }

    fn gated_norm(
        &self,
        mut x: Tensor,
        gate: Tensor,
        gain: &Floats,
        groups: usize,
        eps: f32,
    ) -> Result<Tensor> {
        let (width, gain) = (x.cols / groups, gain.widen());
        x.values.par_chunks_mut(x.cols).zip(gate.values.par_chunks(x.cols)).for_each(
            |(x, gate)| {
                rowwise::times_silu(self.level, x, gate);
                for (group, gain) in x.chunks_mut(width).zip(gain.chunks(width)) {
                    rowwise::rms_norm(self.level, group, gain, eps);
                }
            },
        );
        Ok(x)
    }

    fn linear(&self, x: &Tensor, weight: &Packed) -> Result<Tensor> {
        let mut out = Tensor::zeros(x.rows(), weight.rows)?;
        weight.apply(self.level, 0, &x.values, &mut out.values);
        Ok(out)
    }

    fn linear_to_host(&self, x: &Tensor, weight: &Packed) -> Result<Vec<f32>> {
        Ok(self.linear(x, weight)?.values)
    }

    fn mlp(&self, x: &Tensor, weights: &Mlp<Packed>) -> Result<Tensor> {
        mlp::dense(self.level, x, weights)
    }

    fn experts(&self, x: &Tensor, mlps: &Mlp<Packed>, routes: &[Route]) -> Result<Tensor> {
        mlp::routed(self.level, x, mlps, routes)
    }

    fn conv(
        &self,
        x: Tensor,
        history: &mut Tensor,
        weight: &Floats,
        bias: Option<&Floats>,
    ) -> Result<Tensor> {
        rowwise::conv(self.level, x, history, &weight.widen(), bias.map(Floats::widen))
    }

    fn new_keys(&self, shape: AttentionShape, capacity: usize) -> Result<attention::Keys> {
        attention::Keys::new(shape, capacity)
    }

    fn attend(
        &self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        keys: &mut attention::Keys,
    ) -> Result<Tensor> {
        keys.append(k, v)?;
        keys.attend(self.level, &q)
    }

    fn begin_scan(&self, input: ScanInput<Self>) -> Result<scan::Scan> {
        scan::Scan::new(input)
    }

    fn scan_block(
        &self,
        scan: &mut scan::Scan,
        tokens: Range<usize>,
        state: &mut Tensor,
    ) -> Result<()> {
        scan.block(self.level, tokens, &mut state.values)
    }

    fn evaluate_scan(&self, _: &scan::Scan, _: &Tensor) -> Result<()> {
        Ok(())
    }

    fn end_scan(&self, scan: scan::Scan) -> Result<Tensor> {
        Ok(scan.y)
    }
}
