//! Weight matrices as MLX arrays, packed as they are stored.

use anyhow::Result;
use mlx_rs::{Array, ops};

use super::ffi::{self, Quantized};
use super::{F32, dims, float_type};
use crate::checkpoint::encoding::{Dtype, Encoding, MXFP4_GROUP};
use crate::checkpoint::stored::StoredMatrix;

pub struct Matrix {
    encoding: Encoding,
    /// The weights, then their scales and biases if they have any.
    planes: Vec<Array>,
}

impl Matrix {
    pub fn load(stored: &StoredMatrix) -> Result<Self> {
        let planes =
            stored.encoding.planes(stored.cols).into_iter().enumerate().map(|(index, plane)| {
                let shape = dims([stored.extents.len(), stored.rows, plane.cols]);
                let dtype = match Dtype::of_stored(plane.dtype) {
                    Some(dtype) => float_type(dtype),
                    None if plane.dtype == safetensors::Dtype::U8 => mlx_rs::Dtype::Uint8,
                    None => mlx_rs::Dtype::Uint32,
                };
                ffi::filled(&shape[usize::from(stored.extents.len() == 1)..], dtype, |bytes| {
                    let mut experts =
                        bytes.chunks_mut(stored.rows * plane.row_bytes()).zip(&stored.extents);
                    experts.try_for_each(|(bytes, extents)| extents[index].read(0, bytes))
                })
            });
        Ok(Self { encoding: stored.encoding, planes: planes.collect::<Result<_>>()? })
    }

    /// x · wᵀ in the type of `x`. With sorted `experts`, `x` is [routes, 1, cols].
    pub fn apply(&self, x: &Array, experts: Option<&Array>) -> Result<Array> {
        let planes = self
            .planes
            .iter()
            .map(|plane| floats_as(plane, x.dtype()))
            .collect::<Result<Vec<_>>>()?;
        // A lone expert is stored as a plain matrix, and needs no gathering.
        let experts = experts.filter(|_| planes[0].ndim() == 3);
        if let Some(quantized) = self.quantized(&planes) {
            return quantized.product(x, experts);
        }
        let weight = planes[0].swap_axes(-1, -2)?;
        Ok(match experts {
            None => x.matmul(weight)?,
            Some(experts) if ffi::metal_is_available() => {
                ops::gather_mm(x, weight, None, experts, true)?
            }
            // The CPU device gathers dense matrices in f32 alone.
            Some(experts) => {
                let (rows, weight) = (x.as_dtype(F32)?, weight.as_dtype(F32)?);
                ops::gather_mm(rows, weight, None, experts, true)?.as_dtype(x.dtype())?
            }
        })
    }

    pub fn rows(&self, ids: &Array, dtype: mlx_rs::Dtype) -> Result<Array> {
        let planes = self.planes.iter().map(|plane| floats_as(&plane.take_axis(ids, 0)?, dtype));
        let planes = planes.collect::<Result<Vec<_>>>()?;
        self.quantized(&planes).map_or_else(|| Ok(planes[0].clone()), |rows| rows.dequantize(dtype))
    }

    fn quantized<'a>(&self, planes: &'a [Array]) -> Option<Quantized<'a>> {
        let (group, bits, mode) = match self.encoding {
            Encoding::Dense(_) => return None,
            Encoding::Affine { bits, group, .. } => (group, bits, c"affine"),
            Encoding::Mxfp4 => (MXFP4_GROUP, 4, c"mxfp4"),
        };
        Some(Quantized {
            codes: &planes[0],
            scales: &planes[1],
            biases: planes.get(2),
            group,
            bits,
            mode,
        })
    }
}

/// Casts floats for one product, which costs nothing where they already have that type.
fn floats_as(plane: &Array, dtype: mlx_rs::Dtype) -> Result<Array> {
    Ok(if plane.dtype().is_float() { plane.as_dtype(dtype)? } else { plane.clone() })
}
