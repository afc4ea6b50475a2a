//! `mlx-lm` as an arm.

use anyhow::Result;

use super::python::{self, Library, Package, as_tokens};
use super::remedy::{CHUNKED_SCAN, Remedy};
use super::spec::Spec;
use super::{Arm, Shared};
use crate::units::MIB;

/// mlx-lm's own `prefill_step_size`.
const DEFAULT_STEP: usize = 2048;

const LIBRARY: Library = Library {
    script: "mlx_lm_arm.py",
    packages: [
        Package {
            name: "mlx",
            requirement: if cfg!(target_os = "macos") { "mlx" } else { "mlx[cpu]" },
            option: "mlx",
            tested: &["0.32.3"],
        },
        Package {
            name: "mlx-lm",
            requirement: "mlx-lm",
            option: "version",
            tested: &["0.32.2", "0.31.3"],
        },
    ],
    installed_bytes: if cfg!(target_os = "macos") { 400 * MIB } else { 250 * MIB },
    options: &[("step", as_tokens), ("chunk", as_tokens)],
    // MLX tells nobody which arrays are alive, so its graph is always replayed.
    traces_real_runs: false,
    markers: |_| Vec::new(),
    dry_flags: |supposing| {
        let device = supposing.device.map(|it| format!("--device={}", it.name().to_lowercase()));
        Ok(supposing.bits.map(|bits| format!("--bits={bits}")).into_iter().chain(device).collect())
    },
    method: |trace| match trace.engine.device.as_str() {
        "Metal" => [
            "its own graph, replayed on shapes with Metal's kernels",
            "This was checked against peaks that others published, and never on a Mac",
            "It is MLX's own count, and leaves out MLX's buffer cache, which the footprint counts, and a kernel's private scratch",
        ],
        _ => [
            "its own graph, replayed on shapes for MLX's CPU device (add --device metal for a Mac)",
            "This is checked against MLX's own peak",
            "It leaves out the buffer cache and a kernel's private scratch",
        ],
    },
    remedy: |spec, symptom| match symptom.is_square && symptom.place.contains("ssm.py") {
        true => Remedy::new(CHUNKED_SCAN, spec.with("chunk", 64)),
        false => symptom.smaller_step(spec, "step", DEFAULT_STEP),
    },
};

pub fn read(spec: &Spec, shared: &Shared) -> Result<Box<dyn Arm>> {
    python::read(&LIBRARY, spec, shared)
}
