//! The values of synthetic tensors.
//!
//! Matrices have zero mean and a deviation of 1/√cols, so that every block adds about as much to
//! the residual stream as the one before and the routers see different tokens differently.

use fastrand::Rng;
use sha2::{Digest, Sha256};

use crate::model::encoding::{Dtype, Encoding};
use crate::model::spec::{Adjustment, Role, VectorSpec};

const PIECE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub enum Noise {
    Uniform {
        dtype: Dtype,
        low: f32,
        high: f32,
    },
    /// Random bits: quantized codes.
    Codes,
    Byte(u8),
}

impl Noise {
    /// One for each of the encoding's planes.
    pub fn of_matrix(encoding: Encoding, deviation: f32) -> Vec<Self> {
        let constant = |dtype, value| Self::Uniform { dtype, low: value, high: value };
        match encoding {
            Encoding::Dense(dtype) => {
                let high = deviation * 3f32.sqrt();
                vec![Self::Uniform { dtype, low: -high, high }]
            }
            Encoding::Affine { bits, scales, .. } => {
                // A power of two keeps the bias exact in every dtype, and so the mean at zero.
                let levels = (1 << bits) as f32;
                let scale = (deviation * 12f32.sqrt() / levels).log2().round().exp2();
                let bias = -scale * (levels - 1.0) / 2.0;
                vec![Self::Codes, constant(scales, scale), constant(scales, bias)]
            }
            // The sixteen E2M1 values have a deviation of 2.9, and the exponent a bias of 127.
            Encoding::Mxfp4 => {
                vec![Self::Codes, Self::Byte((127.0 + (deviation / 2.9).log2()).round() as u8)]
            }
        }
    }

    pub fn of_vector(spec: &VectorSpec, dtype: Dtype) -> Self {
        let (low, high) = match spec.role {
            Role::Gain if matches!(spec.adjustment, Some(Adjustment::AddOne)) => (-0.1, 0.1),
            Role::Gain => (0.9, 1.1),
            Role::Conv { .. } => (-0.5, 0.5),
            Role::ConvBias => (-0.1, 0.1),
            // Mamba-2's initial ranges: dt from 0.001 to 0.1, and -A from 1 to 16.
            Role::DtBias => (-6.9, -2.3),
            Role::ALog => (0.0, 2.77),
            Role::RouterBias => (0.0, 0.0),
        };
        Self::Uniform { dtype, low, high }
    }

    /// Seeded by name, so that a tensor is the same whichever layers are written with it.
    pub fn pieces(self, name: &str, seed: u64, bytes: usize) -> impl Iterator<Item = Vec<u8>> {
        let digest = Sha256::new_with_prefix(seed.to_le_bytes()).chain_update(name).finalize();
        let mut rng = Rng::with_seed(u64::from_le_bytes(std::array::from_fn(|i| digest[i])));
        (0..bytes).step_by(PIECE_BYTES).map(move |start| {
            let len = PIECE_BYTES.min(bytes - start);
            match self {
                Self::Uniform { dtype, low, high } => {
                    dtype.encode((0..len / dtype.bytes()).map(|_| low + (high - low) * rng.f32()))
                }
                Self::Codes => {
                    let mut piece = vec![0; len];
                    rng.fill(&mut piece);
                    piece
                }
                Self::Byte(byte) => vec![byte; len],
            }
        })
    }
}
