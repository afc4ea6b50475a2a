//! The matrix product's instructions on x86-64, where `fearless_simd` lacks them.
//!
//! It offers AVX-512 from Ice Lake on, which leaves out Skylake and Cascade Lake. In f32, each sum
//! is the same chain of operations as in AVX2.

use std::arch::x86_64::*;

use bytemuck::cast;
use fearless_simd::{Avx2, f32x16, prelude::*};

use super::kernel::{Dot, Floats, Portable, Product};
use super::{LANES, strip};

/// Proof that the processor has AVX-512F, and whether it has two of its extensions.
#[derive(Clone, Copy)]
pub struct Avx512 {
    pub has_bf16: bool,
    pub has_vnni: bool,
}

#[derive(Clone, Copy)]
struct Pairs(Avx512);

#[derive(Clone, Copy)]
struct Bytes(Avx512);

/// Its sums are of 16 bits, which hold 32 products of a 4-bit code and a byte.
#[derive(Clone, Copy)]
pub struct Avx2Bytes(pub Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx512f").then(|| Self {
            has_bf16: is_x86_feature_detected!("avx512bf16"),
            has_vnni: is_x86_feature_detected!("avx512vnni"),
        })
    }

    pub fn times_floats(self, product: Product) {
        #[target_feature(enable = "avx512f")]
        fn run(proof: Avx512, product: Product) {
            strip::times_panels::<_, 2>(proof, product);
        }
        // SAFETY: only `detect` makes a `Self`.
        unsafe { run(self, product) }
    }

    pub fn times_pairs(self, product: Product) {
        #[target_feature(enable = "avx512f,avx512bf16")]
        fn run(proof: Avx512, product: Product) {
            strip::times_panels::<_, 2>(Pairs(proof), product);
        }
        assert!(self.has_bf16);
        // SAFETY: that has just been checked.
        unsafe { run(self, product) }
    }

    pub fn times_bytes(self, product: Product) {
        #[target_feature(enable = "avx512f,avx512vnni")]
        fn run(proof: Avx512, product: Product) {
            strip::times_panels::<_, 2>(Bytes(proof), product);
        }
        assert!(self.has_vnni);
        // SAFETY: that has just been checked.
        unsafe { run(self, product) }
    }
}

impl Floats for Avx512 {
    type Vector = __m512;

    #[inline(always)]
    fn load(self, lanes: &[f32; LANES]) -> __m512 {
        cast(*lanes)
    }

    #[inline(always)]
    fn store(self, vector: __m512) -> [f32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves AVX-512F.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: as above.
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: as above.
        unsafe { _mm512_fmadd_ps(a, b, sum) }
    }
}

impl Dot for Pairs {
    type Floats = Avx512;

    #[inline(always)]
    fn floats(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn step(self, left: __m512, right: __m512, sum: __m512) -> __m512 {
        // SAFETY: only `times_pairs` makes a `Self`, and the types differ in name alone.
        unsafe {
            let pairs = std::mem::transmute::<__m512, __m512bh>;
            _mm512_dpbf16_ps(sum, pairs(left), pairs(right))
        }
    }
}

impl Dot for Bytes {
    type Floats = Avx512;
    const IS_INTEGER: bool = true;

    #[inline(always)]
    fn floats(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn step(self, left: __m512, right: __m512, sum: __m512) -> __m512 {
        // SAFETY: only `times_bytes` makes a `Self`.
        cast(unsafe { _mm512_dpbusd_epi32(cast(sum), cast(right), cast(left)) })
    }

    #[inline(always)]
    fn finish(self, sum: __m512) -> __m512 {
        // SAFETY: as above.
        unsafe { _mm512_cvtepi32_ps(cast(sum)) }
    }
}

/// Given intrinsics, the compiler regroups a block's additions and runs out of registers.
#[inline]
#[target_feature(enable = "avx2")]
fn add_products(mut sum: __m256i, codes: __m256i, bytes: __m256i) -> __m256i {
    // SAFETY: it touches only these registers.
    unsafe {
        std::arch::asm!(
            "vpmaddubsw {products}, {codes}, {bytes}",
            "vpaddw {sum}, {sum}, {products}",
            sum = inout(ymm_reg) sum, products = out(ymm_reg) _,
            codes = in(ymm_reg) codes, bytes = in(ymm_reg) bytes,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl Dot for Avx2Bytes {
    type Floats = Portable<Avx2>;
    const IS_INTEGER: bool = true;

    #[inline(always)]
    fn floats(self) -> Portable<Avx2> {
        Portable(self.0)
    }

    #[inline(always)]
    fn step(self, left: f32x16<Avx2>, right: f32x16<Avx2>, sum: f32x16<Avx2>) -> f32x16<Avx2> {
        let (left, right, mut sum): ([__m256i; 2], [__m256i; 2], [__m256i; 2]) =
            (cast(left.to_array()), cast(right.to_array()), cast(sum.to_array()));
        for half in 0..2 {
            // SAFETY: `self` proves AVX2.
            sum[half] = unsafe { add_products(sum[half], right[half], left[half]) };
        }
        self.floats().load(&cast(sum))
    }

    #[inline(always)]
    fn finish(self, sum: f32x16<Avx2>) -> f32x16<Avx2> {
        let [low, high]: [__m256i; 2] = cast(sum.to_array());
        // SAFETY: as above.
        let halves = unsafe {
            let ones = _mm256_set1_epi16(1);
            [
                _mm256_cvtepi32_ps(_mm256_madd_epi16(low, ones)),
                _mm256_cvtepi32_ps(_mm256_madd_epi16(high, ones)),
            ]
        };
        self.floats().load(&cast(halves))
    }
}
