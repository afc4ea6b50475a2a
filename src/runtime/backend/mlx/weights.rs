//! Weight matrices as MLX arrays, packed as they are stored.

use anyhow::Result;

use super::Mlx;
use super::array::Array;
use super::array::op::{Op, Packing};
use crate::model::encoding::{Dtype, Encoding, MXFP4_GROUP};
use crate::model::stored::StoredMatrix;
use crate::runtime::backend::Device;
use crate::trace::ledger::{Element, Label};

const CONVERTED: Label = Label::activations("weights in the activations' type");

pub struct Matrix {
    /// `None` for plain floats.
    packing: Option<Packing>,
    /// The weights, then their scales and biases if they have any.
    planes: Vec<Array>,
    multiplier: f32,
    device: Device,
}

impl Matrix {
    pub fn load(engine: &Mlx, stored: &StoredMatrix) -> Result<Self> {
        let mut planes = Vec::new();
        for (index, plane) in stored.encoding.planes(stored.cols).into_iter().enumerate() {
            let element = match Dtype::of_stored(plane.dtype) {
                Some(dtype) => dtype.into(),
                None if plane.dtype == safetensors::Dtype::U8 => Element::U8,
                None => Element::U32,
            };
            // A lone expert is held as a plain matrix, and needs no gathering.
            let stacked = [stored.experts, stored.rows, plane.cols];
            let shape = if stored.experts == 1 { &stacked[1..] } else { &stacked[..] };
            planes.push(engine.backend.filled(Label::WEIGHTS, shape, element, |bytes| {
                for (expert, bytes) in bytes.chunks_mut(stored.rows * plane.row_bytes()).enumerate()
                {
                    stored.read_rows(expert, index, 0..stored.rows, bytes)?;
                }
                Ok(())
            })?);
        }
        let packing = match stored.encoding {
            Encoding::Dense(_) => None,
            Encoding::Affine { bits, group, .. } => Some(Packing { bits, group, affine: true }),
            Encoding::Mxfp4 => Some(Packing { bits: 4, group: MXFP4_GROUP, affine: false }),
        };
        Ok(Self { packing, planes, multiplier: stored.multiplier, device: engine.device })
    }

    /// x · wᵀ in the type of `x`. With sorted `experts`, `x` is [routes, 1, cols].
    pub fn apply(&self, x: &Array, experts: Option<&Array>) -> Result<Array> {
        let experts = experts.filter(|_| self.planes[0].shape.len() == 3);
        // The CPU device gathers dense matrices in f32 alone.
        let widens = self.device == Device::Cpu && self.packing.is_none() && experts.is_some();
        let element = if widens { Element::F32 } else { x.element };
        let planes = self.planes.iter().map(|plane| floats_as(plane, element));
        let planes = planes.collect::<Result<Vec<_>>>()?;
        let product = match (self.packing, experts) {
            (Some(packing), _) => {
                let others: Vec<_> = experts.into_iter().chain(&planes).collect();
                x.then(Op::QuantizedMatmul { packing, gathered: experts.is_some() }, &others)?
            }
            (None, None) => x.matmul(&planes[0].transposed()?)?,
            (None, Some(experts)) => {
                x.cast(element)?.then(Op::GatherMatmul, &[&planes[0].transposed()?, experts])?
            }
        };
        product.cast(x.element)?.scaled(self.multiplier)
    }

    pub fn rows(&self, ids: &Array, element: Element) -> Result<Array> {
        let Some(packing) = self.packing else { return self.planes[0].take(ids)?.cast(element) };
        let planes = self.planes.iter().map(|plane| floats_as(&plane.take(ids)?, element));
        let planes = planes.collect::<Result<Vec<_>>>()?;
        ids.backend().apply(Op::Dequantize(packing, element), &planes.iter().collect::<Vec<_>>())
    }
}

/// Casts floats for one product, which costs nothing where they already have that type.
fn floats_as(plane: &Array, element: Element) -> Result<Array> {
    if plane.element.float().is_none() || plane.element == element {
        return Ok(plane.clone());
    }
    Ok(plane.cast(element)?.named(CONVERTED))
}
