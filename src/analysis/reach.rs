//! What a saving buys: the longest prompt that each arm fits in the budget.

use serde::Serialize;

use super::cells::Cell;
use super::figures::WORK_PEAK;
use super::growth::Growth;
use crate::archive::Archive;
use crate::archive::key::Parameters;
use crate::archive::plan::Class;
use crate::archive::sample::Status;
use crate::archive::trace::Source;
use crate::util::{limits, units};

/// A law is carried to this many times the longest measured prompt. Farther out, a buffer that was
/// too small to see may be the peak.
const FARTHEST: usize = 2;
/// A buffer whose size follows a higher power of the length than this outgrows any line.
const STEEPEST_LINEAR_POWER: f64 = 1.5;

#[derive(Serialize)]
pub struct Reach<'a> {
    pub arm: &'a str,
    pub parameters: &'a Parameters,
    /// The longest prompt that was seen to fit.
    pub measured_tokens: Option<usize>,
    /// From the arm's dry runs or, failing those, from its growth law.
    pub predicted_tokens: Option<usize>,
    pub is_whole_context: bool,
}

/// One for each arm.
pub fn all<'a>(archive: &'a Archive, cells: &[Cell], laws: &[Growth]) -> Vec<Reach<'a>> {
    let manifest = &archive.manifest;
    let context = manifest.context_tokens();
    let mut reaches = Vec::new();
    for (index, arm) in manifest.plan.arms.iter().enumerate() {
        let own = || cells.iter().filter(|cell| cell.arm_index == index);
        let measured_tokens =
            own().filter(|cell| cell.status == Status::Ok).map(|cell| cell.key.tokens).max();
        let unfit = [Status::NotAdmitted, Status::OverBudget, Status::Rejected];
        let too_long = own().find(|cell| unfit.contains(&cell.status)).map(|cell| cell.key.tokens);
        // The host's budget says nothing about what fits on a GPU.
        let on_gpu = own().any(Cell::uses_a_gpu);
        let law =
            laws.iter().find(|it| it.arm_index == index && Some(it.figure) == WORK_PEAK.growth);
        let law = law
            .filter(|it| it.class == Class::Quadratic || !traces_a_square(archive, &arm.label()));
        let by_law = || by_law(law?, measured_tokens?, manifest.budget_bytes, context);
        let predicted = manifest.arms[index].longest_fitting_tokens.or_else(by_law);
        let predicted_tokens = predicted.filter(|&tokens| {
            !on_gpu
                && Some(tokens) > measured_tokens.or(Some(0))
                && too_long.is_none_or(|limit| tokens < limit)
        });
        reaches.push(Reach {
            arm: &arm.name,
            parameters: &arm.parameters,
            measured_tokens,
            predicted_tokens,
            is_whole_context: context.is_some_and(|it| {
                predicted_tokens.or(measured_tokens)
                    >= Some(it.saturating_sub(manifest.plan.generate))
            }),
        });
    }
    reaches
}

/// Whether any buffer in the arm's two longest traces grows faster than a line, even one that is not
/// yet at the peak.
fn traces_a_square(archive: &Archive, arm_label: &str) -> bool {
    let own = archive.traces.iter().filter(|it| it.cell.arm_label() == arm_label);
    let traces: Vec<_> =
        own.filter_map(|it| Some((it.cell.tokens as f64, it.trace.as_ref()?))).collect();
    let [.., (shorter, before), (longer, after)] = traces[..] else { return false };
    after.sources.iter().any(|now| {
        let most =
            |then: &Source| then.most_bytes as f64 * (longer / shorter).powf(STEEPEST_LINEAR_POWER);
        before.source(&now.origin).is_some_and(|then| now.most_bytes as f64 > most(then))
    })
}

/// Rounded down to two digits, since a law is no more exact than that so far out.
fn by_law(
    growth: &Growth,
    measured_tokens: usize,
    budget_bytes: u64,
    context: Option<usize>,
) -> Option<usize> {
    let is_backed = growth.predicted.is_none_or(|it| it.class == growth.class);
    let law = growth.law.filter(|_| is_backed && growth.class != Class::Flat);
    let tokens = (law?.reaches(budget_bytes as f64)? as usize).clamp(1, limits::TOKENS);
    let unit = 10usize.pow(tokens.ilog10().saturating_sub(1));
    let tokens = (tokens / unit * unit).min(context.unwrap_or(usize::MAX));
    (tokens <= FARTHEST * measured_tokens).then_some(tokens)
}

impl Reach<'_> {
    /// `3,019 (measured)` or `4,200 (predicted)`. `None` if nothing is known to fit.
    pub fn words(&self) -> Option<String> {
        let whole = if self.is_whole_context { ", the whole context" } else { "" };
        match (self.predicted_tokens, self.measured_tokens) {
            (Some(tokens), _) => Some(format!("{} (predicted{whole})", units::count(tokens))),
            (None, Some(tokens)) if self.is_whole_context => {
                Some(format!("{} (measured{whole})", units::count(tokens)))
            }
            (None, Some(tokens)) => Some(format!("at least {} (measured)", units::count(tokens))),
            (None, None) => None,
        }
    }
}
