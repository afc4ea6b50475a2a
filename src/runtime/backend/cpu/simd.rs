//! Choosing the instruction set at run time.

use anyhow::{Context, Result};
use fearless_simd::Level as Vectors;

use super::gemm::kernel::Shortcuts;
#[cfg(target_arch = "aarch64")]
use super::gemm::neon::DotProducts;
#[cfg(target_arch = "x86_64")]
use super::gemm::x86::Avx512;

const VARIABLE: &str = "SSD_BENCH_SIMD";

#[derive(Clone, Copy)]
pub struct Level {
    pub name: &'static str,
    pub vectors: Vectors,
    /// For the matrix product alone.
    #[cfg(target_arch = "x86_64")]
    pub avx512: Option<Avx512>,
    #[cfg(target_arch = "aarch64")]
    pub dot_products: Option<DotProducts>,
    /// Those that a matrix product may take: none, but in bf16.
    pub allowed: Shortcuts,
}

impl Level {
    fn new(name: &'static str, vectors: Vectors) -> Self {
        Self {
            name,
            vectors,
            #[cfg(target_arch = "x86_64")]
            avx512: None,
            #[cfg(target_arch = "aarch64")]
            dot_products: None,
            allowed: Shortcuts::default(),
        }
    }
}

/// The levels that this processor can run, best first.
pub fn available() -> Vec<Level> {
    let best = Vectors::new();
    #[cfg(target_arch = "x86_64")]
    let native = {
        let avx2 = best.as_avx2().map(|it| Level::new("avx2", Vectors::Avx2(it)));
        let both = avx2.zip(Avx512::detect());
        [
            both.map(|(avx2, it)| Level { name: "avx512", avx512: Some(it), ..avx2 }),
            avx2,
            best.as_sse4_2().map(|it| Level::new("sse4.2", Vectors::Sse4_2(it))),
        ]
    };
    #[cfg(target_arch = "aarch64")]
    let native = [best.as_neon().map(|it| Level {
        dot_products: DotProducts::detect(it),
        ..Level::new("neon", Vectors::Neon(it))
    })];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let native = [Some(Level::new("native", best))];
    native.into_iter().flatten().chain([portable()]).collect()
}

pub fn portable() -> Level {
    Level::new("portable", Vectors::fallback())
}

pub fn chosen() -> Result<Level> {
    let (levels, asked) = (available(), std::env::var(VARIABLE).unwrap_or_default());
    let found = levels.iter().find(|it| asked.is_empty() || it.name.eq_ignore_ascii_case(&asked));
    found.copied().with_context(|| {
        let names: Vec<_> = levels.iter().map(|level| level.name).collect();
        format!("{VARIABLE} is `{asked}`, but this processor runs: {}", names.join(", "))
    })
}

/// Asks for a cache line ahead of its use, where stable Rust can. Any address will do.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 processor has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(_address.cast()) };
    }
}
