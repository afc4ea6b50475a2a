//! Printing and writing what the commands answer.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::analysis::Summary;
use crate::archive::Archive;
use crate::report::document::Document;
use crate::report::{html, markdown, terminal};
use crate::sweep::scrub::Scrubber;
use crate::util::console::note;
use crate::util::files;

/// A line of results. A reader that has gone, as `head` does, is no error.
pub fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write to stdout"))
        }
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(&serde_json::to_string(value)?)
}

pub fn print_answer(document: &Document, answer: &impl Serialize, as_json: bool) -> Result<()> {
    if as_json { print_json(answer) } else { print(&terminal::render(&document.blocks)) }
}

/// Writes `name`.html and `name`.json into `out`.
pub fn write_page(out: &Path, name: &str, document: Document, json: &impl Serialize) -> Result<()> {
    write_scrubbed(&out.join(name).with_extension("html"), html::render, document, json)
}

/// Writes `name`.md and `name`.json into `out`.
pub fn write_markdown(
    out: &Path,
    name: &str,
    document: Document,
    json: &impl Serialize,
) -> Result<()> {
    write_scrubbed(
        &out.join(name).with_extension("md"),
        |it| Ok(markdown::render(it)),
        document,
        json,
    )
}

/// Without secrets or the home folder, as in an archive.
fn write_scrubbed(
    page: &Path,
    render: fn(&Document) -> Result<String>,
    mut document: Document,
    json: &impl Serialize,
) -> Result<()> {
    let out = page.parent().unwrap_or(page);
    std::fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let scrubber = Scrubber::new(&[])?;
    document.change_text(|text| scrubber.secrets_and_paths(text));
    let json = &scrubber.field("", &serde_json::to_value(json)?);
    files::replace(page, render(&document)?)?;
    files::replace(&page.with_extension("json"), serde_json::to_string_pretty(json)? + "\n")?;
    note(&format!("The page is {}", page.display()));
    Ok(())
}

/// The summary of an archive that has just been written.
pub fn print_summary(archive: &Archive, summary: &Summary, json: bool) -> Result<()> {
    let folder = archive.folder.display();
    if json {
        note(&format!("Archive: {folder}"));
        return print_json(summary);
    }
    print(&format!(
        "{}\nArchive: {folder} (open report.html)",
        crate::report::for_terminal(&archive.manifest, summary)
    ))
}
