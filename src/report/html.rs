//! A document as one HTML file that uses no network.

use anyhow::Result;
use minijinja::{Environment, Value, context};

use super::document::{Block, Document, lines_as_text, one_line};

pub fn render(document: &Document) -> Result<String> {
    let blocks = document.blocks.iter().map(|block| {
        Ok(match block {
            Block::Heading(text) => context!(kind => "heading", text),
            Block::Subtitle(text) => context!(kind => "subtitle", text),
            Block::Paragraph(text) => context!(kind => "paragraph", text),
            Block::Strong(text) => context!(kind => "strong", text),
            Block::Note(text) => context!(kind => "note", text),
            Block::Code(text) => context!(kind => "code", text),
            Block::Fold => context!(kind => "fold"),
            Block::List(items) => context!(kind => "list", items),
            Block::Table(table) => context!(kind => "table", table),
            Block::Chart(chart) | Block::LeadChart(chart) => {
                // plotters has escaped the text inside.
                let svg = Value::from_safe_string(chart.svg()?);
                context!(kind => "chart", lead => matches!(block, Block::LeadChart(_)), text => chart.title, svg)
            }
        })
    });
    let blocks = blocks.collect::<Result<Vec<_>>>()?;
    // The name's extension turns escaping on.
    let page = Environment::new().render_named_str(
        "report.html",
        include_str!("report.html"),
        context!(title => one_line(&document.title), blocks),
    )?;
    Ok(lines_as_text(&page) + "\n")
}
