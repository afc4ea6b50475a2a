//! A report before it has a format. All strings in it are plain text.

use super::chart::Chart;

pub enum Block {
    Heading(String),
    Paragraph(String),
    /// A paragraph that must not be missed.
    Strong(String),
    List(Vec<String>),
    Table(Table),
    Chart(Chart),
    Code(String),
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
    pub fn new(headers: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        Self {
            headers: headers
                .iter()
                .map(|header| header.trim_start_matches('>').to_owned())
                .collect(),
            numeric: headers.iter().map(|header| header.starts_with('>')).collect(),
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

/// Without the control characters that could move a terminal's cursor or break a row.
pub fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}

impl Document {
    pub fn charts(&self) -> impl Iterator<Item = &Chart> {
        self.blocks.iter().filter_map(|block| match block {
            Block::Chart(chart) => Some(chart),
            _ => None,
        })
    }

    /// A heading and its blocks, unless the first of them is an empty list or table.
    pub fn section(&mut self, heading: &str, blocks: impl IntoIterator<Item = Block>) {
        let mut blocks = blocks.into_iter().peekable();
        match blocks.peek() {
            None => {}
            Some(Block::List(items)) if items.is_empty() => {}
            Some(Block::Table(table)) if table.rows.is_empty() => {}
            Some(_) => {
                self.blocks.extend([Block::Heading(heading.into())].into_iter().chain(blocks))
            }
        }
    }
}
