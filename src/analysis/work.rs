//! Whether two cells did the same work.

use super::cells::Cell;
use crate::archive::plan::ArmPlan;
use crate::util::units;
use crate::util::units::{count, tokens};

/// A start token and a chat template add no more than this to a prompt.
const TEMPLATE_TOKENS: usize = 128;

/// Whether the plan gives both cells the same work.
pub fn same_as_planned(first: &Cell, second: &Cell) -> bool {
    let load = |cell: &Cell| (cell.generate, cell.arm.concurrency(), cell.arm.requests());
    load(first) == load(second)
}

/// How the work that `own` did differs from what `other` did, if it does.
pub fn difference(own: &Cell, other: &Cell) -> Option<String> {
    let read = |cell: &Cell| cell.counted_tokens.unwrap_or(cell.key.tokens);
    let is_cut = |cell: &Cell| cut_short(cell.arm, cell.key.tokens, read(cell)).is_some();
    let (ours, theirs) = (read(own), read(other));
    if is_cut(own) || is_cut(other) || ours.abs_diff(theirs) > TEMPLATE_TOKENS + theirs / 50 {
        return Some(format!("it read {} against {}", tokens(ours), count(theirs)));
    }
    let (ours, theirs) = own.decoded().zip(other.decoded())?;
    decoded_otherwise(ours, theirs)
        .then(|| format!("it decoded {} against {}", tokens(ours), count(theirs)))
}

/// Some servers count the token that ends a text, and some do not.
pub fn decoded_otherwise(tokens: usize, other: usize) -> bool {
    tokens.abs_diff(other) > 1
}

/// Why `counted` tokens are not the prompt of `sent`, if they are not.
pub fn cut_short(arm: &ArmPlan, sent: usize, counted: usize) -> Option<String> {
    // Text that is cut at a token may encode a little differently, and later requests open with
    // words of their own.
    let slack = 2 + sent / 200 + if arm.requests() > 1 { 12 } else { 0 };
    (counted + slack < sent || counted == 0).then(|| {
        format!(
            "the prompt was cut short: it counted {} of {}. Raise the arm's context or, if it has \
             another tokenizer, name its `model` in the plan",
            units::count(counted),
            units::tokens(sent)
        )
    })
}
