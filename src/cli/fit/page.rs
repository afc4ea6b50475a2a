//! What `fit` says, on a terminal or a page.

use super::{Answer, Args, Row, is_only_a_shape, name_in_a_command};
use crate::archive::manifest::shell_line;
use crate::estimate::Question;
use crate::estimate::fit::Choice;
use crate::report::document::{Block, Document, Table};
use crate::util::units::{self, count, counted, listed, size};

pub fn notes(
    question: &Question,
    model: &str,
    bits: Option<usize>,
    choice: &Choice,
) -> Vec<String> {
    let (mut notes, folder) = (Vec::new(), name_in_a_command(model, bits));
    let group = question.subject.supposing.group_size.map(|it| it.to_string());
    let own_copy = || {
        let in_bits = bits.map(|bits| format!(" in {bits} bits")).unwrap_or_default();
        let in_groups =
            group.as_ref().map(|size| format!(" and groups of {size}")).unwrap_or_default();
        format!(
            "Put the folder or hub id of your copy of the model{in_bits}{in_groups} in place of {folder}."
        )
    };
    if is_only_a_shape(model) {
        notes.push(own_copy());
    } else if bits.is_some() && question.subject.config().is_some_and(|it| it.is_quantized()) {
        // mlx_lm.convert would copy such weights as they are, without a word.
        notes.push(own_copy());
        notes.push(format!(
            "{model} is quantized already, and mlx-lm cannot quantize it again. To ask about it as it is, drop --bits."
        ));
    } else if let Some(bits) = bits {
        let bits = bits.to_string();
        let mut words = vec![
            "mlx_lm.convert",
            "--hf-path",
            model,
            "--mlx-path",
            &folder,
            "-q",
            "--q-bits",
            &bits,
        ];
        words.extend(group.iter().flat_map(|size| ["--q-group-size", size]));
        notes.push(format!("First quantize it, with `{}`.", shell_line(&words)));
    }
    if choice.is_slow {
        let held = size(choice.trace.runtime_bytes);
        notes.push(format!("The other layers run on the CPU, which is slow, and the host must have {held} for them."));
    }
    notes.extend(
        question
            .cure(&choice.prediction, &choice.trace)
            .map(|it| format!("It would fit after `{it}`.")),
    );
    notes
}

/// Its first two blocks are a sentence and the table.
pub fn describe(answer: &Answer, args: &Args) -> Document {
    let rows = answer.choices.iter().map(|row| {
        vec![
            row.model.clone(),
            row.bits.map_or("as stored".into(), |bits| format!("{bits}-bit")),
            row.arm.clone(),
            count(row.tokens),
            size(row.predicted_allocator_bytes),
            if row.fits { size(row.room_bytes as u64) } else { "does not fit".into() },
            if row.lossless {
                "unchanged".into()
            } else {
                format!("changed by {}", listed(row.losses.clone()))
            },
        ]
    });
    let tokens = if args.tokens.is_some() { ">tokens" } else { ">longest prompt" };
    let headers = ["model", "weights", "settings", tokens, ">peak", ">room left", "outputs"];
    let mut document = Document {
        title: format!("Will {} fit?", listed(args.model.clone())),
        blocks: vec![
            Block::Paragraph(circumstances(answer, args)),
            Block::Table(Table::new(&headers, rows)),
        ],
    };
    for row in &answer.choices {
        document.blocks.extend(advice(row, answer.choices.len() > 1));
    }
    document.section("Warnings", [Block::List(answer.warnings.clone())]);
    document.section("How it was predicted", [Block::List(answer.methods.clone())]);
    document
}

fn circumstances(answer: &Answer, args: &Args) -> String {
    let limit = size(answer.choices.first().map_or(0, |row| row.choice.limits.memory_bytes));
    let place = match answer.machine.as_ref().filter(|_| args.circumstances.budget.is_none()) {
        Some(it) => format!("On {}, where {} may use {limit}", it.name, it.device.name()),
        None => format!("In {limit}"),
    };
    let cached =
        (answer.cached > 0).then(|| format!(" after {} in the cache", count(answer.cached)));
    format!(
        "{place}, for {} with a reply of {}{}. These are predictions{}, and the room is what is left after a margin.",
        counted(answer.concurrency, "request"),
        units::tokens(answer.generate),
        cached.unwrap_or_default(),
        if answer.synthetic_weights { " for synthetic weights" } else { "" }
    )
}

fn advice(row: &Row, is_one_of_several: bool) -> Vec<Block> {
    let bits = row.bits.map(|bits| format!(" in {bits} bits")).unwrap_or_default();
    let subject = format!("{}{bits} with {}", row.model, row.arm);
    if !row.fits {
        let machine = row
            .smallest_machine
            .as_ref()
            .map_or("It is too large for any machine that is listed.".into(), |name| {
                format!("The smallest machine on which it would is {name}.")
            });
        let verdict = row.choice.limits.verdict(&row.choice.trace);
        let sentence =
            format!("Nothing fits. The closest is {subject}, which {verdict}. {machine}");
        let cure = row.notes.iter().filter(|it| it.contains("sysctl")).cloned();
        return vec![Block::Strong(
            [sentence].into_iter().chain(cure).collect::<Vec<_>>().join(" "),
        )];
    }
    let heading = if is_one_of_several { format!("For {subject}, type") } else { "Type".into() };
    let notes = row.notes.iter().cloned().map(Block::Note);
    [Block::Heading(heading), Block::Code(shell_line(&row.command))]
        .into_iter()
        .chain(notes)
        .collect()
}
