//! `mlx-lm` as an arm.

use anyhow::{Result, ensure};

use super::python::{self, Library, Package, as_tokens, one_of};
use super::remedy::{CHUNKED_SCAN, Remedy};
use super::spec::Spec;
use super::tier::Tier;
use super::{Arm, Shared};
use crate::archive::trace::{Purpose, Trace};
use crate::trace::{Device, Workload};
use crate::util::units::MIB;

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
    options: &[
        ("step", as_tokens),
        ("chunk", as_tokens),
        ("kv_bits", |text| one_of(text, "a width for the cache", &["2", "4", "8"])),
        ("kv_start", |text| Ok(super::parse_cached(text)?.to_string())),
    ],
    default_step: Some(DEFAULT_STEP),
    // MLX tells nobody which arrays are alive, so its graph is always replayed.
    traces_real_runs: false,
    markers: |spec| {
        let marker =
            |bits| format!("the cache was quantized to {bits} bits|`kv_bits` does nothing");
        spec.text("kv_bits").map(marker).into_iter().collect()
    },
    check: |spec, workload| {
        ensure!(
            spec.text("kv_bits").is_none() || workload.concurrency == 1,
            "mlx-lm cannot batch a quantized cache, and serves one request at a time with it: drop --concurrency or `kv_bits`"
        );
        Ok(())
    },
    dry_flags: |spec, supposing| {
        ensure!(
            supposing.device != Some(Device::Cuda),
            "it is not traced for CUDA: use the arm transformers, or a GGUF"
        );
        let flags = Spec { name: String::new(), options: Vec::new() }
            .or("bits", supposing.bits)
            .or("group_size", supposing.group_size)
            .or("device", supposing.device.map(|it| it.name().to_lowercase()))
            .or("mlx", spec.text("mlx"));
        Ok(flags
            .options
            .iter()
            .map(|(key, value)| format!("--{}={value}", key.replace('_', "-")))
            .collect())
    },
    method: |trace| match trace.engine.device.as_str() {
        "Metal" => [
            "its own graph, replayed on shapes with Metal's kernels",
            "This was checked against peaks that others published, and never on a Mac",
            "It is MLX's own count, to which the footprint adds MLX's buffer cache. The rules for the kernels of MLX 0.32.1 and later were read in its source, and not held against a measurement",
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
    tiers,
    command,
};

fn tiers(spec: &Spec, workload: Workload) -> Vec<Tier> {
    let mut tiers = vec![Tier::of_steps(spec.clone(), DEFAULT_STEP, None)];
    // Of its programs, only the one for a lone prompt is as it is traced with a quantized cache.
    if (workload.cached, workload.concurrency) == (0, 1) {
        tiers.extend([8, 4].map(|bits| {
            let loss = format!("a cache in {bits} bits");
            Tier::of_steps(spec.with("kv_bits", bits), DEFAULT_STEP, Some(loss))
        }));
    }
    tiers
}

fn command(spec: &Spec, model: &str, workload: Workload, trace: &Trace) -> Vec<String> {
    let Workload { generate, cached, concurrency, .. } = workload;
    let caches = trace.bytes_for(Purpose::KvCache) + trace.bytes_for(Purpose::RecurrentState);
    // The server would keep the caches of ten more requests.
    let (program, flags) = match (cached, concurrency) {
        (0, 1) => ("generate", "--prompt -".into()),
        (_, 1) => ("chat", String::new()),
        (0, _) => ("server", format!("--decode-concurrency {concurrency} --prompt-cache-size 0")),
        _ => {
            ("server", format!("--decode-concurrency {concurrency} --prompt-cache-bytes {caches}"))
        }
    };
    let mut words = vec![format!("mlx_lm.{program}"), "--model".into(), model.into()];
    words.extend(format!("{flags} --max-tokens {generate}").split_whitespace().map(Into::into));
    for (key, flag) in [("step", "--prefill-step-size"), ("kv_bits", "--kv-bits")] {
        words.extend(spec.text(key).into_iter().flat_map(|value| [flag.into(), value.into()]));
    }
    words.extend(spec.has("trust_remote_code", "true").then(|| "--trust-remote-code".into()));
    words
}

pub fn read(spec: &Spec, shared: &Shared) -> Result<Box<dyn Arm>> {
    python::read(&LIBRARY, spec, shared)
}
