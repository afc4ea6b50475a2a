//! Choosing among names, and helping with one that is misspelt.

use anyhow::{Context, Result};
use strum::{VariantArray, VariantNames};

/// Jaro-Winkler's likeness of a slip of a letter or two is above this, and of another word below.
const LEAST_LIKENESS: f64 = 0.8;

/// For a name that is not among `valid`: the one that is close, or else all of them.
pub fn suggestion<'a>(name: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let valid: Vec<_> = valid.into_iter().collect();
    let likeness = |other: &str| strsim::jaro_winkler(&name.to_lowercase(), other);
    match valid.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(nearest) >= LEAST_LIKENESS => {
            format!("did you mean `{nearest}`?")
        }
        Some(_) => format!("choose from {}", valid.join(", ")),
        None => "there are none".into(),
    }
}

/// The index of `text` among `names`, in any letter case.
pub fn position(text: &str, what: &str, names: &[&str]) -> Result<usize> {
    let found = names.iter().position(|name| name.eq_ignore_ascii_case(text.trim()));
    found.with_context(|| {
        format!("`{text}` is not {what}: {}", suggestion(text, names.iter().copied()))
    })
}

/// One of `T`'s names, in any letter case.
pub fn choice<T: VariantArray + VariantNames + Copy>(text: &str, what: &str) -> Result<T> {
    Ok(<T as VariantArray>::VARIANTS[position(text, what, <T as VariantNames>::VARIANTS)?])
}
