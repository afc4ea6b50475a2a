//! Choosing the instruction set at run time.

use anyhow::{Context, Result};
use fearless_simd::Level;

const VARIABLE: &str = "SSD_BENCH_SIMD";

/// The levels that this processor can run, best first.
pub fn available() -> Vec<(&'static str, Level)> {
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let native = [
        ("avx512", best.as_avx512().map(Level::Avx512)),
        ("avx2", best.as_avx2().map(Level::Avx2)),
        ("sse4.2", best.as_sse4_2().map(Level::Sse4_2)),
    ];
    #[cfg(target_arch = "aarch64")]
    let native = [("neon", best.as_neon().map(Level::Neon))];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let native = [("native", Some(best))];
    let native = native.into_iter().filter_map(|(name, level)| Some((name, level?)));
    native.chain([("portable", Level::fallback())]).collect()
}

pub fn chosen() -> Result<Level> {
    let (levels, asked) = (available(), std::env::var(VARIABLE).unwrap_or_default());
    let found =
        levels.iter().find(|(name, _)| asked.is_empty() || name.eq_ignore_ascii_case(&asked));
    found.map(|(_, level)| *level).with_context(|| {
        let names: Vec<_> = levels.iter().map(|(name, _)| *name).collect();
        format!("{VARIABLE} is `{asked}`, but this processor runs: {}", names.join(", "))
    })
}

pub fn name(level: Level) -> &'static str {
    let same = |other: &Level| std::mem::discriminant(other) == std::mem::discriminant(&level);
    available().into_iter().find(|(_, other)| same(other)).map_or("portable", |(name, _)| name)
}

/// Whether there are 32 registers of 16 lanes.
#[inline(always)]
pub fn is_wide(_level: Level) -> bool {
    #[cfg(target_arch = "x86_64")]
    return _level.as_avx512().is_some();
    #[cfg(not(target_arch = "x86_64"))]
    false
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
