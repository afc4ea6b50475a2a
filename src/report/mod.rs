//! Statistics, verdicts and the files that show them. A report is a pure function of an archive.

mod cells;
mod chart;
pub mod compare;
mod csv;
pub mod document;
mod finding;
mod html;
mod markdown;
mod method;
pub mod outputs;
mod plots;
mod stats;
pub mod summary;
mod tables;
pub mod terminal;
pub mod warnings;

use anyhow::Result;

use crate::archive::writer::Lock;
use crate::archive::{Archive, SUMMARY, checksums};
use crate::files;
use document::{Block, Document};
use summary::Summary;

/// File names and their contents.
pub type Rendered = Vec<(String, String)>;

pub fn render(archive: &Archive, summary: &Summary) -> Result<Rendered> {
    let mut rendered = vec![
        (SUMMARY.into(), serde_json::to_string_pretty(summary)? + "\n"),
        ("summary.csv".into(), csv::render(summary)?),
    ];
    rendered.extend(render_document(&document(archive, summary), "report")?);
    Ok(rendered)
}

pub fn render_document(document: &Document, stem: &str) -> Result<Rendered> {
    let pages = [
        Ok((format!("{stem}.md"), markdown::render(document))),
        html::render(document).map(|page| (format!("{stem}.html"), page)),
    ];
    pages
        .into_iter()
        .chain(document.charts().map(|chart| Ok((chart.file.into(), chart.svg()?))))
        .collect()
}

/// Writes everything that derives from the samples, and last the checksums.
pub fn write(lock: &Lock, archive: &Archive, summary: &Summary) -> Result<()> {
    for (name, text) in render(archive, summary)? {
        files::replace(&lock.folder.join(name), text)?;
    }
    checksums::write(&lock.folder)
}

fn verdict_line(summary: &Summary) -> Block {
    Block::Strong(format!("Verdict: {}.", summary.verdict.name()))
}

fn document(archive: &Archive, summary: &Summary) -> Document {
    let manifest = &archive.manifest;
    let title = manifest
        .model
        .as_ref()
        .map_or("Prefill memory".into(), |model| format!("Prefill memory of {}", model.name));
    let mut document = Document {
        title,
        blocks: vec![Block::Paragraph(summary.finding.clone()), verdict_line(summary)],
    };
    document.section("Why it fails", [Block::List(summary.failures.clone())]);
    document.section("Read this first", [Block::List(summary.warnings.clone())]);
    document.section("Memory: medians of fresh processes", [Block::Table(tables::memory(summary))]);
    document.section("Plots", plots::all(manifest, summary).into_iter().map(Block::Chart));
    document.section("Growth with the prompt's length L", [Block::Table(tables::growth(summary))]);
    document.section("Outputs on real prompts", [Block::Table(tables::prompts(summary))]);
    document.section(
        "Load, peak, prediction and speed",
        [Block::Table(tables::details(manifest, summary))],
    );
    document.section("Cells that were not measured", [Block::List(tables::not_measured(summary))]);
    document.section("What ran", [Block::List(method::setup(manifest, summary))]);
    document.section("What the figures mean", [Block::List(method::meanings(manifest))]);
    document.section("To repeat this sweep", [Block::Code(manifest.command_line())]);
    document
}

/// What a sweep prints when it ends.
pub fn for_terminal(summary: &Summary) -> String {
    let mut document =
        Document { title: String::new(), blocks: vec![Block::Table(tables::memory(summary))] };
    let mut not_measured = tables::not_measured(summary);
    not_measured.retain(|line| !summary.failures.contains(line));
    document.section("Outputs on real prompts", [Block::Table(tables::prompts(summary))]);
    document.section("Not measured", [Block::List(not_measured)]);
    document.section("Warnings", [Block::List(summary.warnings.clone())]);
    document.section("Failures", [Block::List(summary.failures.clone())]);
    document.blocks.extend([Block::Paragraph(summary.finding.clone()), verdict_line(summary)]);
    terminal::render(&document.blocks)
}
