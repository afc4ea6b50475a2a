//! `transformers` as an arm.

use anyhow::{Result, ensure};

use super::python::{self, Library, Package, as_tokens, one_of};
use super::remedy::{FUSED_ATTENTION, Remedy};
use super::spec::Spec;
use super::{Arm, Shared};
use crate::trace::Device;
use crate::util::units::MIB;

const LIBRARY: Library = Library {
    script: "transformers_arm.py",
    packages: [
        Package { name: "torch", requirement: "torch", option: "torch", tested: &["2.16.0"] },
        Package {
            name: "transformers",
            requirement: "transformers",
            option: "version",
            tested: &["5.27.1", "5.12.1"],
        },
    ],
    installed_bytes: 1_000 * MIB,
    options: &[
        ("attention", |text| one_of(text, "a kind of attention", &["eager", "sdpa"])),
        ("step", as_tokens),
        ("device", |text| Ok(text.to_lowercase())),
    ],
    default_step: None,
    traces_real_runs: true,
    markers: |spec| {
        let kind = spec.text("attention");
        kind.map(|kind| format!("attention ran as {kind}|the model has no attention"))
            .into_iter()
            .collect()
    },
    check: |_, _| Ok(()),
    dry_flags: |spec, supposing| {
        ensure!(
            supposing.bits.is_none(),
            "transformers does not load what mlx-lm quantizes: drop --bits, or that arm"
        );
        let device = match supposing.device.filter(|_| supposing.is_a_machine) {
            None => return Ok(Vec::new()),
            Some(Device::Cpu) => "cpu",
            Some(Device::Metal) => "mps",
            Some(Device::Cuda) => "cuda",
        };
        ensure!(
            spec.text("device").is_none_or(|own| own.to_lowercase().starts_with(device)),
            "that machine's device is {device}: drop the arm's `device`"
        );
        Ok(vec![format!("--device={device}")])
    },
    method: |_| {
        [
            "its own code, run on PyTorch's meta device",
            "This is checked against traced real runs on a CPU",
            "It leaves out a kernel's private scratch, and freed memory that the allocator keeps",
        ]
    },
    remedy: |spec, symptom| match symptom.is_attention_scores() && spec.has("attention", "eager") {
        true => Remedy::new(FUSED_ATTENTION, spec.with("attention", "sdpa")),
        false => symptom.smaller_step(spec, "step", symptom.tokens),
    },
    tiers: |_, _| Vec::new(),
    command: |_, _, _, _| Vec::new(),
};

pub fn read(spec: &Spec, shared: &Shared) -> Result<Box<dyn Arm>> {
    python::read(&LIBRARY, spec, shared)
}
