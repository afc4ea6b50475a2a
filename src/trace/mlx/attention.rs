//! Which attention Metal computes in one kernel, without holding its scores.
//!
//! The rules are those of `backend/metal/scaled_dot_product_attention.cpp`. Our `mlx` engine and
//! mlx-lm's tracer both ask here.

use serde::Deserialize;

use crate::trace::machine::{Chip, GpuSize};

/// Up to this many queries go to the vector kernels.
pub const MOST_DECODED: usize = 8;

/// One call of `scaled_dot_product_attention`.
#[derive(Clone, Copy, Deserialize)]
pub struct Attention {
    /// The sizes of a query's head and of a value's.
    pub head_sizes: (usize, usize),
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub mask: Mask,
    pub is_f32: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mask {
    None,
    Causal,
    Array,
}

/// A release of MLX, such as `[0, 32, 3]`.
pub type Version = [u32; 3];

/// The release that added it, its head sizes, and when it applies.
type Rule = (Version, &'static [(usize, usize)], fn(&Attention, Chip) -> bool);

const RULES: [Rule; 10] = [
    ([0, 0, 0], &[(64, 64), (80, 80), (128, 128)], is_prefill),
    ([0, 0, 0], &[(64, 64), (96, 96), (128, 128), (256, 256)], is_decoding),
    ([0, 32, 1], &[(96, 96)], is_prefill),
    ([0, 32, 1], &[(192, 128)], is_decoding),
    ([0, 32, 2], &[(72, 72)], is_prefill),
    ([0, 32, 2], &[(256, 256)], |it, chip| is_long_on_an_m5(it, chip) && it.mask == Mask::Causal),
    ([0, 32, 3], &[(96, 64)], is_prefill),
    ([0, 32, 3], &[(256, 256)], |it, chip| is_long_on_an_m5(it, chip) && it.mask == Mask::Array),
    ([0, 32, 3], &[(256, 256)], |it, _| {
        it.mask == Mask::Causal && it.queries == it.keys && it.keys >= 2048 && !it.is_f32
    }),
    ([0, 32, 3], &[(512, 512)], |it, chip| {
        let blocks = it.batch * it.heads * it.queries.div_ceil(32);
        is_long_on_an_m5(it, chip) && it.mask == Mask::Causal && blocks >= 1024
    }),
];

fn is_prefill(it: &Attention, _: Chip) -> bool {
    it.queries > MOST_DECODED
}

fn is_decoding(it: &Attention, _: Chip) -> bool {
    it.queries <= MOST_DECODED && it.queries * it.heads <= 32 * it.kv_heads
}

fn is_long_on_an_m5(it: &Attention, chip: Chip) -> bool {
    chip.has_matrix_units() && it.queries >= 1024 && !it.is_f32
}

impl Attention {
    pub fn is_fused(&self, chip: Chip, version: Version) -> bool {
        RULES.iter().any(|(since, head_sizes, applies)| {
            version >= *since && head_sizes.contains(&self.head_sizes) && applies(self, chip)
        })
    }

    /// Where this call is fused, the most queries of a shorter prefill step that would not be.
    pub fn longest_unfused(&self, chip: Chip, version: Version) -> Option<usize> {
        let is_unfused = |&queries: &usize| !Self { queries, ..*self }.is_fused(chip, version);
        self.is_fused(chip, version)
            .then(|| (MOST_DECODED + 1..self.queries.min(1 << 16)).rfind(is_unfused))?
    }
}

/// The blocks of keys whose partial results `sdpa_vector_2pass` stores, where that kernel runs.
pub fn key_blocks(chip: Chip, group: usize, queries: usize, keys: usize) -> Option<usize> {
    let (size, lanes) = (chip.gpu_size(), group * queries);
    let has_two_passes = (size >= GpuSize::Large && keys >= 1024) || (group > 1 && keys >= 4096);
    has_two_passes.then_some(match (size, lanes, keys) {
        (GpuSize::Large, 5.., 65_537..) | (GpuSize::Ultra, 6.., 65_536..) => 1024,
        (GpuSize::Large, 5.., 32_769..) | (GpuSize::Ultra, 6.., 16_384..) => 512,
        (GpuSize::Large, 5.., 8193..) | (GpuSize::Ultra, ..=2, 8193..) => 256,
        (GpuSize::Large, 5.., 1025..) | (GpuSize::Ultra, ..) => 128,
        (GpuSize::Large, ..) | (_, 4.., _) => 64,
        _ => 32,
    })
}
