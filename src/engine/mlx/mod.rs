//! The `mlx` engine: lazy arrays, on Metal where there is one and on MLX's CPU device elsewhere.

mod attention;
mod ffi;
mod scan;
mod weights;

use std::ops::Range;

use anyhow::Result;
use mlx_rs::ops::indexing::IndexOp;
use mlx_rs::{Array, fast, memory, ops, transforms};

use super::{AllocatorReading, Engine, EngineFacts, Route, ScanInput};
use crate::checkpoint::architecture::{AttentionShape, Mlp};
use crate::checkpoint::encoding::Dtype;
use crate::checkpoint::stored::{Floats, StoredMatrix};
use weights::Matrix;

const F32: mlx_rs::Dtype = mlx_rs::Dtype::Float32;

#[derive(Clone, Copy)]
pub struct Mlx {
    /// The type of the activations.
    dtype: mlx_rs::Dtype,
    on_metal: bool,
}

impl Mlx {
    pub fn new(dtype: Dtype, cache_limit: Option<u64>) -> Result<Self> {
        let engine = Self::unconfigured()?;
        if let Some(limit) = cache_limit {
            memory::set_cache_limit(limit as usize)?;
        }
        if engine.on_metal {
            ffi::keep_f32_products();
        }
        Ok(Self { dtype: float_type(dtype), ..engine })
    }

    /// For the driver, which asks about the device and must not change what its children inherit.
    pub fn unconfigured() -> Result<Self> {
        // The first call through mlx-rs installs its error handler, which `ffi` relies on.
        memory::active_memory()?;
        Ok(Self { dtype: F32, on_metal: ffi::metal_is_available() })
    }
}

fn float_type(dtype: Dtype) -> mlx_rs::Dtype {
    match dtype {
        Dtype::F32 => F32,
        Dtype::F16 => mlx_rs::Dtype::Float16,
        Dtype::Bf16 => mlx_rs::Dtype::Bfloat16,
    }
}

/// Config limits keep every dimension inside an i32.
fn dims<const N: usize>(sizes: [usize; N]) -> [i32; N] {
    sizes.map(|size| size as i32)
}

fn list(values: &[u32]) -> Array {
    Array::from_slice(values, &dims([values.len()]))
}

/// `value` in the type of `x`, so that it does not promote `x`.
fn scalar_like(x: &Array, value: f32) -> Result<Array> {
    Ok(Array::from_f32(value).as_dtype(x.dtype())?)
}

fn scaled(x: Array, scale: f32) -> Result<Array> {
    Ok(if scale == 1.0 { x } else { x.multiply(scalar_like(&x, scale)?)? })
}

fn silu(x: &Array) -> Result<Array> {
    Ok(x.multiply(ops::sigmoid(x)?)?)
}

/// A copy of the rows of `x` from `first`. A plain slice would keep all of `x` alive.
fn copy_rows_from(x: &Array, first: i32) -> Result<Array> {
    Ok(x.take_axis(list(&(first as u32..x.dim(0) as u32).collect::<Vec<_>>()), 0)?)
}

fn feed_forward(x: &Array, mlp: &Mlp<Matrix>, experts: Option<&Array>) -> Result<Array> {
    let up = mlp.up.apply(x, experts)?;
    let hidden = match &mlp.gate {
        Some(gate) => silu(&gate.apply(x, experts)?)?.multiply(up)?,
        None => ops::maximum(&up, scalar_like(&up, 0.0)?)?.square()?,
    };
    mlp.down.apply(&hidden, experts)
}

impl Engine for Mlx {
    type Tensor = Array;
    type Matrix = Matrix;
    type Vector = Array;
    type Keys = attention::Keys;
    type Scan = scan::Scan;

    fn facts(&self) -> Result<EngineFacts> {
        // MLX tells its cache limit only in exchange for a new one.
        let cache_limit = memory::set_cache_limit(usize::MAX)?;
        memory::set_cache_limit(cache_limit)?;
        Ok(EngineFacts {
            name: "mlx".into(),
            version: ffi::version(),
            device: if self.on_metal { "Metal" } else { "CPU" }.into(),
            memory_limit_bytes: Some(memory::memory_limit()? as u64),
            cache_limit_bytes: Some(cache_limit as u64),
            working_set_bytes: ffi::device_size(c"max_recommended_working_set_size"),
        })
    }

    fn allocator(&self) -> Result<AllocatorReading> {
        ffi::synchronize()?;
        let active = memory::active_memory()?;
        Ok(AllocatorReading {
            // A reset leaves the peak at zero until the next allocation.
            peak_bytes: memory::peak_memory()?.max(active) as u64,
            active_bytes: active as u64,
            cache_bytes: Some(memory::cache_memory()? as u64),
        })
    }

    fn reset_allocator_peak(&self) -> Result<()> {
        Ok(memory::reset_peak_memory()?)
    }

    fn load_matrix(&self, stored: &StoredMatrix) -> Result<Matrix> {
        Matrix::load(stored)
    }

    fn load_vector(&self, values: Floats) -> Result<Array> {
        let len = values.bytes.len() / values.dtype.bytes();
        ffi::filled(&dims([len]), float_type(values.dtype), |bytes| {
            bytes.copy_from_slice(&values.bytes);
            Ok(())
        })
    }

