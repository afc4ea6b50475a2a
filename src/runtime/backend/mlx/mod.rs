//! The `mlx` engine: lazy arrays, on Metal where there is one and on MLX's CPU device elsewhere.
//!
//! Its kernels are in every build, since any build can estimate them. Only running them needs MLX.

pub mod array;
mod attention;
mod mlp;
#[cfg(feature = "mlx")]
mod runtime;
mod scan;
mod weights;

use std::ops::Range;

use anyhow::Result;

use super::routing::{self, Routes};
use super::{
    AllocatorReading, Attended, AttentionInput, Device, Engine, EngineFacts, Gate, ScanInput,
};
use crate::model::encoding::Dtype;
use crate::model::network::{AttentionShape, Mlp, Routing};
use crate::model::rotary::Rotary;
use crate::model::stored::{Floats, StoredMatrix, StoredVector};
use crate::trace::ledger::{Element, Label, Ledger};
use crate::trace::machine::{Chip, MATRIX_UNITS_OS};
use crate::trace::mlx::Graph;
use array::op::{Op, Unary};
use array::{Array, Backend};
use weights::Matrix;

pub struct Mlx {
    backend: Backend,
    device: Device,
    chip: Chip,
    /// The type of the activations.
    element: Element,
}

impl Mlx {
    pub fn new(dtype: Dtype, cache_limit: Option<u64>) -> Result<Self> {
        let engine = Self::unconfigured()?;
        #[cfg(feature = "mlx")]
        runtime::configure(engine.device, cache_limit)?;
        #[cfg(not(feature = "mlx"))]
        let _ = cache_limit;
        Ok(Self { element: dtype.into(), ..engine })
    }

    /// For the driver, which asks about the device and must not change what its children inherit.
    #[cfg(feature = "mlx")]
    pub fn unconfigured() -> Result<Self> {
        let (device, chip) = (runtime::start()?, as_built(Chip::default()));
        Ok(Self { backend: Backend::Native, device, chip, element: Element::F32 })
    }

    #[cfg(not(feature = "mlx"))]
    pub fn unconfigured() -> Result<Self> {
        anyhow::bail!(
            "this build has no mlx engine: on a Mac, build with `--features mlx` (it needs CMake \
             and Xcode's Metal toolchain); on Linux, run cargo through scripts/with-mlx"
        )
    }

    pub fn dry(ledger: Ledger, device: Device, chip: Chip, dtype: Dtype) -> Self {
        let chip = as_built(chip);
        Self {
            backend: Backend::Dry(Graph::new(ledger, device, chip)),
            device,
            chip,
            element: dtype.into(),
        }
    }
}

/// A Mac build has the kernels for matrix units only if it targets a recent macOS.
fn as_built(chip: Chip) -> Chip {
    let target = option_env!("MACOSX_DEPLOYMENT_TARGET").and_then(|it| it.split_once('.'));
    let target = target.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    let has_kernels = !cfg!(target_os = "macos") || target >= Some(MATRIX_UNITS_OS);
    if has_kernels { chip } else { chip.without_matrix_units() }
}

impl Engine for Mlx {
    type Tensor = Array;
    type Matrix = Matrix;
    type Vector = Array;
    type KvCache = attention::KvCache;
    type Scan = scan::Scan;

    fn facts(&self) -> Result<EngineFacts> {
        match &self.backend {
            #[cfg(feature = "mlx")]
            Backend::Native => runtime::facts(self.device),
            Backend::Dry(_) => Ok(EngineFacts { name: "mlx".into(), ..EngineFacts::default() }),
        }
    }

    fn allocator(&self) -> Result<AllocatorReading> {
        match &self.backend {
            #[cfg(feature = "mlx")]
            Backend::Native => runtime::allocator(),
            Backend::Dry(_) => Ok(AllocatorReading::default()),
        }
    }

    fn reset_allocator_peak(&self) -> Result<()> {
        match &self.backend {
            #[cfg(feature = "mlx")]
            Backend::Native => runtime::reset_peak(),
            Backend::Dry(_) => Ok(()),
        }
    }

    #[cfg(feature = "mlx")]
    fn release_on_termination(&self) -> Result<()> {
        crate::util::interrupt::before_termination(|| match runtime::unwire() {
            Ok(()) => crate::util::console::note("Released MLX's wired memory."),
            Err(error) => crate::util::console::note(&format!("error: {error}")),
        })
    }

    fn ledger(&self) -> Option<&Ledger> {
        match &self.backend {
            #[cfg(feature = "mlx")]
            Backend::Native => None,
            Backend::Dry(graph) => Some(&graph.ledger),
        }
    }

    fn load_matrix(&self, stored: &StoredMatrix) -> Result<Matrix> {
        Matrix::load(self, stored)
    }

    fn load_vector(&self, stored: &StoredVector) -> Result<Array> {
        self.backend.filled(Label::WEIGHTS, &[stored.len], stored.dtype().into(), |bytes| {
            bytes.copy_from_slice(&stored.read()?.bytes);
            Ok(())
        })
    }

    fn vector(&self, values: Floats) -> Result<Array> {
        self.backend.constant(&[values.count()], values.dtype.into(), || values.bytes)
    }

    fn widen(&self, vector: &Array) -> Result<Vec<f32>> {
        vector.to_host()
    }

    fn tensor(&self, values: Vec<f32>, cols: usize, dtype: Dtype) -> Result<Array> {
        self.backend.floats(&[values.len() / cols, cols], dtype.into(), values)
    }

