//! A user's own command or server. Its plan says all that there is to know of it.

use super::Explain;
use super::remedy::{FUSED_ATTENTION, Remedy, Symptom};
use crate::archive::trace::Trace;

pub const TRACED_RUN: &str = "each storage that an operation made, in a run of its own. It leaves out a kernel's \
    private scratch, freed memory that the allocator keeps, and all that is not a tensor";

pub struct Own;

impl Explain for Own {
    fn method(&self, _: &Trace) -> String {
        TRACED_RUN.into()
    }

    fn remedy(&self, symptom: &Symptom) -> Option<Remedy> {
        let change =
            if symptom.is_attention_scores() { FUSED_ATTENTION } else { "computing it in chunks" };
        symptom.is_square.then_some(Remedy { change, arm: None })
    }
}
