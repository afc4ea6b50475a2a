//! What `explain` says, on a terminal or a page.

use super::buffers;
use super::document::{Block, Document};
use crate::analysis::explained::Explained;

pub fn document(subject: &str, is_dry: bool, answer: &Explained, fitting: Vec<Block>) -> Document {
    let mut document =
        Document { title: format!("The buffers at the peak of {subject}"), blocks: Vec::new() };
    let remarks = [
        (is_dry, "These figures are predictions, not measurements."),
        (answer.synthetic_weights, "The weights are synthetic."),
    ];
    document.blocks.extend(remarks.iter().filter(|it| it.0).map(|it| Block::Subtitle(it.1.into())));
    buffers::add(&mut document, answer.explanation, answer.synthetic_weights);
    document.blocks.extend(fitting);
    document.list("Warnings", answer.warnings.clone());
    document.list("Failures", answer.failures.clone());
    document
}
