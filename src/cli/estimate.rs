use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::dry::{Flags, Longest, charts};
use super::{print, print_json, write_page};
use crate::analysis::Verdict;
use crate::archive::trace::{Purpose, Trace};
use crate::archive::writer;
use crate::engines;
use crate::estimate::bound::Bound;
use crate::estimate::{Prediction, Question};
use crate::report::document::{Block, Document, Table, or_absent, size_unless_zero};
use crate::report::terminal;
use crate::trace::Device;
use crate::trace::limits::{Limit, footprint_bytes};
use crate::trace::machine::Machine;
use crate::util::units::{count, size};

/// Predict each arm's peak memory from a config alone
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ssd-bench estimate --model nemotron-3-nano-30b-a3b --bits 4 --engine mlx --budget 48GiB
  ssd-bench estimate --model qwen3.5-27b --bits 4 --arms mlx-lm,mlx-lm:step=256 --machine m4-pro-48gb --tokens 128k
  ssd-bench estimate --model config.json --tokens 4k,32k --json")]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    /// Write estimate.html, one offline page with plots, and estimate.json
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print JSON for another program, and nothing else
    #[arg(long, value_enum, ignore_case = true, conflicts_with_all = ["out", "cached"])]
    export: Option<Export>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Export {
    /// A bound on the peak of any request up to --tokens, or to the model's context
    Admission,
}

#[derive(Serialize)]
struct Cell<'a> {
    arm: &'a str,
    tokens: usize,
    predicted_bytes: u64,
    predicted_allocator_bytes: u64,
    upper_bytes: u64,
    weights_bytes: u64,
    kv_cache_bytes: u64,
    recurrent_state_bytes: u64,
    activations_bytes: u64,
    scan_workspace_bytes: u64,
    /// llama.cpp's one buffer for its activations, and the part of it that takes no memory.
    compute_bytes: Option<u64>,
    untouched_bytes: u64,
    runtime_bytes: u64,
    /// What the process holds on the host, where all the rest is on a GPU.
    host_bytes: Option<u64>,
    /// The largest of the buffers that are alive at the peak, with its type and shape.
    largest_buffer: Option<String>,
    /// The largest that is made at any time, the weights included.
    largest_buffer_bytes: u64,
    /// On Metal: the process's peak with the engine's buffer cache.
    footprint_bytes: Option<u64>,
    /// Absent where neither a machine nor a budget applies.
    #[serde(flatten)]
    fitting: Option<Fitting>,
}

#[derive(Serialize)]
struct Fitting {
    fits: bool,
    limit: Option<Limit>,
    /// By how much it passes that limit.
    excess_bytes: u64,
    limit_bytes: u64,
    /// A command after which it would fit.
    cure: Option<String>,
}

impl<'a> Cell<'a> {
    fn of(question: &Question, prediction: &'a Prediction, tokens: usize, trace: &Trace) -> Self {
        let largest = trace.buffers.iter().max_by_key(|it| it.bytes / it.count).map(|it| {
            let origin = &trace.sources[it.source].origin;
            let layer = it.layers.map(|(_, last)| format!(" in layer {last}")).unwrap_or_default();
            format!("{} {}{:?}{layer}", origin.words(), origin.dtype, it.shape)
        });
        let fitting = prediction.limits.map(|limits| {
            let passed = limits.passed(trace).first().copied();
            Fitting {
                fits: passed.is_none(),
                limit: passed.map(|(limit, _)| limit),
                excess_bytes: passed.map_or(0, |(_, excess)| excess),
                limit_bytes: limits.memory_bytes,
                cure: question.cure(prediction, trace),
            }
        });
        Self {
            arm: prediction.arm(),
            tokens,
            predicted_bytes: trace.predicted_bytes(),
            predicted_allocator_bytes: trace.allocator_bytes(),
            upper_bytes: trace.upper_bytes(),
            weights_bytes: trace.weights_bytes,
            kv_cache_bytes: trace.bytes_for(Purpose::KvCache),
            recurrent_state_bytes: trace.bytes_for(Purpose::RecurrentState),
            activations_bytes: trace.bytes_for(Purpose::Activations),
            scan_workspace_bytes: trace.bytes_for(Purpose::ScanWorkspace),
            compute_bytes: trace.compute_bytes,
            untouched_bytes: trace.untouched_bytes,
            runtime_bytes: if trace.is_apart_from_the_host() { 0 } else { trace.runtime_bytes },
            host_bytes: trace.is_apart_from_the_host().then_some(trace.runtime_bytes),
            largest_buffer: largest,
            largest_buffer_bytes: trace.largest_buffer_bytes,
            footprint_bytes: (Device::of(trace) == Device::Metal)
                .then(|| footprint_bytes(trace, prediction.machine.as_ref())),
            fitting,
        }
    }
}

#[derive(Serialize)]
struct Estimate<'a> {
    parameters: u64,
    weights_bytes: u64,
    synthetic_weights: bool,
    /// Whether every arm's process peak is tested never to be below a measured one.
    calibrated: bool,
    context_tokens: Option<usize>,
    cells: Vec<Cell<'a>>,
    #[serde(skip_serializing_if = "Longest::is_empty")]
    max_tokens: Longest,
    /// For each engine: how its estimate was made and checked, and what it leaves out.
    methods: Vec<String>,
    warnings: Vec<String>,
    machine: Option<&'a Machine>,
    generate: usize,
    cached: usize,
    concurrency: usize,
}

