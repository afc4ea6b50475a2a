//! A document as GitHub's Markdown.

use itertools::Itertools;

use super::document::{Block, Document, Table, lines_as_text, one_line};

pub fn render(document: &Document) -> String {
    let (mut is_folded, mut closing) = (false, "");
    let blocks = document.blocks.iter().map(|block| match block {
        Block::Fold => {
            is_folded = true;
            String::new()
        }
        Block::Heading(text) if is_folded => {
            let earlier = std::mem::replace(&mut closing, "</details>\n");
            let text =
                one_line(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            format!("{earlier}<details><summary>{}</summary>", text.replace('@', "@&#8203;"))
        }
        Block::Heading(text) => format!("## {}", escape(text)),
        Block::Subtitle(text) | Block::Paragraph(text) | Block::Note(text) => escape(text),
        Block::Strong(text) => format!("**{}**", escape(text)),
        Block::List(items) => items.iter().map(|item| format!("- {}", escape(item))).join("\n"),
        Block::Table(it) => table(it),
        Block::Chart(chart) | Block::LeadChart(chart) => {
            format!("![{}]({})", escape(&chart.title), chart.file)
        }
        Block::Code(text) => {
            let longest_run = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
            let fence = "`".repeat(3.max(longest_run + 1));
            format!("{fence}sh\n{}\n{fence}", lines_as_text(text))
        }
    });
    let mut blocks: Vec<_> = blocks.filter(|it| !it.is_empty()).collect();
    blocks.extend((!closing.is_empty()).then(|| closing.trim().into()));
    format!("# {}\n\n{}\n", escape(&document.title), blocks.join("\n\n"))
}

fn table(table: &Table) -> String {
    let row =
        |cells: &Vec<String>| format!("| {} |", cells.iter().map(|cell| escape(cell)).join(" | "));
    let rule: String =
        table.numeric.iter().map(|&numeric| if numeric { "--:|" } else { "---|" }).collect();
    [row(&table.headers), format!("|{rule}")]
        .into_iter()
        .chain(table.rows.iter().map(row))
        .join("\n")
}

fn escape(text: &str) -> String {
    let (characters, mut out): (Vec<char>, _) =
        (one_line(text).trim().chars().collect(), String::new());
    let is_word = |index: usize| characters.get(index).is_some_and(|c| c.is_alphanumeric());
    for (index, &c) in characters.iter().enumerate() {
        let opens_list = characters.get(index + 1) == Some(&' ')
            && (index == 0 && "-+".contains(c)
                || index > 0
                    && ".)".contains(c)
                    && characters[..index].iter().all(char::is_ascii_digit));
        match c {
            '<' => out += "&lt;",
            '>' => out += "&gt;",
            '&' => out += "&amp;",
            '_' if is_word(index.wrapping_sub(1)) && is_word(index + 1) => out.push(c),
            _ if opens_list || "\\`*_[]|#~$".contains(c) => out.extend(['\\', c]),
            _ => out.push(c),
        }
        // GitHub makes a mention of `@name`, and a link of `#1` or an address, even when they are
        // escaped. A space of no width keeps them text.
        let next = characters.get(index + 1).copied().unwrap_or(' ');
        let opens_address = c == ':' && next == '/' || c == '.' && out.ends_with("www.");
        if c == '@' || c == '#' && next.is_ascii_digit() || opens_address {
            out += "&#8203;";
        }
    }
    out
}
