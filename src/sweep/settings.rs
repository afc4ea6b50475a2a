//! What a user asked for, by flags or a plan file, before any default is filled in.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;

use super::placeholders::suggestion;
use crate::archive::plan::{ArmPlan, Runner};
use crate::checkpoint::architecture::Architecture;
use crate::checkpoint::encoding::Dtype;
use crate::engine::EngineKind;
use crate::model::arm::{Arm, Strategy};
use crate::units;
use crate::worker::Builtin;

/// How built-in arms compute. An arm's own settings outrank the sweep's.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Tuning {
    /// What computes the built-in arms [default: mlx in a build that has it, else cpu]
    #[arg(long, value_enum, ignore_case = true)]
    pub engine: Option<EngineKind>,
    /// The type to compute in [default: f32 on cpu, the checkpoint's on mlx]
    #[arg(long, value_enum, ignore_case = true)]
    pub dtype: Option<Dtype>,
    /// Tokens in an SSD block [default: the checkpoint's]
    #[arg(long, value_name = "N", value_parser = units::parse_tokens)]
    pub chunk_size: Option<usize>,
    /// Tokens that `streamed` feeds the model at once [default: 512]
    #[arg(long, value_name = "N", value_parser = units::parse_tokens)]
    pub window: Option<usize>,
    /// The most that MLX keeps in its buffer cache [default: MLX's own]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub cache_limit: Option<u64>,
}

impl Tuning {
    pub fn or(self, other: Self) -> Self {
        Self {
            engine: self.engine.or(other.engine),
            dtype: self.dtype.or(other.dtype),
            chunk_size: self.chunk_size.or(other.chunk_size),
            window: self.window.or(other.window),
            cache_limit: self.cache_limit.or(other.cache_limit),
        }
    }

    pub fn builtin(self, arm: Arm, architecture: &Architecture) -> Result<Builtin> {
        let engine = self.engine.unwrap_or_default();
        arm.check_engine(engine)?;
        Ok(Builtin {
            strategy: Strategy::new(
                arm,
                self.chunk_size.unwrap_or(architecture.chunk_size),
                self.window,
            ),
            engine,
            dtype: engine.activations(self.dtype, architecture.dtype)?,
            cache_limit_bytes: self.cache_limit.filter(|_| engine == EngineKind::Mlx),
        })
    }

    /// Refuses an arm's own setting that would do nothing.
    pub fn check_for(&self, arm: Arm) -> Result<()> {
        ensure!(
            arm != Arm::Quadratic || self.chunk_size.is_none(),
            "quadratic has no chunks: drop its chunk size"
        );
        ensure!(
            arm == Arm::Streamed || self.window.is_none(),
            "only streamed has a window: drop it from {}",
            arm.name()
        );
        Ok(())
    }
}

/// One of `T`'s names, in any letter case.
pub fn choice<T: ValueEnum>(text: &str, what: &str) -> Result<T> {
    T::from_str(text.trim(), true).map_err(|_| {
        let values: Vec<_> = T::value_variants().iter().filter_map(T::to_possible_value).collect();
        let names: Vec<_> = values.iter().map(|value| value.get_name()).collect();
        anyhow!(
            "`{text}` is not {what} ({}): {}",
            names.join(", "),
            suggestion(text, names.iter().copied())
        )
    })
}

#[derive(Clone)]
pub struct ArmSettings {
    /// Its runner is a stand-in where `builtin` is set, until the checkpoint is known.
    pub plan: ArmPlan,
    pub builtin: Option<(Arm, Tuning)>,
}