    fn widen(&self, vector: &Array) -> Result<Vec<f32>> {
        self.to_host(vector)
    }

    fn tensor(&self, values: Vec<f32>, cols: usize, dtype: Dtype) -> Result<Array> {
        let shape = dims([values.len() / cols, cols]);
        Ok(Array::from_slice(&values, &shape).as_dtype(float_type(dtype))?)
    }

    fn to_host(&self, x: &Array) -> Result<Vec<f32>> {
        Ok(x.as_dtype(F32)?.contiguous()?.to_vec_exact()?)
    }

    fn evaluate(&self, tensors: &[&Array]) -> Result<()> {
        Ok(transforms::eval(tensors.iter().copied())?)
    }

    fn embed(&self, table: &Matrix, ids: &[u32], scale: f32, in_f32: bool) -> Result<Array> {
        scaled(table.rows(&list(ids), if in_f32 { F32 } else { self.dtype })?, scale)
    }

    fn last_row(&self, x: Array) -> Result<Array> {
        copy_rows_from(&x, x.dim(0) - 1)
    }

    fn add(&self, x: Array, y: Array, scale: f32) -> Result<Array> {
        Ok(x.add(scaled(y, scale)?)?)
    }

    fn rms_norm(&self, x: &Array, gain: &Array, eps: f32) -> Result<Array> {
        Ok(fast::rms_norm(x, Some(&gain.as_dtype(x.dtype())?), eps)?.as_dtype(self.dtype)?)
    }

    fn gated_norm(
        &self,
        x: Array,
        gate: Array,
        gain: &Array,
        groups: usize,
        eps: f32,
    ) -> Result<Array> {
        let gated = x.as_dtype(self.dtype)?.multiply(silu(&gate)?)?;
        let normed = fast::rms_norm(gated.reshape(&[x.dim(0), groups as i32, -1])?, None, eps)?;
        Ok(normed.reshape(x.shape())?.multiply(gain.as_dtype(self.dtype)?)?)
    }

    fn linear(&self, x: &Array, weight: &Matrix) -> Result<Array> {
        weight.apply(x, None)
    }

    fn linear_to_host(&self, x: &Array, weight: &Matrix) -> Result<Vec<f32>> {
        self.to_host(&weight.apply(&x.as_dtype(F32)?, None)?)
    }

    fn mlp(&self, x: &Array, mlp: &Mlp<Matrix>) -> Result<Array> {
        feed_forward(x, mlp, None)
    }

    fn experts(&self, x: &Array, mlps: &Mlp<Matrix>, routes: &[Route]) -> Result<Array> {
        let column = |field: fn(&Route) -> u32| list(&routes.iter().map(field).collect::<Vec<_>>());
        let mut by_token: Vec<u32> = (0..routes.len() as u32).collect();
        by_token.sort_by_key(|&index| routes[index as usize].token);
        let weights: Vec<f32> =
            by_token.iter().map(|&index| routes[index as usize].weight).collect();

        let rows = x.take_axis(column(|route| route.token), 0)?.expand_dims(1)?;
        let outputs = feed_forward(&rows, mlps, Some(&column(|route| route.expert)))?;
        let (tokens, cols) = (x.dim(0), x.dim(1));
        let outputs = outputs.take_axis(list(&by_token), 0)?.reshape(&[tokens, -1, cols])?;
        let weights =
            Array::from_slice(&weights, &[tokens, outputs.dim(1), 1]).as_dtype(x.dtype())?;
        Ok(outputs.multiply(weights)?.sum_axis(1, false)?)
    }

    fn conv(
        &self,
        x: Array,
        history: &mut Array,
        weight: &Array,
        bias: Option<&Array>,
    ) -> Result<Array> {
        let (tokens, channels) = (x.dim(0), x.dim(1));
        let padded = ops::concatenate(&[history.as_dtype(x.dtype())?, x.clone()], 0)?;
        *history = copy_rows_from(&padded, tokens)?;
        let weight = weight.as_dtype(x.dtype())?.reshape(&[channels, -1, 1])?;
        let mut out = ops::conv1d(padded.expand_dims(0)?, weight, 1, 0, 1, channels)?.index(0);
        if let Some(bias) = bias {
            out = out.add(bias.as_dtype(x.dtype())?)?;
        }
        silu(&out)
    }

    fn new_keys(&self, shape: AttentionShape, capacity: usize) -> Result<attention::Keys> {
        attention::Keys::new(shape, capacity, self.dtype)
    }

    fn attend(&self, q: Array, k: Array, v: Array, keys: &mut attention::Keys) -> Result<Array> {
        keys.append(k, v)?;
        keys.attend(q, self.on_metal)
    }

    fn begin_scan(&self, input: ScanInput<Self>) -> Result<scan::Scan> {
        scan::Scan::new(input)
    }

    fn scan_block(
        &self,
        scan: &mut scan::Scan,
        tokens: Range<usize>,
        state: &mut Array,
    ) -> Result<()> {
        scan.block(tokens.start as i32..tokens.end as i32, state)
    }

    fn evaluate_scan(&self, scan: &scan::Scan, state: &Array) -> Result<()> {
        Ok(transforms::eval(scan.outputs.last().into_iter().chain([state]))?)
    }

    fn end_scan(&self, scan: scan::Scan) -> Result<Array> {
        scan.finish()
    }
}
