//! What the `mlx` engine's graph holds between two evaluations.

use super::{Device, Held, MixerSpec, Pass};
use crate::checkpoint::architecture::{MatrixSpec, Mixer, Mlp};
use crate::checkpoint::encoding::Encoding;
use crate::engine::{MLX_FUSED_HEAD_SIZES, MLX_QUERY_TILE};
use crate::model::arm::Arm;
use crate::units::MIB;

pub fn stages(pass: &Pass, mixer: &MixerSpec) -> Vec<Held> {
    let _ = (pass, mixer, MLX_FUSED_HEAD_SIZES, MLX_QUERY_TILE);
    vec![]
}
pub fn head(pass: &Pass) -> u128 {
    0
}
pub fn runtime(pass: &Pass, held: Held) -> u128 {
    0
}
