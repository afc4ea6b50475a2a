//! The part of a report that says what ran, where, and what the figures mean there.

use super::summary::Summary;
use crate::archive::manifest::{ArmFacts, Manifest, PromptSource, shell_line};
use crate::archive::plan::{ArmPlan, Runner};
use crate::engine::EngineFacts;
use crate::units::{count, size};

pub fn setup(manifest: &Manifest, summary: &Summary) -> Vec<String> {
    let (host, plan) = (&manifest.host, &manifest.plan);
    let mut lines = vec![
        format!(
            "Host: {}, {} cores, {} of memory, {} of swap in use; {} on {}.",
            host.chip,
            host.cores,
            size(host.memory_bytes),
            size(host.swap_used_bytes),
            host.os_version,
            host.architecture
        ),
        format!(
            "Tool: ssd-bench {} (SHA-256 {}), started {}.",
            manifest.tool_version, manifest.tool_sha256, manifest.created
        ),
        format!(
            "Samples: {} a cell, each a fresh process that prefills and then decodes {} tokens; arms interleaved; budget {}.",
            plan.reps,
            plan.generate,
            size(manifest.budget_bytes)
        ),
    ];
    lines.extend(manifest.prompts.as_ref().map(|prompts| {
        let source = match prompts.source {
            PromptSource::BuiltInText => "the built-in text",
            PromptSource::File => "the text of --prompt-file",
            PromptSource::SeededIds => "seeded token ids",
        };
        format!("Prompts: {source}, the same for every arm.")
    }));
    if let Some(model) = &manifest.model {
        let mut line = format!("Model: {}", model.name);
        line.extend(model.commit.as_ref().map(|commit| format!(" at commit {commit}")));
        line.extend(model.shape.as_ref().map(|shape| {
            let kind = if model.synthetic { "synthetic weights" } else { "weights" };
            format!(
                ", {}, {} parameters, {} of {kind}",
                shape.family,
                count(shape.parameters as usize),
                size(shape.weights_bytes)
            )
        }));
        lines.push(line + ".");
        lines.extend(
            model.files.iter().map(|(name, hash)| format!("Model file {name}: SHA-256 {hash}.")),
        );
    }
    for (arm, facts) in plan.arms.iter().zip(&manifest.arms) {
        let reported = summary.cells_of(&arm.name).find_map(|cell| cell.first()?.engine.as_ref());
        lines.push(describe_arm(arm, facts, reported.or(facts.engine.as_ref())));
    }
    lines
}

fn describe_arm(arm: &ArmPlan, facts: &ArmFacts, engine: Option<&EngineFacts>) -> String {
    let mut parts = vec![match &arm.runner {
        Runner::Builtin(builtin) => {
            let mut text =
                format!("built-in {} in {}", builtin.strategy.arm.name(), builtin.dtype.name());
            text.extend(builtin.strategy.chunk_size.map(|size| format!(", chunks of {size}")));
            text.extend(builtin.strategy.window.map(|size| format!(", windows of {size}")));
            text
        }
        Runner::Command(command) => format!("command {}", command.join(" ")),
        Runner::Server(server) => format!("server {}", server.command.join(" ")),
    }];
    if let Some(engine) = engine {
        parts.push(format!("engine {} {} ({})", engine.name, engine.version, engine.device));
        let limits = [
            ("memory limit", engine.memory_limit_bytes),
            ("cache limit", engine.cache_limit_bytes),
            ("working set", engine.working_set_bytes),
        ];
        parts.extend(
            limits.into_iter().filter_map(|(name, bytes)| Some(format!("{name} {}", size(bytes?)))),
        );
    }
    parts.extend(arm.env.iter().map(|(name, value)| shell_line(&[format!("{name}={value}")])));
    parts.extend(arm.require.iter().map(|pattern| format!("requires /{pattern}/")));
    parts.extend(arm.forbid.iter().map(|pattern| format!("forbids /{pattern}/")));
    parts.extend(facts.programs.iter().map(|program| {
        let checkout = program.git.as_ref().map(|git| {
            format!(", commit {}{}", git.commit, if git.dirty { " (dirty)" } else { "" })
        });
        format!("{} has SHA-256 {}{}", program.name, program.sha256, checkout.unwrap_or_default())
    }));
    format!("Arm {}: {}.", arm.name, parts.join("; "))
}

pub fn meanings(manifest: &Manifest) -> Vec<String> {
    let process = if manifest.host.os == "macos" {
        "Process peak is the lifetime maximum physical footprint. It counts Metal buffers and compressed memory, but not clean pages of mapped files."
    } else {
        "Process peak is Linux's high-water mark of resident memory (VmHWM). It counts the pages of mapped files once they are touched, but not swapped pages."
    };
    let lines = [
        process,
        "Allocator peak is the engine's own count, weights included. MLX's leaves out its buffer cache, which the process peak counts.",
        "Above weights is the process peak less the stored weights. Where it says \"over load\", it is less the arm's measured memory after load, since an outside engine may map its weights or load them lazily.",
        "Reduction is of the median process peak, against the first arm. Δ is the largest difference between the last position's logits and the reference arm's.",
        "A dash is a figure that was not measured: the cell did not run, or the arm does not report it.",
    ];
    lines.map(Into::into).into()
}
