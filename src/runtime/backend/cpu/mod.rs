//! The `cpu` engine: eager, on all cores, in f32 or with activations kept in bf16.
//!
//! Every output is one fixed chain of operations whichever thread or tile computes it, so results
//! do not depend on the number of threads.
//!
//! A kernel first asks for all its buffers and then, unless the run is dry, computes. In a dry run
//! the buffers are empty, so a loop over them does nothing.

mod attention;
mod buffer;
mod conv;
mod float;
mod gate;
mod gemm;
mod grid;
mod mlp;
mod packed;
mod rowwise;
mod scan;
mod simd;
mod tensor;
mod unpack;

use std::ops::Range;

use anyhow::Result;

use super::routing::{self, Routes};
use super::{AllocatorReading, Attended, AttentionInput, Engine, EngineFacts, Gate, ScanInput};
use crate::model::encoding::Dtype;
use crate::model::network::{AttentionShape, Mlp, Routing};
use crate::model::rotary::Rotary;
use crate::model::stored::{Floats, StoredMatrix, StoredVector};
use crate::process::probe::{allocator, host};
use crate::trace::ledger::{Element, Entry, Label, Ledger};
use buffer::Buffer;
use gemm::kernel::Shortcuts;
use packed::Packed;
use simd::Level;
use tensor::{Tensor, with_buffer};

pub struct Cpu {
    level: Level,
    /// Whether it keeps activations in bf16, which lets its products take `shortcuts`.
    is_narrow: bool,
    shortcuts: Shortcuts,
    threads: usize,
    ledger: Option<Ledger>,
    _product_scratch: Option<Entry>,
}

/// A short list of floats in its stored precision.
pub struct Vector {
    dtype: Dtype,
    len: usize,
    bytes: Buffer<u8>,
}

pub const THREADS_VARIABLE: &str = "RAYON_NUM_THREADS";

/// The threads that a worker will run, given any value that its arm sets for `THREADS_VARIABLE`.
pub fn threads(own_setting: Option<&String>) -> usize {
    let setting = own_setting.cloned().or_else(|| std::env::var(THREADS_VARIABLE).ok());
    let asked = setting.and_then(|text| text.parse().ok()).filter(|&threads: &usize| threads > 0);
    asked.unwrap_or_else(host::cores).min(rayon::max_num_threads())
}

impl Cpu {
    pub fn new(dtype: Dtype) -> Result<Self> {
        let (level, is_narrow) = (simd::chosen()?, dtype == Dtype::Bf16);
        let reserve = || {
            gemm::reserve_scratch();
            if is_narrow {
                packed::reserve_sums();
            }
        };
        rayon::broadcast(|_| reserve());
        reserve();
        let shortcuts = if is_narrow { level.shortcuts() } else { Shortcuts::default() };
        let threads = rayon::current_num_threads();
        Ok(Self { level, is_narrow, shortcuts, threads, ledger: None, _product_scratch: None })
    }

    pub fn dry(ledger: Ledger, threads: usize, dtype: Dtype) -> Self {
        let is_narrow = dtype == Dtype::Bf16;
        // The calling thread computes too, where the work is too small to share.
        let shape =
            [threads + 1, gemm::SCRATCH_FLOATS + if is_narrow { packed::SUMS_FLOATS } else { 0 }];
        let label = Label::activations("matrix products' scratch");
        let _product_scratch = Some(ledger.record(label, &shape, Element::F32));
        let (level, shortcuts) = (simd::portable(), Shortcuts::default());
        Self { level, is_narrow, shortcuts, threads, ledger: Some(ledger), _product_scratch }
    }

    /// The level for projections and attention. Scans and routers always multiply in f32.
    fn products(&self) -> Level {
        Level { allowed: self.shortcuts, ..self.level }
    }

    fn products_in_words(&self) -> String {
        let others = if self.shortcuts.pairs { "bf16" } else { "f32" };
        match self.shortcuts.bytes {
            _ if !self.is_narrow => String::new(),
            true => format!(
                ", products in 8-bit integers with 4-bit weights and in {others} with others"
            ),
            false => format!(", products in {others}"),
        }
    }

    fn widened(&self, vector: &Vector) -> Result<Buffer> {
        if self.is_dry() {
            return self.floats(Label::activations("widened vector"), &[vector.len]);
        }
        Ok(vector.dtype.decode(&vector.bytes).into())
    }
}

