//! A report before it has a format. All strings in it are plain text.

use itertools::Itertools;

use super::chart::Chart;
use crate::util::units::size;

pub enum Block {
    Heading(String),
    /// What a reader must know before the first figure.
    Subtitle(String),
    Paragraph(String),
    /// A paragraph that qualifies the table above it.
    Note(String),
    /// A paragraph that must not be missed.
    Strong(String),
    List(Vec<String>),
    Table(Table),
    Chart(Chart),
    /// Drawn large.
    LeadChart(Chart),
    Code(String),
    /// From here on, each heading's section is folded away until a reader opens it.
    Fold,
}

pub struct Document {
    pub title: String,
    pub blocks: Vec<Block>,
}

#[derive(serde::Serialize)]
pub struct Table {
    pub headers: Vec<String>,
    /// Whether each column holds figures, which are set to the right.
    pub numeric: Vec<bool>,
    pub rows: Vec<Vec<String>>,
}

/// Stands for a figure that was not measured.
pub const ABSENT: &str = "–";

impl Table {
    /// A header that starts with `>` is a column of figures.
    pub fn new(headers: &[impl AsRef<str>], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        Self {
            headers: headers
                .iter()
                .map(|header| header.as_ref().trim_start_matches('>').to_owned())
                .collect(),
            numeric: headers.iter().map(|header| header.as_ref().starts_with('>')).collect(),
            rows: rows.into_iter().collect(),
        }
    }

    pub fn without_absent_columns(mut self) -> Self {
        for column in (0..self.headers.len()).rev() {
            if self.rows.iter().all(|row| row[column] == ABSENT) {
                self.headers.remove(column);
                self.numeric.remove(column);
                self.rows.iter_mut().for_each(|row| drop(row.remove(column)));
            }
        }
        self
    }
}

pub fn or_absent<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or(ABSENT.into(), show)
}

pub fn size_unless_zero(bytes: u64) -> String {
    or_absent((bytes > 0).then_some(bytes), size)
}

/// Without the characters that could move a terminal's cursor, break a row, turn the text around
/// or make XML invalid.
pub fn one_line(text: &str) -> String {
    let is_no_text = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    text.replace(is_no_text, " ")
}

/// The same for each line of a text.
pub fn lines_as_text(text: &str) -> String {
    text.split('\n').map(one_line).join("\n")
}

impl Document {
    pub fn change_text(&mut self, change: impl Fn(&str) -> String) {
        let mut texts = vec![&mut self.title];
        for block in &mut self.blocks {
            match block {
                Block::Heading(text)
                | Block::Subtitle(text)
                | Block::Paragraph(text)
                | Block::Note(text)
                | Block::Strong(text)
                | Block::Code(text) => texts.push(text),
                Block::List(items) => texts.extend(items),
                Block::Fold => {}
                Block::Table(table) => {
                    texts.extend(table.rows.iter_mut().flatten().chain(&mut table.headers))
                }
                Block::Chart(chart) | Block::LeadChart(chart) => texts.extend(
                    chart.series.iter_mut().map(|it| &mut it.label).chain([&mut chart.title]),
                ),
            }
        }
        texts.into_iter().for_each(|text| *text = change(text));
    }

    pub fn charts(&self) -> impl Iterator<Item = &Chart> {
        self.blocks.iter().filter_map(|block| match block {
            Block::Chart(chart) | Block::LeadChart(chart) => Some(chart),
            _ => None,
        })
    }

    /// A heading and its blocks, unless there are none.
    pub fn section(&mut self, heading: &str, blocks: impl IntoIterator<Item = Block>) {
        let mut blocks = blocks.into_iter().peekable();
        self.blocks.extend(blocks.peek().map(|_| Block::Heading(heading.into())));
        self.blocks.extend(blocks);
    }

    pub fn list(&mut self, heading: &str, items: Vec<String>) {
        self.section(heading, (!items.is_empty()).then_some(Block::List(items)));
    }

    pub fn table(&mut self, heading: &str, table: Table) {
        self.section(heading, (!table.rows.is_empty()).then_some(Block::Table(table)));
    }
}
