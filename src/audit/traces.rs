//! Each trace against itself, the plan and the cell's samples.

use super::samples::Part;
use crate::archive::plan::PlannedSlot;
use crate::archive::trace::Trace;
use crate::archive::{Archive, TRACES};

/// There is one for each memory cell, in the plan's order.
pub fn against_the_plan(archive: &Archive, claims_complete: bool) -> Option<String> {
    let planned: Vec<_> = archive.manifest.traced_slots().map(|it| it.slot.cell).collect();
    let stored: Vec<_> = archive.traces.iter().map(|it| it.cell.clone()).collect();
    let agrees = if claims_complete { planned == stored } else { planned.starts_with(&stored) };
    (!agrees).then(|| format!("{TRACES} does not hold the cells that the plan traces"))
}

pub fn check(part: &Part) -> Vec<String> {
    let mut findings = Vec::new();
    for planned in part.manifest.traced_slots() {
        let cell = &planned.slot.cell;
        let Some(traced) = part.archive.traces.iter().find(|it| it.cell == *cell) else { continue };
        let mut problems =
            traced.trace.as_ref().map(|it| problems(part, &planned, it)).unwrap_or_default();
        if traced.manifest_sha256.as_ref() != part.manifest_sha256 {
            problems.push("it names another manifest");
        }
        if traced.trace.is_some() == traced.reason.is_some() {
            problems.push("it must have either buffers or a reason");
        }
        findings.extend(problems.iter().map(|problem| format!("the trace of {cell}: {problem}")));
    }
    findings
}

fn problems(part: &Part, planned: &PlannedSlot, trace: &Trace) -> Vec<&'static str> {
    let sum = |bytes: &mut dyn Iterator<Item = u64>| bytes.fold(0, u64::saturating_add);
    let totals = trace.timeline.points.iter().map(|point| sum(&mut point.iter().copied()));
    let fits_its_source = |buffer: &crate::archive::trace::Buffer| {
        let source = &trace.sources[buffer.source];
        let elements =
            buffer.shape.iter().fold(buffer.count, |all, size| all.saturating_mul(*size));
        let is_sized = element_bytes(&source.origin.dtype)
            .is_none_or(|size| elements.saturating_mul(size) == buffer.bytes);
        is_sized
            && buffer.shape.len() == source.origin.dimensions
            && buffer.count <= source.most_count
            && buffer.bytes <= source.most_bytes
    };
    let ledger = part.manifest.arms[planned.arm].ledgers.get(planned.case);
    let mut own = part.samples.iter().filter(|sample| sample.slot.cell == planned.slot.cell);
    let engine = own.find_map(|sample| sample.measured.engine.as_ref());
    let is_command = trace.engine.name == "torch";
    let checks = [
        (
            sum(&mut trace.buffers.iter().map(|it| it.bytes)) == trace.peak_bytes,
            "its buffers do not add up to its peak",
        ),
        (
            trace.buffers.iter().all(fits_its_source),
            "a buffer's bytes are not those of its shape, type and count",
        ),
        (trace.buffers.is_sorted_by(|a, b| a.bytes >= b.bytes), "its buffers are out of order"),
        (totals.max() == Some(trace.peak_bytes), "its timeline has another peak"),
        (
            trace.sources.iter().map(|it| it.highest_total_bytes).max() == Some(trace.peak_bytes),
            "its sources have another peak",
        ),
        (
            ledger.is_none_or(|it| !trace.dry || it.allocator_bytes == trace.allocator_bytes()),
            "it is not the dry run that the manifest records",
        ),
        (
            is_command || engine.is_none_or(|it| it.name == trace.engine.name),
            "its engine is not that of the samples",
        ),
    ];
    checks.into_iter().filter(|(holds, _)| !holds).map(|(_, problem)| problem).collect()
}

/// From the bits that end a type's name, as in `bf16`.
fn element_bytes(dtype: &str) -> Option<u64> {
    let bits: u64 = dtype.trim_start_matches(char::is_alphabetic).parse().ok()?;
    (bits >= 8).then_some(bits / 8)
}
