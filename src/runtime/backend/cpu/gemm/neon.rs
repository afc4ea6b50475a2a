//! The matrix product in bytes, with NEON's dot products.

use std::arch::aarch64::{int32x4_t, vcvtq_f32_s32};

use bytemuck::cast;
use fearless_simd::{Neon, f32x16, prelude::*};

use super::kernel::{Dot, Floats, Portable, Product};
use super::strip;

/// Proof that the processor has them.
#[derive(Clone, Copy)]
pub struct DotProducts(Neon);

impl DotProducts {
    pub fn detect(neon: Neon) -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(neon))
    }

    pub fn times_bytes(self, product: Product) {
        #[target_feature(enable = "neon,dotprod")]
        fn run(proof: DotProducts, product: Product) {
            strip::times_panels::<_, 1>(proof, product);
        }
        // SAFETY: only `detect` makes a `Self`.
        unsafe { run(self, product) }
    }
}

/// Stable Rust has no intrinsic for it. A 4-bit code is the same byte signed or unsigned.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn signed_dot(mut sum: int32x4_t, left: int32x4_t, right: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        std::arch::asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sum, in(vreg) left, in(vreg) right,
            options(pure, nomem, nostack),
        );
    }
    sum
}

impl Dot for DotProducts {
    type Floats = Portable<Neon>;
    const IS_INTEGER: bool = true;

    #[inline(always)]
    fn floats(self) -> Portable<Neon> {
        Portable(self.0)
    }

    #[inline(always)]
    fn step(self, left: f32x16<Neon>, right: f32x16<Neon>, sum: f32x16<Neon>) -> f32x16<Neon> {
        let (left, right, mut sum): ([int32x4_t; 4], [int32x4_t; 4], [int32x4_t; 4]) =
            (cast(left.to_array()), cast(right.to_array()), cast(sum.to_array()));
        for part in 0..4 {
            // SAFETY: `self` proves the instruction.
            sum[part] = unsafe { signed_dot(sum[part], left[part], right[part]) };
        }
        self.floats().load(&cast(sum))
    }

    #[inline(always)]
    fn finish(self, sum: f32x16<Neon>) -> f32x16<Neon> {
        let parts: [int32x4_t; 4] = cast(sum.to_array());
        // SAFETY: `self` proves NEON.
        self.floats().load(&cast(parts.map(|part| unsafe { vcvtq_f32_s32(part) })))
    }
}
