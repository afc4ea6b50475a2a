//! What the `mlx` engine's graph holds between two evaluations.
//!
//! MLX allocates ahead of the work and frees behind it, so a stage holds every array that it
//! makes, but for those that an elementwise operation overwrites in place.

use super::{Device, Held, MixerSpec, Pass};
use crate::checkpoint::architecture::{Attention, Mamba, MatrixSpec, Mixer, Mlp, VectorSpec};
use crate::checkpoint::encoding::Encoding;
use crate::engine::{MLX_FUSED_HEAD_SIZES, MLX_QUERY_TILE};
use crate::model::arm::Arm;
use crate::units::MIB;

impl Pass<'_> {
    /// `columns` activations for each token.
    fn columns(&self, columns: usize) -> u128 {
        self.width * self.window * columns as u128
    }

    /// The residual stream and its norm.
    fn stream(&self) -> u128 {
        let hidden = self.architecture.hidden();
        let widened = self.architecture.network.scalars.residual_in_f32 && self.width < 4;
        self.columns(hidden * if widened { 3 } else { 2 })
    }

    /// The copies of weights, or of their scales, in the type of the activations.
    fn casts(&self, matrices: &[&MatrixSpec]) -> u128 {
        let widens_experts = self.device == Device::Cpu && self.width < 4;
        let floats = matrices.iter().map(|spec| match self.architecture.encoding(spec) {
            Encoding::Dense(_) if widens_experts && spec.experts.is_some() => 2 * spec.values(),
            encoding if encoding.float() == Some(self.builtin.dtype) => 0,
            Encoding::Dense(_) => spec.values(),
            Encoding::Affine { group, .. } => 2 * spec.values() / group as u128,
            Encoding::Mxfp4 => 0,
        });
        self.width * floats.sum::<u128>()
    }

    /// An MLP over `rows` rows, with its output.
    fn mlp(&self, mlp: &Mlp<MatrixSpec>, rows: u128) -> u128 {
        // With a gate: both projections and the sigmoid.
        let hidden = mlp.up.rows * if mlp.gate.is_some() { 3 } else { 1 };
        let matrices: Vec<_> = [&mlp.up, &mlp.down].into_iter().chain(&mlp.gate).collect();
        self.width * rows * (hidden + mlp.down.rows) as u128 + self.casts(&matrices)
    }

    fn mamba(&self, mamba: &Mamba<MatrixSpec, VectorSpec>) -> Vec<Held> {
        let (inner, channels, hidden) =
            (mamba.shape.inner(), mamba.shape.channels(), mamba.out.rows);
        let (heads, groups) = (mamba.shape.heads as u128, mamba.shape.groups as u128);
        let state = (inner * mamba.shape.state_size) as u128;
        // The decay matrices before and after their cumulative sum, C·Bᵀ and its mask; ten arrays
        // like x, and the inputs in f32.
        let squares = self.block * self.block * (4 * (2 * heads + groups) + 1);
        let widened = if self.width < 4 { channels + inner } else { 0 };
        let block = squares + 4 * (self.block * (10 * inner + widened) as u128 + 2 * state);
        let lazy = self.builtin.strategy.arm == Arm::ChunkedLazy;
        let in_flight = if lazy { self.window.div_ceil(self.block).min(LAZY_BLOCKS) } else { 1 };
        let finished = self.width * (self.window - self.block) * inner as u128;
        let held =
            |columns, bytes| Held::activations(self.stream() + self.columns(columns) + bytes);
        let conv = match self.device {
            // The projection, its copy behind the history, the convolution and the sigmoid.
            Device::Metal => self.columns(4 * channels),
            // The CPU device also unrolls the input, in f32, to convolve by a matrix product.
            Device::Cpu => {
                self.columns(channels) + 4 * self.window * (channels * (mamba.kernel + 5)) as u128
            }
        };
        vec![
            held(0, conv + self.casts(&[&mamba.xbc, &mamba.dt])),
            Held { scan: in_flight * block, ..held(channels, finished) },
            held(3 * inner + hidden, self.casts(&[&mamba.z, &mamba.out])),
        ]
    }

    fn attention(&self, attention: &Attention<MatrixSpec>) -> Vec<Held> {
        let Attention { shape, q, k, v, out } = attention;
        let fused = self.device == Device::Metal && MLX_FUSED_HEAD_SIZES.contains(&shape.head_size);
        let pairs = if fused { 0 } else { self.window.min(MLX_QUERY_TILE as u128) * self.tokens };
        let scores = pairs * (self.width * shape.heads as u128 + 1);
        let stages = [
            self.columns(q.rows + 2 * k.rows) + scores + self.casts(&[q, k, v]),
            self.columns(2 * q.rows) + scores,
            self.columns(2 * q.rows) + self.casts(&[out]),
        ];
        stages.map(|bytes| Held::activations(self.stream() + bytes)).to_vec()
    }
}

/// The blocks that MLX's scheduler lets a lazy scan allocate ahead of their work.
const LAZY_BLOCKS: u128 = 3;

pub fn stages(pass: &Pass, mixer: &MixerSpec) -> Vec<Held> {
    let held = |bytes| Held::activations(pass.stream() + bytes);
    match mixer {
        Mixer::Mamba(mamba) => pass.mamba(mamba),
        Mixer::Attention(attention) => pass.attention(attention),
        Mixer::Mlp(mlp) => vec![held(pass.mlp(mlp, pass.window))],
        Mixer::Experts(experts) => {
            let (chosen, cols) = (experts.routing.chosen, experts.routed.up.cols);
            // The gathered rows, the outputs in the order of tokens, and their sum.
            let routed = pass.mlp(&experts.routed, pass.window * chosen as u128)
                + pass.columns((2 * chosen + 1) * cols);
            let shared = experts.shared.as_ref().map_or(0, |shared| pass.mlp(shared, pass.window));
            vec![held(routed), held(pass.columns(pass.architecture.hidden()) + shared)]
        }
    }
}

pub fn head(pass: &Pass) -> u128 {
    let network = &pass.architecture.network;
    pass.casts(&[network.head.as_ref().unwrap_or(&network.embedding)])
}

pub fn runtime(pass: &Pass, held: Held) -> u128 {
    let cache_limit = pass.builtin.cache_limit_bytes.map_or(u128::MAX, u128::from);
    match pass.device {
        // The libraries, OpenBLAS's buffers, the CPU allocator's small cache, and a fifth for what
        // the count misses.
        Device::Cpu => u128::from(96 * MIB) + held.total() / 5,
        // No Metal figure has been measured. The margin allows a buffer cache as large as what is
        // live, and with it 6.5 arrays of decay matrices, where another engine's scan held 6.2.
        Device::Metal => {
            u128::from(512 * MIB)
                + 5 * held.scan / 4
                + held.activations / 2
                + cache_limit.min(held.total())
        }
    }
}
