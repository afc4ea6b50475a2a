//! Reading a TOML plan. Every error names its line.

mod arm;
mod values;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use toml::{Spanned, Value};

use super::arm::ArmSettings;
use super::parameters::{self, Axes};
use super::scrub::Scrubber;
use super::settings::{PromptSettings, Settings};
use crate::engines::Shared;
use crate::engines::builtin::Tuning;
use crate::model::ModelRef;
use crate::util::spelling::{choice, suggestion};
use crate::util::{files, units};
use arm::ArmFile;
use values::{Field, Source};

const PROMPT_GENERATE: usize = 128;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PlanFile {
    model: Option<String>,
    tokens: Option<Field>,
    reps: Option<usize>,
    generate: Option<Spanned<Value>>,
    budget: Option<Field>,
    timeout: Option<Field>,
    admission: Option<bool>,
    #[serde(default)]
    explain: bool,
    prompt_file: Option<String>,
    engine: Option<Field>,
    dtype: Option<Field>,
    chunk_size: Option<Field>,
    window: Option<Field>,
    cache_limit: Option<Field>,
    python: Option<String>,
    #[serde(default)]
    parameters: BTreeMap<String, Spanned<Value>>,
    #[serde(default)]
    arm: Vec<Spanned<ArmFile>>,
    #[serde(default)]
    prompt: Vec<Spanned<PromptFile>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PromptFile {
    name: Option<String>,
    text: Option<String>,
    file: Option<String>,
    generate: Option<usize>,
}

/// Its arms may use the parameters of the `flags` as well as its own.
pub fn read(path: &Path, flags: &Axes) -> Result<Settings> {
    let folder = path.parent().unwrap_or(Path::new(""));
    let mut source = Source { path, text: files::read_text(path)?, parameters: Vec::new() };
    ensure!(
        !source.text.trim().is_empty(),
        "{} is empty: docs/plans.md shows a plan",
        path.display()
    );
    let mut plan: PlanFile = toml::from_str(&source.text).map_err(|error| {
        anyhow!("{}: {}", source.place(error.span().unwrap_or(0..0)), explain(error.message()))
    })?;
    if let Some(list) = plan.generate.take_if(|generate| generate.get_ref().is_array()) {
        plan.parameters.insert("generate".into(), list);
    }
    let parameters = axes(&source, &plan.parameters)?;
    source.parameters = parameters.keys().chain(flags.keys()).cloned().collect();
    let prompts =
        plan.prompt.iter().enumerate().map(|(index, it)| prompt(&source, folder, index, it));
    let arms: Vec<_> = plan.arm.iter().map(|it| arm::read(&source, it)).collect::<Result<_>>()?;
    Ok(Settings {
        plan_file: Some(publishable(&source.text, &arms)?),
        base: folder.to_owned(),
        model: plan.model.map(|model| ModelRef::parse_in(folder, &model)),
        tokens: source.field(&plan.tokens, units::parse_lengths)?,
        reps: plan.reps,
        generate: source.field(
            &plan.generate.map(|it| Spanned::new(it.span(), it.get_ref().into())),
            |text| text.parse().context("`generate` is a number of tokens, or a list of them"),
        )?,
        budget_bytes: source.field(&plan.budget, units::parse_size)?,
        timeout: source.field(&plan.timeout, units::parse_duration)?,
        admission: plan.admission,
        explain: plan.explain,
        prompt_file: plan.prompt_file.map(|file| folder.join(file)),
        shared: Shared {
            tuning: Tuning {
                engine: source.field(&plan.engine, |text| choice(text, "an engine"))?,
                dtype: source.field(&plan.dtype, |text| choice(text, "a dtype"))?,
                chunk_size: source.field(&plan.chunk_size, units::parse_tokens)?,
                window: source.field(&plan.window, units::parse_tokens)?,
                cache_limit: source.field(&plan.cache_limit, units::parse_size)?,
            },
            python: plan.python,
            ..Shared::default()
        },
        parameters,
        arms,
        prompts: prompts.collect::<Result<_>>()?,
        ..Settings::default()
    })
}

/// Comments are dropped, since nothing tells what in them is a secret.
fn publishable(text: &str, arms: &[ArmSettings]) -> Result<String> {
    let scrubber = Scrubber::new(&arms.iter().map(|it| it.plan.clone()).collect::<Vec<_>>())?;
    let mut plan = scrubber.field("", &toml::from_str(text)?);
    let listed = plan.get_mut("arm").and_then(|it| it.as_array_mut()).into_iter().flatten();
    listed.filter_map(|it| it.as_object_mut()).for_each(|it| drop(it.remove("api_key")));
    Ok(toml::to_string(&plan)?)
}

/// Turns serde's list of expected fields into the nearest one.
fn explain(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next().filter(|_| message.starts_with("unknown field")) {
        Some(key) => format!("there is no key `{key}` here: {}", suggestion(key, quoted)),
        None if message.contains("expected a sequence") => {
            format!("{message}: write a list, like [\"a\", \"b\"], and arms as [[arm]]")
        }
        None => message.into(),
    }
}

fn axes(source: &Source, table: &BTreeMap<String, Spanned<Value>>) -> Result<Axes> {
    let axis = |(name, values): (&String, &Spanned<Value>)| {
        parameters::checked(name, values::one_or_many(values.get_ref())?)
            .with_context(|| source.place(values.span()))
    };
    table.iter().map(axis).collect()
}

fn prompt(
    source: &Source,
    folder: &Path,
    index: usize,
    spanned: &Spanned<PromptFile>,
) -> Result<PromptSettings> {
    let (prompt, place) = (spanned.get_ref(), source.place(spanned.span()));
    let text = match (&prompt.text, &prompt.file) {
        (Some(text), None) => text.clone(),
        (None, Some(file)) => {
            files::read_text(&folder.join(file)).with_context(|| place.clone())?
        }
        _ => bail!("{place}: a prompt needs exactly one of `text` and `file`"),
    };
    ensure!(!text.is_empty(), "{place}: this prompt is empty");
    let name = prompt.name.clone().unwrap_or_else(|| format!("prompt {}", index + 1));
    Ok(PromptSettings { name, text, generate: prompt.generate.unwrap_or(PROMPT_GENERATE) })
}
