//! What `verify` prints, and its page for a bug report.

use itertools::Itertools;

use super::{Answer, Check, Mark, Section};
use crate::archive::manifest::shell_line;
use crate::report::document::{ABSENT, Block, Document, Table};
use crate::util::grouped;
use crate::util::units;

pub fn blocks(answer: &Answer) -> Vec<Block> {
    let mut blocks: Vec<_> = answer.sections.iter().flat_map(section).collect();
    for (heading, lines) in [("Failures", &answer.failures), ("Not settled", &answer.unsettled)] {
        if !lines.is_empty() {
            blocks.extend([Block::Heading(heading.into()), Block::List(lines.clone())]);
        }
    }
    blocks.push(Block::Strong(crate::report::verdict_line(answer.verdict)));
    blocks
}

/// `command` is the whole command line, and `start` what an arm's own command must keep of it.
pub fn document(answer: &Answer, command: &[String], start: &[String]) -> Document {
    let mut blocks = blocks(answer);
    blocks.rotate_right(1);
    let mut document = Document { title: "ssd-bench verify".into(), blocks };
    let version = format!("With ssd-bench {}:", crate::archive::VERSION);
    document.section("To repeat it", [Block::Paragraph(version), Block::Code(shell_line(command))]);
    for (index, (check, _)) in answer.sections.iter().flat_map(Section::failures).enumerate() {
        let Some(config) = &check.config else { continue };
        let model = format!("model-{}", index + 1);
        let alone =
            [start, &["--arms".into(), check.subject.clone(), "--model".into(), model.clone()]]
                .concat();
        let lines = [
            format!("{} > {model}.json", shell_line(&["echo".into(), config.clone()])),
            format!("ssd-bench synth {model}.json --out {model}"),
            shell_line(&alone),
        ];
        let what = format!("{} in {}, on synthetic weights:", check.subject, check.place());
        document.blocks.extend([Block::Paragraph(what), Block::Code(lines.join("\n"))]);
    }
    document
}

/// A row for each subject and family, and a column for each kind of check.
fn section(section: &Section) -> Vec<Block> {
    let is_a_control = |it: &&Check| [Mark::Caught, Mark::Hidden].contains(&it.result);
    let (controls, checks): (Vec<_>, Vec<_>) = section.checks.iter().partition(is_a_control);
    let kinds: Vec<_> = checks.iter().map(|it| it.kind).unique().collect();
    let rows = grouped(checks, |it| (*it).who()).into_iter().map(|checks| {
        let names = [checks[0].subject.clone(), checks[0].family.clone().unwrap_or(ABSENT.into())];
        let of_kind =
            |kind| cell(&checks.iter().copied().filter(|it| it.kind == kind).collect::<Vec<_>>());
        names.into_iter().chain(kinds.iter().copied().map(of_kind)).collect()
    });
    let table =
        Table::new(&[&["subject", "family"], &kinds[..]].concat(), rows).without_absent_columns();

    let mut notes = section.notes.clone();
    if !controls.is_empty() {
        let controls = grouped(controls, |it| it.subject.clone());
        let caught =
            controls.iter().filter(|it| it.iter().any(|it| it.result == Mark::Caught)).count();
        notes.push(format!(
            "These cases caught {caught} of {} mistakes that were made on purpose.",
            controls.len()
        ));
    }
    for group in
        grouped(section.marked(Mark::CannotRun), |it| (it.subject.clone(), it.reason.clone()))
    {
        let (first, more) = (group[0], units::counted(group.len() - 1, "other"));
        let more = if group.len() > 1 { format!(", nor {more}") } else { String::new() };
        let reason = first.reason.as_deref().unwrap_or_default();
        notes.push(format!("{} cannot run {}{more}: {reason}", first.subject, first.place()));
    }
    let notes = (!notes.is_empty()).then_some(Block::List(notes));
    [Block::Heading(section.title.clone()), Block::Table(table)].into_iter().chain(notes).collect()
}

fn cell(checks: &[&Check]) -> String {
    let count = |mark| checks.iter().filter(|it| it.result == mark).count();
    let largest = checks.iter().filter_map(|it| it.error()).fold(0.0, f64::max);
    match (count(Mark::Wrong), count(Mark::Right)) {
        _ if checks.is_empty() => ABSENT.into(),
        (0, 0) => "cannot run".into(),
        (0, right) => format!("{right} right, {largest:.0e}"),
        (wrong, right) => format!("WRONG in {wrong} of {}", wrong + right),
    }
}
