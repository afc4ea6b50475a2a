//! A document as one HTML file that uses no network.

use anyhow::Result;
use minijinja::{Environment, Value, context};

use super::document::{Block, Document};

pub fn render(document: &Document) -> Result<String> {
    let blocks = document.blocks.iter().map(|block| {
        Ok(match block {
            Block::Heading(text) => context!(kind => "heading", text),
            Block::Paragraph(text) => context!(kind => "paragraph", text),
            Block::Strong(text) => context!(kind => "strong", text),
            Block::Code(text) => context!(kind => "code", text),
            Block::List(items) => context!(kind => "list", items),
            Block::Table(table) => context!(kind => "table", table),
            // plotters has escaped the text inside.
            Block::Chart(chart) => context!(kind => "chart", text => chart.title, svg => Value::from_safe_string(chart.svg()?)),
        })
    });
    let blocks = blocks.collect::<Result<Vec<_>>>()?;
    // The name's extension turns escaping on.
    let page = Environment::new().render_named_str(
        "report.html",
        include_str!("report.html"),
        context!(title => document.title, blocks),
    )?;
    Ok(page + "\n")
}