pub fn run(Args { flags, out, export }: Args) -> Result<Verdict> {
    if let Some(Export::Admission) = export {
        let (question, most) = (flags.question()?, flags.tokens.iter().flatten().copied().max());
        let bounds =
            question.ask_each(&question.settings.arms, |oracle| Bound::of(oracle, most))?;
        return print_json(&json!({"arms": bounds})).map(|()| Verdict::Pass);
    }
    out.as_deref().map(writer::refuse_archives).transpose()?;
    let predicted = flags.predict()?;
    let question = &predicted.question;
    let traced = || predicted.arms.iter().flat_map(Prediction::traces);
    let mut cells = Vec::new();
    for arm in &predicted.arms {
        cells
            .extend(arm.traces().map(|(it, trace)| Cell::of(question, arm, it.cell.tokens, trace)));
    }
    cells.sort_by_key(|cell| cell.tokens);
    let estimate = Estimate {
        parameters: traced().find_map(|(_, trace)| trace.parameters).unwrap_or(0),
        weights_bytes: traced().next().map_or(0, |(_, trace)| trace.weights_bytes),
        synthetic_weights: question.subject.is_synthetic(),
        calibrated: traced()
            .all(|(it, trace)| engines::recorded(it.spec.as_deref()).is_calibrated(trace)),
        context_tokens: predicted.context(),
        cells,
        max_tokens: predicted.longest(),
        methods: engines::methods(&predicted.cells()),
        warnings: predicted.warnings(),
        machine: predicted.arms.iter().find_map(|arm| arm.machine.as_ref()),
        generate: question.workload.generate,
        cached: question.workload.cached,
        concurrency: question.workload.concurrency,
    };
    let mut document = describe(&estimate, predicted.fitting());
    if flags.json {
        print_json(&estimate)?
    } else {
        print(&terminal::render(&document.blocks))?
    }
    if let Some(out) = out {
        let lengths: Vec<_> = estimate.cells.iter().map(|cell| cell.tokens).collect();
        let curves = question.curves(&question.settings.arms, &lengths)?;
        let named: Vec<_> = curves.into_iter().map(|it| (it.arm().to_owned(), it)).collect();
        document.title = format!("Will {} fit?", flags.model);
        document.blocks.splice(1..1, charts(&named, estimate.synthetic_weights));
        write_page(&out, "estimate", &document, &estimate)?;
    }
    Ok(Verdict::Pass)
}

type Column = (&'static str, fn(&Cell) -> String);
const COLUMNS: [Column; 14] = [
    (">tokens", |cell| count(cell.tokens)),
    ("arm", |cell| cell.arm.into()),
    (">predicted peak", |cell| size(cell.predicted_bytes)),
    (">weights", |cell| size(cell.weights_bytes)),
    (">KV cache", |cell| size(cell.kv_cache_bytes)),
    (">recurrent state", |cell| size(cell.recurrent_state_bytes)),
    (">activations", |cell| {
        or_absent(Some(cell.activations_bytes).filter(|_| cell.compute_bytes.is_none()), size)
    }),
    (">compute buffer", |cell| or_absent(cell.compute_bytes, size)),
    (">of it, never touched", |cell| size_unless_zero(cell.untouched_bytes)),
    (">scan workspace", |cell| size_unless_zero(cell.scan_workspace_bytes)),
    (">runtime", |cell| size(cell.runtime_bytes)),
    (">footprint", |cell| or_absent(cell.footprint_bytes, size)),
    (">apart, on the host", |cell| or_absent(cell.host_bytes, size)),
    ("largest buffer", |cell| cell.largest_buffer.clone().unwrap_or_default()),
];

fn describe(estimate: &Estimate, fitting: Vec<Block>) -> Document {
    let rows = estimate.cells.iter().map(|cell| COLUMNS.map(|(_, entry)| entry(cell)).into());
    let mut blocks = vec![
        Block::Paragraph(format!(
            "{} parameters{}. These figures are predictions, not measurements.",
            count(estimate.parameters as usize),
            if estimate.synthetic_weights { " of synthetic weights" } else { "" }
        )),
        Block::Table(Table::new(&COLUMNS.map(|(header, _)| header), rows).without_absent_columns()),
    ];
    blocks.extend(fitting);
    let exceeded = estimate.context_tokens.filter(|&context| {
        estimate.cells.iter().any(|cell| cell.tokens + estimate.cached > context)
    });
    blocks.extend(exceeded.map(|context| {
        Block::Paragraph(format!(
            "Lengths past the model's context of {} tokens cannot be swept.",
            count(context)
        ))
    }));
    let mut document = Document { title: String::new(), blocks };
    document.section("Warnings", [Block::List(estimate.warnings.clone())]);
    document.section("How it was predicted", [Block::List(estimate.methods.clone())]);
    document
}
