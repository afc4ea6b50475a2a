//! Reading one `[[arm]]` of a plan.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde::Deserialize;
use toml::{Spanned, Value};

use super::source::{self, Field, Source};
use crate::archive::key::CONCURRENCY;
use crate::archive::plan::{Api, ArmPlan, Assertions, Class, Runner, Server};
use crate::sweep::arm::ArmSettings;
use crate::sweep::parameters;
use crate::sweep::revision::RevisionSettings;
use crate::util::spelling::{position, suggestion};
use crate::util::{limits, units};

const READY_TIMEOUT_SECONDS: f64 = 600.0;

const OF_ANY_ARM: &str =
    "name builtin command server env require forbid compare_output max_peak max_growth rev build";
const OF_A_SERVER: &str = "ready ready_timeout api body warmup concurrency requests settle served_model api_key api_key_env";

/// Every key of an arm, with its value. Those of no other use are the options of a `builtin`.
pub type Keys = BTreeMap<String, Spanned<Value>>;

/// The keys of any arm.
#[derive(Deserialize)]
pub struct ArmFile {
    name: Option<String>,
    builtin: Field,
    command: Option<Vec<Spanned<Value>>>,
    server: Option<Vec<Spanned<Value>>>,
    #[serde(default)]
    env: BTreeMap<String, Spanned<Value>>,
    #[serde(default)]
    require: Vec<Spanned<Value>>,
    #[serde(default)]
    forbid: Vec<Spanned<Value>>,
    compare_output: Option<bool>,
    max_peak: Field,
    max_growth: Field,
    rev: Field,
    build: Option<Vec<Spanned<Value>>>,
}

pub fn read(source: &Source, spanned: &Spanned<ArmFile>, mut keys: Keys) -> Result<ArmSettings> {
    let (file, place) = (spanned.get_ref(), source.place(spanned.span()));
    keys.retain(|key, _| !OF_ANY_ARM.split(' ').any(|it| it == key));
    for (key, value) in &keys {
        let (place, is_of_a_server) =
            (source.place(value.span()), OF_A_SERVER.split(' ').any(|it| it == key));
        ensure!(
            !is_of_a_server || file.server.is_some(),
            "{place}: only a `server` arm takes this key"
        );
        let nearest = suggestion(key, OF_ANY_ARM.split(' ').chain(OF_A_SERVER.split(' ')));
        ensure!(
            is_of_a_server || file.builtin.is_some(),
            "{place}: only a `builtin` arm has options, and any other has no key `{key}`: {nearest}"
        );
    }
    let outside = |runner| {
        let name =
            file.name.clone().with_context(|| format!("{place}: this arm needs a `name`"))?;
        anyhow::Ok(ArmSettings::new(ArmPlan::new(name, runner)))
    };
    let mut arm = match (&file.builtin, &file.command, &file.server) {
        (Some(name), None, None) => provided(source, &keys, name)?,
        (None, Some(words), None) if !words.is_empty() => {
            outside(Runner::Command(source.templates(words)?))?
        }
        (None, None, Some(words)) if !words.is_empty() => {
            outside(Runner::Server(server(source, &keys, words)?))?
        }
        _ => bail!(
            "{place}: an arm needs exactly one of `builtin`, `command` and `server`, not empty"
        ),
    };
    let patterns = |values: &[Spanned<Value>]| -> Result<Vec<String>> {
        let pattern = |text: &str| {
            Ok(Regex::new(text).context("this is not a regular expression")?.to_string())
        };
        values.iter().map(|value| source.value(value, pattern)).collect()
    };
    arm.plan.name = file.name.clone().unwrap_or(arm.plan.name);
    for (name, value) in &file.env {
        arm.plan.env.insert(name.clone(), source.template(value)?);
    }
    arm.plan.require = patterns(&file.require)?;
    arm.plan.forbid = patterns(&file.forbid)?;
    arm.plan.compare_output = file.compare_output.unwrap_or(true);
    arm.plan.assertions = assertions(source, file)?;
    if let Some(counts) = keys.get("concurrency") {
        let axis = parameters::checked(CONCURRENCY, source::one_or_many(counts.get_ref())?);
        let (_, counts) = axis.with_context(|| source.place(counts.span()))?;
        arm.concurrency =
            counts.iter().filter_map(|count| Some(count.as_u64()? as usize)).collect();
    }
    ensure!(
        file.server.is_none() || arm.plan.uses("port"),
        "{place}: a server must be given {{port}}, in its arguments or `env`"
    );
    let uses_a_checkout = arm.placeholders().contains("checkout");
    if file.rev.is_some() || file.build.is_some() || uses_a_checkout {
        ensure!(
            uses_a_checkout,
            "{place}: this arm would not run its revision: write {{checkout}} in its command or `env`"
        );
        arm.revision = Some(RevisionSettings {
            name: source.field(&file.rev, |text| Ok(text.trim().to_owned()))?,
            build: source.templates(file.build.as_deref().unwrap_or_default())?,
        });
    }
    Ok(arm)
}

