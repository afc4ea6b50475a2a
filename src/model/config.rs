//! `config.json` as it is published: bare infinities, aliases and absent keys.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use crate::util::{files, limits};

/// The key with which `synth` labels its weights.
pub const SYNTHETIC: &str = "ssd_bench_synthetic";
/// Where a quantizer leaves its settings.
pub const QUANTIZATION: [&str; 3] = ["quantization", "quantization_config", "compression_config"];

#[derive(Clone)]
pub struct Config {
    pub path: PathBuf,
    pub values: Map<String, Value>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &files::read_text(path)?)
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let values = serde_json::from_str(&wrap_bare_floats(text))
            .with_context(|| format!("{} is not a JSON object", path.display()))?;
        Ok(Self { path: path.to_owned(), values })
    }

    /// Runs `read`, naming this file in any error.
    pub fn explain<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        read().with_context(|| self.path.display().to_string())
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    /// The text model's size under the first of `keys`, whatever its family.
    pub fn stated_size(&self, keys: &[&str]) -> Option<usize> {
        let config = self.text_model();
        keys.iter()
            .find_map(|key| Some(config.get(key)?.as_u64()? as usize))
            .filter(|size| *size > 0)
    }

    /// With bare infinities again, which every Python engine reads.
    pub fn to_python_json(&self) -> Result<String> {
        let wrapped = regex::Regex::new(r#"\{"__float__":"(-?Infinity|NaN)"\}"#)?;
        Ok(wrapped.replace_all(&serde_json::to_string(&self.values)?, "$1").into())
    }

    pub fn is_synthetic(&self) -> bool {
        self.get(SYNTHETIC).is_some()
    }

    pub fn is_quantized(&self) -> bool {
        let config = self.text_model();
        QUANTIZATION.iter().any(|key| config.get(key).is_some())
    }

    /// A config of the same file that has no keys.
    pub fn emptied(&self) -> Self {
        Self { path: self.path.clone(), values: Map::new() }
    }

    /// The object under `key`, empty where there is none.
    pub fn section(&self, key: &str) -> Self {
        let values = self.get(key).and_then(Value::as_object).cloned().unwrap_or_default();
        Self { path: self.path.clone(), values }
    }

    /// The same config, with a family's `defaults` for the keys that it lacks. A null stays.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let mut values = defaults.as_object().cloned().unwrap_or_default();
        values.extend(self.values.clone());
        Self { path: self.path.clone(), values }
    }

    /// The first of `keys` that is present, as `parse` reads it.
    fn first<'a, T>(
        &'a self,
        keys: &[&str],
        expected: &str,
        parse: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let found = keys.iter().find_map(|key| Some((key, self.get(key)?)));
        found
            .map(|(key, value)| {
                parse(value).with_context(|| format!("`{key}` is {value}, but must be {expected}"))
            })
            .transpose()
    }

    fn whole(&self, keys: &[&str], least: usize, most: usize) -> Result<Option<usize>> {
        self.first(keys, &format!("a whole number from {least} to the limit of {most}"), |value| {
            let number = value.as_f64().filter(|number| number.fract() == 0.0)?;
            (least as f64..=most as f64).contains(&number).then_some(number as usize)
        })
    }

    pub fn optional_size(&self, keys: &[&str]) -> Result<Option<usize>> {
        self.whole(keys, 1, limits::DIMENSION)
    }

    pub fn size(&self, keys: &[&str]) -> Result<usize> {
        self.optional_size(keys)?.with_context(|| format!("`{}` is missing", keys[0]))
    }

    pub fn size_or(&self, keys: &[&str], default: usize) -> Result<usize> {
        Ok(self.optional_size(keys)?.unwrap_or(default))
    }

    /// A size that may be zero.
    pub fn count_or(&self, key: &str, default: usize) -> Result<usize> {
        Ok(self.whole(&[key], 0, limits::DIMENSION)?.unwrap_or(default))
    }

    pub fn layers(&self, key: &str) -> Result<Option<usize>> {
        self.whole(&[key], 1, limits::LAYERS)
    }

    pub fn context(&self) -> Result<Option<usize>> {
        self.whole(&["max_position_embeddings"], 1, u32::MAX as usize)
    }

    pub fn positive_or(&self, keys: &[&str], default: f32) -> Result<f32> {
        let parse = |value| finite(value).filter(|number| *number > 0.0);
        Ok(self.first(keys, "a positive number", parse)?.unwrap_or(default))
    }

    pub fn positive(&self, keys: &[&str]) -> Result<Option<f64>> {
        self.first(keys, "a positive number", |value| value.as_f64().filter(|number| *number > 0.0))
    }

    pub fn finite_or(&self, key: &str, default: f32) -> Result<f32> {
        Ok(self.first(&[key], "a number", finite)?.unwrap_or(default))
    }

    /// A list of `N` factors, all 1 where it is absent.
    pub fn multipliers<const N: usize>(&self, key: &str) -> Result<[f32; N]> {
        let factors = self.first(&[key], &format!("a list of {N} numbers"), |value| {
            let factors: Option<Vec<f32>> = value.as_array()?.iter().map(finite).collect();
            factors?.try_into().ok()
        })?;
        Ok(factors.unwrap_or([1.0; N]))
    }

    pub fn counts(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.first(&[key], "a list of whole numbers", |value| {
            value.as_array()?.iter().map(|item| Some(item.as_u64()? as usize)).collect()
        })
    }

    pub fn flag_or(&self, keys: &[&str], default: bool) -> Result<bool> {
        Ok(self.first(keys, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    pub fn text(&self, keys: &[&str]) -> Result<Option<&str>> {
        self.first(keys, "a string", Value::as_str)
    }

    pub fn texts(&self, keys: &[&str]) -> Result<Option<Vec<&str>>> {
        self.first(keys, "a list of strings", |v| v.as_array()?.iter().map(Value::as_str).collect())
    }

    pub fn dt_limit(&self, key: &str) -> Result<(f32, f32)> {
        let limit = self.first(&[key], "[low, high] with 0 <= low <= high", |value| {
            let [low, high] = value.as_array()?.as_slice() else { return None };
            // serde_json and JavaScript write infinity as null.
            let (low, high) =
                (float(low)?, if high.is_null() { f32::INFINITY } else { float(high)? });
            (low.is_finite() && 0.0 <= low && low <= high).then_some((low, high))
        })?;
        Ok(limit.unwrap_or((0.0, f32::INFINITY)))
    }

    /// Refuses a setting that changes the mathematics unless it is absent or one of `supported`.
    pub fn require(&self, key: &str, supported: &[Value], meaning: &str) -> Result<()> {
        match self.get(key) {
            Some(value) if !supported.contains(value) => {
                bail!("`{key}` is {value}: {meaning} is not supported. {USE_A_PLAN}")
            }
            _ => Ok(()),
        }
    }
}

pub const USE_A_PLAN: &str =
    "Measure it in its own engine, with --arms transformers or --arms mlx-lm";

pub fn ensure_divides(divisor: (&str, usize), whole: (&str, usize)) -> Result<()> {
    let ((divisor_name, divisor), (whole_name, whole)) = (divisor, whole);
    ensure!(whole % divisor == 0, "{divisor_name} ({divisor}) must divide {whole_name} ({whole})");
    Ok(())
}

fn float(value: &Value) -> Option<f32> {
    let value = value.get("__float__").unwrap_or(value);
    value.as_f64().map(|number| number as f32).or_else(|| value.as_str()?.parse().ok())
}

fn finite(value: &Value) -> Option<f32> {
    float(value).filter(|number| number.is_finite())
}

/// Rewrites Python's bare `Infinity` and `NaN` in transformers' own wrapped form.
fn wrap_bare_floats(text: &str) -> String {
    let (mut out, mut rest) = (String::with_capacity(text.len()), text);
    let (mut quoted, mut escaped) = (false, false);
    while let Some(next) = rest.chars().next() {
        let bare = ["Infinity", "-Infinity", "NaN"].into_iter().find(|word| rest.starts_with(word));
        if let Some(word) = bare.filter(|_| !quoted) {
            out += &format!(r#"{{"__float__":"{word}"}}"#);
            rest = &rest[word.len()..];
            continue;
        }
        quoted ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        out.push(next);
        rest = &rest[next.len_utf8()..];
    }
    out
}
