//! Checking a scan alone: any program's, or a built-in arm's.

pub mod builtin;
pub mod cases;
mod files;
pub mod mistakes;
pub mod program;
pub mod reference;

use serde::Serialize;

use super::{Check, Mark};
use cases::Case;
use reference::Solution;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::VariantArray, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
pub enum Scan {
    Ssd,
    GatedDelta,
    Kda,
}

impl Scan {
    fn title(self) -> String {
        let name = match self {
            Self::Ssd => "SSD",
            Self::GatedDelta => "gated-delta",
            Self::Kda => "KDA",
        };
        format!(
            "The {name} scan against an f64 recurrence, with the largest error over the largest true value"
        )
    }
}

/// Each difference over the largest true value. One that is not a number is infinite.
fn errors<'a>(found: &'a [f64], truth: &'a [f64]) -> impl Iterator<Item = f64> + 'a {
    let scale = truth.iter().fold(f64::MIN_POSITIVE, |most, value| value.abs().max(most));
    let error = move |(found, truth): (&f64, &f64)| (found - truth).abs() / scale;
    found.iter().zip(truth).map(error).map(|it| if it.is_nan() { f64::INFINITY } else { it })
}

fn largest_error(found: &[f64], truth: &[f64]) -> f64 {
    errors(found, truth).fold(0.0, f64::max)
}

impl Solution {
    /// The larger error of the outputs and of the state.
    pub fn error_against(&self, truth: &Self) -> f64 {
        largest_error(&self.y, &truth.y).max(largest_error(&self.state, &truth.state))
    }

    fn is_finite(&self) -> bool {
        self.y.iter().chain(&self.state).all(|it| it.is_finite())
    }
}

/// A check of `case` that has no result yet.
fn blank_check(case: &Case, subject: &str, result: Mark) -> Check {
    Check { size: case.truth.y.len(), ..Check::new(&case.name, subject, "cases", result) }
}

/// `limits` are those of the outputs and of the state.
fn judge(case: &Case, subject: &str, found: &Solution, limits: [f64; 2]) -> Check {
    let (sizes, tokens, truth) = (case.inputs.sizes, case.inputs.tokens, &case.truth);
    let wrong_outputs = errors(&found.y, &truth.y).enumerate().filter(|(_, it)| *it > limits[0]);
    let places = wrong_outputs.map(|(index, _)| index / sizes.value_size);
    let first = places
        .map(|it| (it / sizes.heads % tokens, it / sizes.heads / tokens, it % sizes.heads))
        .min();
    let in_the_state = errors(&found.state, &truth.state).position(|it| it > limits[1]);
    let (output_error, state_error) =
        (largest_error(&found.y, &truth.y), largest_error(&found.state, &truth.state));
    let reason = match (first, in_the_state.map(|it| it / sizes.head_state())) {
        (Some((token, row, head)), _) => Some(format!(
            "the first wrong output is at token {token}, head {head}, row {row}, and {}",
            super::excess(output_error, limits[0])
        )),
        (None, Some(head)) => Some(format!(
            "the outputs are right, but the final state is wrong at head {}, row {}, and {}",
            head % sizes.heads,
            head / sizes.heads,
            super::excess(state_error, limits[1])
        )),
        (None, None) => None,
    };
    let check =
        blank_check(case, subject, if reason.is_some() { Mark::Wrong } else { Mark::Right });
    Check {
        output_error: Some(output_error),
        state_error: Some(state_error),
        limit: Some(limits[0]),
        reason,
        ..check
    }
}