impl ArmSettings {
    /// `chunked`, or with settings of its own: `streamed:chunk=64:window=1k`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut parts = text.split(':').map(str::trim);
        let (arm, mut tuning): (Arm, _) =
            (choice(parts.next().unwrap_or_default(), "a built-in arm")?, Tuning::default());
        let mut name = arm.name().to_owned();
        for part in parts {
            let (key, value) = part
                .split_once('=')
                .with_context(|| format!("write `{text}` like chunked:chunk=64"))?;
            match key.trim().to_lowercase().replace('-', "_").as_str() {
                "chunk" | "chunk_size" => tuning.chunk_size = Some(units::parse_tokens(value)?),
                "window" => tuning.window = Some(units::parse_tokens(value)?),
                "engine" => tuning.engine = Some(choice(value, "an engine")?),
                "dtype" => tuning.dtype = Some(choice(value, "a dtype")?),
                _ => bail!(
                    "an arm has no setting `{key}`: {}",
                    suggestion(key, ["chunk", "window", "engine", "dtype"])
                ),
            }
            name += &format!(":{part}");
        }
        tuning.check_for(arm)?;
        let (env, require, forbid) = Default::default();
        let plan = ArmPlan {
            name,
            runner: Runner::Command(Vec::new()),
            env,
            require,
            forbid,
            compare_output: true,
        };
        Ok(Self { plan, builtin: Some((arm, tuning)) })
    }

    /// The arms that `names` lists, or the three default ones.
    pub fn parse_all(names: &[String]) -> Result<Vec<Self>> {
        match names {
            [] => Arm::DEFAULT.iter().map(|arm| Self::parse(arm.name())).collect(),
            _ => names.iter().map(|name| Self::parse(name)).collect(),
        }
    }

    pub fn resolve(&self, tuning: Tuning, architecture: Option<&Architecture>) -> Result<ArmPlan> {
        let Some((arm, own)) = self.builtin else { return Ok(self.plan.clone()) };
        let builtin =
            own.or(tuning).builtin(arm, architecture.context("a built-in arm needs a model")?)?;
        Ok(ArmPlan { runner: Runner::Builtin(builtin), ..self.plan.clone() })
    }
}

pub struct PromptSettings {
    pub name: String,
    pub text: String,
    pub generate: usize,
}

#[derive(Default)]
pub struct Settings {
    /// Where commands run: the plan's folder.
    pub base: PathBuf,
    /// The model, and the folder at which its path starts.
    pub model: Option<(String, PathBuf)>,
    pub tokens: Option<Vec<usize>>,
    pub reps: Option<usize>,
    pub generate: Option<usize>,
    pub budget_bytes: Option<u64>,
    pub timeout: Option<Duration>,
    pub admission: Option<bool>,
    pub prompt_file: Option<PathBuf>,
    pub tuning: Tuning,
    pub arms: Vec<ArmSettings>,
    pub prompts: Vec<PromptSettings>,
}

impl Settings {
    /// These flags over a plan file. `arms` picks from the plan's arms, if it has any.
    pub fn over(self, plan: Self, arms: &[String]) -> Result<Self> {
        let pick = |name: &String| {
            let found = plan.arms.iter().find(|arm| arm.plan.name == name.trim()).cloned();
            let names = plan.arms.iter().map(|arm| arm.plan.name.as_str());
            found.with_context(|| {
                format!("the plan has no arm `{name}`: {}", suggestion(name, names))
            })
        };
        let arms = match (plan.arms.is_empty(), arms.is_empty()) {
            (true, _) => ArmSettings::parse_all(arms)?,
            (false, true) => plan.arms.clone(),
            (false, false) => arms.iter().map(pick).collect::<Result<_>>()?,
        };
        Ok(Self {
            base: std::path::absolute(plan.base.join("."))?,
            model: self.model.or(plan.model),
            tokens: self.tokens.or(plan.tokens),
            reps: self.reps.or(plan.reps),
            generate: self.generate.or(plan.generate),
            budget_bytes: self.budget_bytes.or(plan.budget_bytes),
            timeout: self.timeout.or(plan.timeout),
            admission: self.admission.or(plan.admission),
            prompt_file: self.prompt_file.or(plan.prompt_file),
            tuning: self.tuning.or(plan.tuning),
            arms,
            prompts: plan.prompts,
        })
    }
}
