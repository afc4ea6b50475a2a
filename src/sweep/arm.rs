//! An arm of a plan, from how it is written to how it runs.

use std::collections::BTreeSet;

use anyhow::Result;

use super::placeholders::{self, Values};
use super::revision::RevisionSettings;
use super::settings::Settings;
use crate::archive::manifest::ArmFacts;
use crate::archive::plan::{ArmPlan, Runner};
use crate::archive::trace::Trace;
use crate::engines::own::Own;
use crate::engines::python::harness;
use crate::engines::spec::Spec;
use crate::engines::{self, Arm, Place, Shared, Variables};

/// An arm as it was written, before its parameters and defaults are filled in.
#[derive(Clone)]
pub struct ArmSettings {
    /// Its runner is a stand-in where `spec` is set.
    pub plan: ArmPlan,
    /// For an arm that this tool provides: `streamed:window={step}`.
    pub spec: Option<Spec>,
    /// The requests in flight together. More than one value is an axis.
    pub concurrency: Vec<usize>,
    pub revision: Option<RevisionSettings>,
}

/// An arm with one setting of its parameters, whose engine has been found.
pub struct ReadyArm {
    pub plan: ArmPlan,
    pub arm: Box<dyn Arm>,
    pub place: Place,
    pub facts: ArmFacts,
    /// Those of its placeholders that need no model and no sample.
    pub values: Values,
    /// What its processes get beside the variables of its plan.
    pub variables: Variables,
    /// Its dry run of each of the plan's cases, if they were made.
    pub dry_traces: Vec<Trace>,
}

impl ArmSettings {
    pub fn new(plan: ArmPlan) -> Self {
        Self { plan, spec: None, concurrency: Vec::new(), revision: None }
    }

    /// An arm that this tool provides, named as it was written.
    pub fn parse(text: &str) -> Result<Self> {
        let plan = ArmPlan::new(Spec::tidied(text), Runner::Command(Vec::new()));
        let arm = Self { spec: Some(Spec::parse(text)?), ..Self::new(plan) };
        arm.check_spec()?;
        Ok(arm)
    }

    /// The arms that `names` lists, or the default ones for the `model`.
    pub fn parse_all(names: &[String], model: Option<&str>) -> Result<Vec<Self>> {
        match names {
            [] => engines::by_default(model).iter().map(|name| Self::parse(name)).collect(),
            _ => names.iter().map(|name| Self::parse(name)).collect(),
        }
    }

    /// As far as it can be checked before the parameters are filled in.
    pub fn check_spec(&self) -> Result<()> {
        let Some(mut spec) = self.spec.clone() else { return Ok(()) };
        spec.options.retain(|(_, value)| placeholders::names_in(value).next().is_none());
        engines::read(&spec, &Shared::default()).map(drop)
    }

    pub fn placeholders(&self) -> BTreeSet<String> {
        let values = self.spec.iter().flat_map(|spec| &spec.options).map(|(_, value)| value);
        values
            .flat_map(|value| placeholders::names_in(value))
            .map(String::from)
            .chain(self.plan.placeholders())
            .collect()
    }

    /// Reads its options, builds its revision and finds its engine. It `will_run` samples, or only dry runs.
    pub fn make_ready(&self, settings: &Settings, will_run: bool) -> Result<ReadyArm> {
        let mut values = placeholders::of_parameters(&self.plan.parameters);
        let check_out = |it: &RevisionSettings| {
            it.check_out(&settings.base, &self.plan.env, settings.checkouts.as_deref())
        };
        let built = self.revision.as_ref().map(check_out).transpose()?;
        values.extend([
            (
                "checkout".into(),
                built.as_ref().map(|it| it.checkout.display().to_string()).unwrap_or_default(),
            ),
            ("harness".into(), harness::folder()?.display().to_string()),
            ("concurrency".into(), self.plan.concurrency().to_string()),
        ]);
        let mut spec = self.spec.clone();
        for (_, value) in spec.iter_mut().flat_map(|spec| &mut spec.options) {
            *value = placeholders::fill(value, &values);
        }
        let mut arm = spec
            .as_ref()
            .map_or(Ok(Box::new(Own) as _), |spec| engines::read(spec, &settings.shared))?;
        if spec.is_none() {
            settings.shared.load.refuse()?;
        }
        let filled = placeholders::fill_arm(&self.plan, &values);
        let variables = built
            .as_ref()
            .map(|it| it.variables(&filled, &settings.base))
            .transpose()?
            .unwrap_or_default();
        let place = Place {
            folder: settings.base.clone(),
            env: filled.env.into_iter().chain(variables.clone()).collect(),
        };
        let mut facts = arm.find_engine(&place, will_run)?;
        if let Some(built) = built {
            facts.revision = Some(built.revision);
            facts.remarks.extend(built.remark);
        }
        Ok(ReadyArm {
            plan: self.plan.clone(),
            arm,
            place,
            facts,
            values,
            variables,
            dry_traces: Vec::new(),
        })
    }
}