impl Engine for Cpu {
    type Tensor = Tensor;
    type Matrix = Packed;
    type Vector = Vector;
    type KvCache = attention::KvCache;
    type Scan = scan::Scan;

    fn facts(&self) -> Result<EngineFacts> {
        Ok(EngineFacts {
            name: "cpu".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            device: format!(
                "{}, {} threads{}",
                self.level.name,
                self.threads,
                self.products_in_words()
            )
            .into(),
            ..EngineFacts::default()
        })
    }

    fn allocator(&self) -> Result<AllocatorReading> {
        Ok(match &self.ledger {
            Some(_) => AllocatorReading::default(),
            None => AllocatorReading {
                peak_bytes: allocator::peak(),
                active_bytes: allocator::active(),
                cache_bytes: None,
            },
        })
    }

    fn reset_allocator_peak(&self) -> Result<()> {
        allocator::reset_peak();
        Ok(())
    }

    fn ledger(&self) -> Option<&Ledger> {
        self.ledger.as_ref()
    }

    fn load_matrix(&self, stored: &StoredMatrix) -> Result<Packed> {
        Packed::load(self, stored)
    }

    fn load_vector(&self, stored: &StoredVector) -> Result<Vector> {
        let (dtype, len) = (stored.dtype(), stored.len);
        let mut bytes = self.allocate(Label::WEIGHTS, &[len], dtype.into())?;
        if !self.is_dry() {
            bytes.copy_from_slice(&stored.read()?.bytes);
        }
        Ok(Vector { dtype, len, bytes })
    }

    fn vector(&self, values: Floats) -> Result<Vector> {
        Ok(Vector { dtype: values.dtype, len: values.count(), bytes: values.bytes.into() })
    }

    fn widen(&self, vector: &Vector) -> Result<Vec<f32>> {
        Ok(self.widened(vector)?.into_vec())
    }

    fn tensor(&self, values: Vec<f32>, cols: usize, _: Dtype) -> Result<Tensor> {
        Ok(Tensor { rows: values.len() / cols, cols, values: Buffer::from(values).into() })
    }

    fn zeros(&self, label: Label, rows: usize, cols: usize) -> Result<Tensor> {
        self.tensor_of(label, [rows, cols], false)
    }

    fn rows(&self, x: &Tensor) -> usize {
        x.rows
    }

    fn to_host(&self, x: &Tensor) -> Result<Vec<f32>> {
        Ok(x.to_vec())
    }

    fn move_to_host(&self, x: Tensor) -> Result<Vec<f32>> {
        Ok(x.into_floats(self, Label::LAST_ROW)?.into_vec())
    }

    fn evaluate(&self, _: &[&Tensor]) -> Result<()> {
        Ok(())
    }

    fn embed(&self, table: &Packed, ids: &[u32], scale: f32, in_f32: bool) -> Result<Tensor> {
        let mut x =
            self.tensor_of(Label::RESIDUAL, [ids.len(), table.cols], self.is_narrow && !in_f32)?;
        x.edit_rows(&|index, row, _| {
            table.read_row(self.level, ids[index] as usize, row);
            row.iter_mut().for_each(|value| *value *= scale);
        });
        Ok(x)
    }

    fn last_row(&self, x: Tensor) -> Result<Tensor> {
        if x.rows == 1 {
            return Ok(x);
        }
        let mut last = self.matrix(Label::LAST_ROW, 1, x.cols)?;
        let start = (x.rows - 1) * x.cols;
        with_buffer!(&x.values, all => float::convert(all.get(start..).unwrap_or_default(), last.floats_mut()?));
        Ok(last)
    }

    fn add(&self, mut x: Tensor, y: Tensor, scale: f32) -> Result<Tensor> {
        x.edit_rows(&|index, row, spare| {
            rowwise::add_scaled(self.level, row, y.row(index, spare), scale)
        });
        Ok(x)
    }

    fn rms_norm(&self, x: &Tensor, gain: &Vector, eps: f32) -> Result<Tensor> {
        let (mut out, gain) = (self.matrix(Label::NORMED, x.rows, x.cols)?, self.widened(gain)?);
        out.edit_rows(&|index, row, spare| {
            row.copy_from_slice(x.row(index, spare));
            rowwise::rms_norm(self.level, row, &gain, eps);
        });
        Ok(out)
    }

