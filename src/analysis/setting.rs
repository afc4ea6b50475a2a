//! Where a sweep ran and on what: the line that a reader needs before any figure.

use itertools::Itertools;

use super::cells::Cell;
use crate::archive::device::Device;
use crate::archive::manifest::{Host, Manifest};
use crate::archive::protocol::EngineFacts;
use crate::util::units::{counted, listed, size};

/// What each arm said of its engine or, failing that, what was known of it beforehand.
pub fn engine_of<'a>(
    manifest: &'a Manifest,
    cells: &[Cell<'a>],
    arm_index: usize,
) -> Option<&'a EngineFacts> {
    let mut own = cells.iter().filter(|cell| cell.arm_index == arm_index);
    own.find_map(|cell| cell.first()?.engine.as_ref()).or(manifest.arms[arm_index].engine.as_ref())
}

pub fn describe_host(host: &Host) -> String {
    format!(
        "{} with {} and {} on {}",
        host.chip,
        counted(host.cores, "core"),
        size(host.memory_bytes),
        host.os_version
    )
}

pub fn sentence(manifest: &Manifest, cells: &[Cell]) -> String {
    let (mut devices, mut engines) = (Vec::new(), Vec::new());
    for (index, arm) in manifest.plan.arms.iter().enumerate() {
        let engine = engine_of(manifest, cells, index);
        let on_gpu = cells.iter().any(|cell| cell.arm_index == index && cell.uses_a_gpu());
        let device = match engine.map(|engine| engine.device.kind) {
            _ if on_gpu => "a GPU",
            Some(Device::Metal) => "Metal",
            // No outside program on a Mac tells what it computes on.
            None if manifest.host.os == "macos" => "a device that the arm does not name",
            _ => "a CPU",
        };
        let name = match engine {
            Some(engine) if arm.builtin().is_some() => {
                format!("the built-in {} engine", engine.name)
            }
            Some(engine) => format!("{} {}", engine.name, engine.version).trim().into(),
            None if arm.server().is_some() => "the plan's own servers".into(),
            None => "the plan's own commands".into(),
        };
        devices.push(device.to_owned());
        engines.push(name);
    }
    let [devices, engines] = [devices, engines].map(|it| it.into_iter().unique().collect_vec());
    let not_metal = if devices == ["a CPU"] { ", not on Metal or a GPU" } else { "" };
    let model = manifest.model.as_ref().filter(|_| uses_the_weights(manifest));
    let weights = model.map(|model| {
        let kind =
            if model.synthetic { "synthetic (seeded noise)" } else { "the checkpoint's own" };
        let bytes = model.shape.as_ref().map(|shape| format!(", {}", size(shape.weights_bytes)));
        format!(" Weights: {kind}{}.", bytes.unwrap_or_default())
    });
    format!(
        "Measured on {}{not_metal} ({}, {}), with {}.{}",
        listed(devices),
        manifest.host.chip,
        if manifest.host.os == "macos" { "macOS" } else { "Linux" },
        listed(engines),
        weights.unwrap_or_default()
    )
}

/// A plan may name a model only for its tokenizer.
pub fn uses_the_weights(manifest: &Manifest) -> bool {
    let names_it = |text: &String| text.contains("{model}");
    manifest.plan.arms.iter().any(|arm| {
        arm.builtin().is_some() || arm.command().iter().chain(arm.env.values()).any(names_it)
    })
}
