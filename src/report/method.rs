//! The part of a report that says what ran, where, and what the figures mean there.

use itertools::Itertools;

use crate::analysis::Summary;
use crate::analysis::setting::{describe_host, engine_of};
use crate::archive::builtin::{Builtin, Logits, Scores};
use crate::archive::manifest::{ArmFacts, Manifest, ModelFacts, PromptSource, shell_line};
use crate::archive::plan::{ArmPlan, Runner, Server};
use crate::archive::protocol::EngineFacts;
use crate::archive::stored_name;
use crate::util::units::{self, count, counted, listed, size};

pub fn setup(manifest: &Manifest, summary: &Summary) -> Vec<String> {
    let plan = &manifest.plan;
    let mut lines = hosts(manifest);
    lines.push(format!(
        "Tool: ssd-bench {} (SHA-256 {}), started {}.",
        manifest.tool_version, manifest.tool_sha256, manifest.created
    ));
    lines.push(format!(
        "Samples: {} a cell, each a fresh process that prefills and is then asked to decode {}; arms interleaved; budget {}.",
        plan.reps,
        asked_to_decode(summary),
        size(manifest.budget_bytes)
    ));
    lines.extend(manifest.prompts.as_ref().map(|prompts| {
        let source = match prompts.source {
            PromptSource::BuiltInText => "the built-in text",
            PromptSource::File => "the text of --prompt-file",
            PromptSource::SeededIds => "seeded token ids",
        };
        format!("Prompts: {source}, the same for every arm.")
    }));
    if let Some(model) = &manifest.model {
        lines.push(describe_model(model));
        lines.extend(
            model.files.iter().map(|(name, hash)| format!("Model file {name}: SHA-256 {hash}.")),
        );
    }
    for (index, (arm, facts)) in plan.arms.iter().zip(&manifest.arms).enumerate() {
        lines.push(describe_arm(arm, facts, engine_of(manifest, &summary.cells, index)));
    }
    lines
}

fn hosts(manifest: &Manifest) -> Vec<String> {
    let host = &manifest.host;
    if manifest.merged.is_empty() {
        return vec![format!(
            "Host: {}, {}, {} of memory, {} of swap in use; {} on {}.",
            host.chip,
            counted(host.cores, "core"),
            size(host.memory_bytes),
            size(host.swap_used_bytes),
            host.os_version,
            host.architecture
        )];
    }
    let cases = manifest.plan.cases();
    let shards = manifest.merged.iter().map(|merged| {
        let own = merged.shard.cases.iter().filter_map(|&case| cases.get(case));
        let measured = listed(own.map(|case| match case.prompt {
            Some(name) => format!("the prompt \"{name}\""),
            None => units::tokens(case.tokens),
        }));
        format!(
            "Host of shard {}: {}, with a budget of {}. It measured {}.",
            merged.shard.index,
            describe_host(&merged.host),
            size(merged.budget_bytes),
            if measured.is_empty() { "nothing" } else { &measured }
        )
    });
    shards.collect()
}

fn asked_to_decode(summary: &Summary) -> String {
    summary.cells.iter().map(|it| it.generate).sorted().dedup().map(units::tokens).join(" or ")
}

fn describe_model(model: &ModelFacts) -> String {
    let mut line = format!("Model: {}", model.name);
    line.extend(model.commit.as_ref().map(|commit| format!(" at commit {commit}")));
    if let Some(shape) = &model.shape {
        let kind = if model.synthetic { "synthetic weights" } else { "weights" };
        let (parameters, bytes) = (count(shape.parameters as usize), size(shape.weights_bytes));
        line += &format!(", {}, {parameters} parameters, {bytes} of {kind}", shape.family);
    }
    line + "."
}

fn describe_builtin(Builtin { strategy, dtype, .. }: &Builtin) -> String {
    let mut text = format!("built-in {} in {}", stored_name(strategy.arm), stored_name(dtype));
    text.extend(strategy.chunk_size.map(|size| format!(", chunks of {size}")));
    text.extend(strategy.window.map(|size| format!(", windows of {size}")));
    text.extend((strategy.scores == Some(Scores::Held)).then_some(", attention scores held whole"));
    text.extend((strategy.logits == Some(Logits::All)).then_some(", logits for every position"));
    text
}

fn describe_server(arm: &ArmPlan, server: &Server) -> String {
    let mut text = format!("server {}", server.command.join(" "));
    text.extend(server.warmup.then_some("; warmed up"));
    if arm.requests() > 1 {
        text += &format!(
            "; {} in a process, {} at a time",
            counted(arm.requests(), "request"),
            arm.concurrency()
        );
    }
    text.extend(server.settle_seconds.map(|seconds| format!("; watched for {seconds} s more")));
    text
}

fn describe_arm(arm: &ArmPlan, facts: &ArmFacts, engine: Option<&EngineFacts>) -> String {
    let mut parts = vec![match &arm.runner {
        Runner::Builtin(builtin) => describe_builtin(builtin),
        Runner::Command(command) => format!("command {}", command.join(" ")),
        Runner::Server(server) => describe_server(arm, server),
    }];
    if let Some(revision) = &facts.revision {
        parts.push(format!("revision {}, commit {}", revision.name, revision.commit));
        parts.extend(
            revision
                .diff_sha256
                .iter()
                .map(|hash| format!("with uncommitted changes of SHA-256 {hash}")),
        );
        parts.extend(
            (!revision.build.is_empty()).then(|| format!("built by {}", revision.build.join(" "))),
        );
    }
    parts.extend(facts.library.iter().map(|library| format!("imports {library}")));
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
    parts.extend(
        arm.assertions.max_peak_bytes.map(|bytes| format!("must peak at {} or less", size(bytes))),
    );
    parts.extend(
        arm.assertions.max_growth.map(|class| format!("must be {} at worst", class.words())),
    );
    for program in &facts.programs {
        let checkout = program.git.as_ref().map(|git| {
            format!(", commit {}{}", git.commit, if git.dirty { " (dirty)" } else { "" })
        });
        parts.push(format!(
            "{} has SHA-256 {}{}",
            program.name,
            program.sha256,
            checkout.unwrap_or_default()
        ));
    }
    format!("Arm {}: {}.", arm.label(), parts.join("; "))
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
        "Above weights is the process peak less the stored weights. Above load is the work's peak, from the end of the load to the end of the arm's last phase, less the memory that the load left, for an outside engine, which may map its weights or load them lazily. The two are not alike, and are never compared.",
        "The baseline is the first arm that was given the same work. Cells that did other work than it are not compared with it.",
        "Same tokens means that the greedy tokens are those of the reference arm. The figure after it is the largest difference of the prompt's last logits, which is within the rounding of the coarser arm's number type.",
        "A built-in arm's prediction includes an allowance for the runtime, so it is a little above the measurement. An outside engine's counts only tensors and the interpreter, so it can be below. A dash is a figure that was not measured: the cell did not run, or the arm does not report it.",
    ];
    lines.map(Into::into).into()
}