    fn zeros(&self, label: Label, rows: usize, cols: usize) -> Result<Array> {
        let zeros = self.backend.zeros(&[rows, cols], Element::F32)?.named(label);
        self.evaluate(&[&zeros])?;
        Ok(zeros)
    }

    fn rows(&self, x: &Array) -> usize {
        x.shape[0]
    }

    fn to_host(&self, x: &Array) -> Result<Vec<f32>> {
        x.to_host()
    }

    fn evaluate(&self, tensors: &[&Array]) -> Result<()> {
        self.backend.evaluate(tensors)
    }

    fn embed(&self, table: &Matrix, ids: &[u32], scale: f32, in_f32: bool) -> Result<Array> {
        let ids = self.backend.indices(ids.len(), ids.iter().copied())?;
        let rows = table.rows(&ids, if in_f32 { Element::F32 } else { self.element })?;
        Ok(rows.scaled(scale)?.named(Label::RESIDUAL))
    }

    fn last_row(&self, x: Array) -> Result<Array> {
        Ok(x.copy_rows_from(x.shape[0] - 1)?.named(Label::LAST_ROW))
    }

    fn add(&self, x: Array, y: Array, scale: f32) -> Result<Array> {
        Ok(x.add(&y.scaled(scale)?.cast(x.element)?)?.named(Label::RESIDUAL))
    }

    fn rms_norm(&self, x: &Array, gain: &Array, eps: f32) -> Result<Array> {
        let normed = x.rms_norm(eps)?.multiply(&gain.cast(x.element)?)?;
        Ok(normed.cast(self.element)?.named(Label::NORMED))
    }

    fn norm_groups(&self, x: Array, gain: &Array, width: usize, eps: f32) -> Result<Array> {
        let groups = x.cast(self.element)?.reshape(&[x.shape[0], x.shape[1] / width, width])?;
        let gain = gain.cast(self.element)?.reshape(&[gain.shape[0] / width, width])?;
        let normed = groups.rms_norm(eps)?.multiply(&gain)?;
        Ok(normed.reshape(&x.shape)?.named(Label::activations("normed heads")))
    }

    fn gate(&self, x: Array, gate: Array, kind: Gate) -> Result<Array> {
        let factor = match kind {
            Gate::Silu => gate.silu()?,
            Gate::Sigmoid => gate.unary(Unary::Sigmoid)?,
        };
        Ok(x.cast(factor.element)?.multiply(&factor)?.named(Label::activations("gated output")))
    }

    fn rotate(
        &self,
        x: Array,
        rotary: &Rotary,
        head_size: usize,
        position: usize,
    ) -> Result<Array> {
        attention::rotate(&x, rotary, head_size, position)
    }

    fn linear(&self, x: &Array, weight: &Matrix, name: &'static str) -> Result<Array> {
        Ok(weight.apply(x, None)?.named(Label::activations(name)))
    }

    fn mlp(&self, x: Array, weights: &Mlp<Matrix>) -> Result<Array> {
        mlp::feed_forward(&x, weights, None)
    }

    fn route(
        &self,
        x: &Array,
        router: &Matrix,
        bias: Option<&Array>,
        routing: Routing,
    ) -> Result<Routes> {
        let logits = self.linear(&x.cast(Element::F32)?, router, routing::LOGITS)?.to_host()?;
        let bias = bias.map(Array::to_host).transpose()?;
        Ok(Routes::choose(routing, x.shape[0], &logits, bias.as_deref()))
    }

    fn experts(&self, x: &Array, mlps: &Mlp<Matrix>, routes: &Routes) -> Result<Array> {
        mlp::routed(x, mlps, routes)
    }

    fn conv(
        &self,
        x: Array,
        history: &mut Array,
        weight: &Array,
        bias: Option<&Array>,
    ) -> Result<Array> {
        let (tokens, channels) = (x.shape[0], x.shape[1]);
        let padded = history.cast(x.element)?.then(Op::Concatenate { axis: 0 }, &[&x])?;
        let padded = padded.named(Label::activations("convolution input"));
        *history = padded.copy_rows_from(tokens)?.named(Label::HISTORY);
        let weight = weight.cast(x.element)?.reshape(&[channels, weight.shape[0] / channels, 1])?;
        let out =
            padded.reshape(&[1, padded.shape[0], channels])?.then(Op::Convolve, &[&weight])?;
        let mut out = out.reshape(&x.shape)?;
        if let Some(bias) = bias {
            out = out.add(&bias.cast(x.element)?)?;
        }
        Ok(out.silu()?.named(Label::CONVOLVED))
    }

    fn kv_cache(&self, shape: AttentionShape, capacity: usize) -> Result<attention::KvCache> {
        attention::KvCache::new(self, shape, capacity)
    }

    fn attend(
        &self,
        input: AttentionInput<Self>,
        cache: &mut attention::KvCache,
    ) -> Result<Attended<Self>> {
        cache.attend(self, input)
    }

    fn begin_scan(&self, input: ScanInput<Self>, _: usize) -> Result<scan::Scan> {
        scan::Scan::new(input)
    }

    fn scan_block(
        &self,
        scan: &mut scan::Scan,
        tokens: Range<usize>,
        state: &mut Array,
    ) -> Result<()> {
        scan.block(self, tokens, state)
    }

    fn evaluate_scan(&self, scan: &scan::Scan, state: &Array) -> Result<()> {
        self.evaluate(&[&scan.y, state])
    }

    fn end_scan(&self, scan: scan::Scan) -> Result<Array> {
        scan.y.reshape(&[scan.y.shape[0] * scan.y.shape[1], scan.y.shape[2]])
    }
}
