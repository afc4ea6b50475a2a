//! A plan's text, for reading its values with their lines.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail};
use toml::{Spanned, Value};

use crate::sweep::placeholders;
use crate::util::spelling::suggestion;

/// A value that may be written as a number or a string, as flags are.
pub type Field = Option<Spanned<Value>>;

pub struct Source<'a> {
    pub path: &'a Path,
    pub text: String,
    /// The names that are placeholders in this plan, beside the fixed ones.
    pub parameters: Vec<String>,
}

/// A value as it would be typed after a flag.
pub fn as_typed(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(as_typed).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

pub fn one_or_many(value: &Value) -> Result<Vec<serde_json::Value>> {
    Ok(match serde_json::to_value(value)? {
        serde_json::Value::Array(values) => values,
        one => vec![one],
    })
}

impl Source<'_> {
    pub fn place(&self, span: Range<usize>) -> String {
        let before = self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        format!("{}, line {}", self.path.display(), before + 1)
    }

    pub fn value<T>(&self, value: &Spanned<Value>, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
        parse(&as_typed(value.get_ref())).with_context(|| self.place(value.span()))
    }

    pub fn field<T>(&self, field: &Field, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        field.as_ref().map(|value| self.value(value, parse)).transpose()
    }

    /// Text whose placeholders are all known.
    pub fn template(&self, value: &Spanned<Value>) -> Result<String> {
        let known =
            || placeholders::NAMES.into_iter().chain(self.parameters.iter().map(String::as_str));
        self.value(value, |text| {
            if let Some(name) = placeholders::names_in(text).find(|name| known().all(|it| it != *name)) {
                let nearest = suggestion(name, known());
                bail!("there is no placeholder {{{name}}}: {nearest} (for literal braces, write {{{{{name}}}}})");
            }
            Ok(text.into())
        })
    }

    pub fn templates(&self, values: &[Spanned<Value>]) -> Result<Vec<String>> {
        values.iter().map(|value| self.template(value)).collect()
    }
}
