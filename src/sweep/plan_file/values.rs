//! A plan's values, which may be written as numbers or as text, as flags are.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use serde::{Deserialize, Deserializer};
use toml::{Spanned, Value};

use crate::engines::placeholders;
use crate::util::spelling::suggestion;

/// A value as it would be typed after a flag.
#[derive(Clone)]
pub struct Typed(pub String);

/// One that remembers its line.
pub type Field = Spanned<Typed>;

pub struct Source<'a> {
    pub path: &'a Path,
    pub text: String,
    /// The names that are placeholders in this plan, beside the fixed ones.
    pub parameters: Vec<String>,
}

impl From<&Value> for Typed {
    fn from(value: &Value) -> Self {
        Self(match value {
            Value::String(text) => text.clone(),
            Value::Array(items) => items.iter().map(|it| Self::from(it).0).join(","),
            other => other.to_string(),
        })
    }
}

impl<'de> Deserialize<'de> for Typed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::from(&Value::deserialize(deserializer)?))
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

    pub fn value<T>(&self, value: &Field, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
        parse(&value.get_ref().0).with_context(|| self.place(value.span()))
    }

    pub fn field<T>(
        &self,
        field: &Option<Field>,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        field.as_ref().map(|value| self.value(value, parse)).transpose()
    }

    /// Text whose placeholders are all known.
    pub fn template(&self, text: &str) -> Result<String> {
        let known =
            || placeholders::NAMES.into_iter().chain(self.parameters.iter().map(String::as_str));
        if let Some(name) = placeholders::names_in(text).find(|name| known().all(|it| it != *name))
        {
            let nearest = suggestion(name, known());
            bail!(
                "there is no placeholder {{{name}}}: {nearest} (for literal braces, write {{{{{name}}}}})"
            );
        }
        Ok(text.into())
    }

    pub fn templates(&self, values: &[Field]) -> Result<Vec<String>> {
        values.iter().map(|value| self.value(value, |text| self.template(text))).collect()
    }
}