fn provided(source: &Source, options: &Keys, name: &Spanned<Value>) -> Result<ArmSettings> {
    source.template(name)?;
    let mut arm = source.value(name, ArmSettings::parse)?;
    for (key, value) in options {
        let text = source.template(value)?;
        arm.spec.iter_mut().for_each(|spec| spec.add(key, &text));
        arm.check_spec().with_context(|| source.place(value.span()))?;
    }
    Ok(arm)
}

fn assertions(source: &Source, file: &ArmFile) -> Result<Assertions> {
    let class = |text: &str| {
        let index = position(text, "a growth class", &["flat", "linear", "quadratic"])?;
        Ok([Class::Flat, Class::Linear, Class::Quadratic][index])
    };
    Ok(Assertions {
        max_peak_bytes: source.field(&file.max_peak, units::parse_size)?,
        max_growth: source.field(&file.max_growth, class)?,
    })
}

fn server(source: &Source, keys: &Keys, words: &[Spanned<Value>]) -> Result<Server> {
    let field = |key: &str| keys.get(key).cloned();
    let path = |text: &str| {
        ensure!(text.starts_with('/'), "`ready` is a path on the server, like /health");
        Ok(text.to_owned())
    };
    let body = keys.get("body").map(|body| {
        source.template(body)?;
        let fields = serde_json::to_value(body.get_ref())?.as_object().cloned();
        fields.with_context(|| {
            format!("{}: `body` is a table, like {{ seed = 1 }}", source.place(body.span()))
        })
    });
    let api = |text: &str| {
        Ok([Api::Completion, Api::Chat][position(text, "an API", &["completion", "chat"])?])
    };
    let requests = |text: &str| {
        let count = text
            .replace('_', "")
            .parse()
            .ok()
            .filter(|count| (1..=limits::REQUESTS).contains(count));
        count.with_context(|| {
            format!("`requests` is {text}, but must be from 1 to the limit of {}", limits::REQUESTS)
        })
    };
    let from_variable = |name: &str| {
        std::env::var(name)
            .with_context(|| format!("set the variable {name} to the server's API key"))
    };
    let seconds = |key| {
        anyhow::Ok(source.field(&field(key), units::parse_duration)?.map(|it| it.as_secs_f64()))
    };
    Ok(Server {
        command: source.templates(words)?,
        ready: source.field(&field("ready"), path)?,
        ready_timeout_seconds: seconds("ready_timeout")?.unwrap_or(READY_TIMEOUT_SECONDS),
        cached: 0,
        api: source.field(&field("api"), api)?.unwrap_or(Api::Completion),
        body: body.transpose()?.unwrap_or_default(),
        warmup: source
            .field(&field("warmup"), |text| text.parse().context("`warmup` is true or false"))?
            .unwrap_or(true),
        requests: source.field(&field("requests"), requests)?,
        settle_seconds: seconds("settle")?,
        served_model: keys.get("served_model").map(|name| source.template(name)).transpose()?,
        api_key: source
            .field(&field("api_key"), |key| Ok(key.to_owned()))?
            .or(source.field(&field("api_key_env"), from_variable)?),
    })
}