    fn norm_groups(&self, mut x: Tensor, gain: &Vector, width: usize, eps: f32) -> Result<Tensor> {
        let gain = self.widened(gain)?;
        x.edit_rows(&|_, row, _| {
            for (group, gain) in row.chunks_mut(width).zip(gain.chunks(width).cycle()) {
                rowwise::rms_norm(self.level, group, gain, eps);
            }
        });
        Ok(x)
    }

    fn gate(&self, mut x: Tensor, gate: Tensor, kind: Gate) -> Result<Tensor> {
        x.edit_rows(&|index, row, spare| {
            rowwise::gate(self.level, row, gate.row(index, spare), kind)
        });
        Ok(x)
    }

    fn gate_by_projection(
        &self,
        mut x: Tensor,
        input: Tensor,
        weight: &Packed,
        kind: Gate,
    ) -> Result<Tensor> {
        with_buffer!(&mut x.values, all => with_buffer!(&input.values, input => {
            gate::by_projection(self, all, input, x.rows, weight, kind)?;
        }));
        Ok(x)
    }

    fn rotate(
        &self,
        mut x: Tensor,
        rotary: &Rotary,
        head_size: usize,
        position: usize,
    ) -> Result<Tensor> {
        x.edit_rows(&|index, row, _| rowwise::rotate(row, rotary, head_size, position + index));
        Ok(x)
    }

    fn linear(&self, x: &Tensor, weight: &Packed, name: &'static str) -> Result<Tensor> {
        let mut out = self.matrix(Label::activations(name), x.rows, weight.rows)?;
        if !self.is_dry() {
            with_buffer!(&x.values, x => with_buffer!(&mut out.values, out => weight.apply(self.products(), x, out)));
        }
        Ok(out)
    }

    fn mlp(&self, x: Tensor, weights: &Mlp<Packed>) -> Result<Tensor> {
        let values = with_buffer!(x.values, all => mlp::dense(self, all, x.rows, weights)?.into());
        Ok(Tensor { values, rows: x.rows, cols: weights.down.rows })
    }

    fn route(
        &self,
        x: &Tensor,
        router: &Packed,
        bias: Option<&Vector>,
        routing: Routing,
    ) -> Result<Routes> {
        let mut logits =
            self.floats(Label::activations(routing::LOGITS), &[x.rows, router.rows])?;
        if !self.is_dry() {
            with_buffer!(&x.values, all => router.apply(self.level, all, &mut logits));
        }
        let bias = bias.map(|bias| self.widened(bias)).transpose()?;
        Ok(Routes::choose(routing, x.rows, &logits, bias.as_deref()).noted_in(self.ledger()))
    }

    fn experts(&self, x: &Tensor, mlps: &Mlp<Packed>, routes: &Routes) -> Result<Tensor> {
        let values =
            with_buffer!(&x.values, all => mlp::routed(self, all, x.rows, mlps, routes)?.into());
        Ok(Tensor { values, rows: x.rows, cols: x.cols })
    }

    fn conv(
        &self,
        x: Tensor,
        history: &mut Tensor,
        weight: &Vector,
        bias: Option<&Vector>,
    ) -> Result<Tensor> {
        conv::convolve(self, x, history, weight, bias)
    }

    fn kv_cache(&self, shape: AttentionShape, capacity: usize) -> Result<attention::KvCache> {
        attention::KvCache::new(self, shape, capacity)
    }

    fn attend(
        &self,
        input: AttentionInput<Self>,
        cache: &mut attention::KvCache,
    ) -> Result<Attended<Self>> {
        cache.write(self, input.k, input.v, input.position)?;
        cache.attend(self, input.q, input.position, input.scores)
    }

    fn begin_scan(&self, input: ScanInput<Self>, block_length: usize) -> Result<scan::Scan> {
        scan::Scan::new(self, input, block_length)
    }

    fn scan_block(
        &self,
        scan: &mut scan::Scan,
        tokens: Range<usize>,
        state: &mut Tensor,
    ) -> Result<()> {
        if !self.is_dry() {
            scan.block(self.level, tokens, state.floats_mut()?);
        }
        Ok(())
    }

    fn evaluate_scan(&self, _: &scan::Scan, _: &Tensor) -> Result<()> {
        Ok(())
    }

    fn end_scan(&self, scan: scan::Scan) -> Result<Tensor> {
        scan.into_outputs(self)
    }
}
