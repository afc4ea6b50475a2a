//! The settings of an engine among which `fit` chooses.

use super::spec::Spec;

/// A step below this makes a long prompt very slow, and saves little more.
const SHORTEST_STEP: usize = 128;

/// Settings that cost the same in outputs, from the one to prefer to the one that needs the least memory.
pub struct Tier {
    pub arms: Vec<Spec>,
    /// What in them changes the outputs.
    pub loss: Option<String>,
    /// Why they are so slow that a user may prefer a loss.
    pub slowdown: Option<&'static str>,
}

impl Tier {
    /// `spec` with its engine's `default` step, and then with half of that again and again.
    pub fn of_steps(spec: Spec, default: usize, loss: Option<String>) -> Self {
        let halves = (1..).map(|times| default >> times).take_while(|&step| step >= SHORTEST_STEP);
        let arms = [spec.clone()].into_iter().chain(halves.map(|step| spec.with("step", step)));
        Self { arms: arms.collect(), loss, slowdown: None }
    }
}
