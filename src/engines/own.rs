//! A user's own command or server. Its plan says all that there is to know of it.

use anyhow::{Result, bail};

use super::remedy::{FUSED_ATTENTION, Remedy, Symptom};
use super::spec::Spec;
use super::subject::Subject;
use super::{Arm, Place, Variables, python};
use crate::archive::manifest::ArmFacts;
use crate::archive::plan::ArmPlan;
use crate::archive::trace::Trace;
use crate::model::source::Need;
use crate::trace::DryRuns;

pub const TRACED_RUN: &str = "each storage that an operation made, in a run of its own. It leaves out a kernel's \
    private scratch, freed memory that the allocator keeps, and all that is not a tensor";

pub struct Own;

impl Arm for Own {
    fn spec(&self) -> Option<&Spec> {
        None
    }

    fn need(&self) -> Option<Need> {
        None
    }

    fn find_engine(&mut self, _: &Place, _: bool) -> Result<ArmFacts> {
        Ok(ArmFacts::default())
    }

    fn fill_plan(&self, _: &mut ArmPlan, _: &Subject) -> Result<()> {
        Ok(())
    }

    fn dry_runs<'a>(&self, _: &'a Subject, _: &Place) -> Result<DryRuns<'a>> {
        bail!("only an arm that this tool provides has a dry run")
    }

    fn tracing_variables(&self, own: &Variables) -> Result<Option<Variables>> {
        Ok(Some([python::path_with_hooks(own)?].into()))
    }

    fn method(&self, _: &Trace) -> String {
        TRACED_RUN.into()
    }

    fn remedy(&self, symptom: &Symptom) -> Option<Remedy> {
        let change =
            if symptom.is_attention_scores() { FUSED_ATTENTION } else { "computing it in chunks" };
        symptom.is_square.then_some(Remedy { change, arm: None })
    }
}
