//! Checking a scan or a whole engine against a reference, with controls that show that a check can fail.

pub mod engine;
pub mod page;
pub mod scan;
#[cfg(test)]
mod tests;

use serde::Serialize;

use crate::analysis::Verdict;
use crate::util::{grouped, interrupt, units};
use scan::mistakes::Mistake;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Right,
    Wrong,
    CannotRun,
    /// A control whose mistake shows in this case.
    Caught,
    Hidden,
}

#[derive(Serialize)]
pub struct Check {
    case: String,
    /// An arm, a program or a control.
    subject: String,
    /// The config's `model_type`, for a whole model.
    family: Option<String>,
    /// The kind of check. The table has a column for each.
    kind: &'static str,
    result: Mark,
    output_error: Option<f64>,
    state_error: Option<f64>,
    limit: Option<f64>,
    reason: Option<String>,
    diagnosis: Option<Mistake>,
    /// Whether it could not run because the engine broke, and not because it refused.
    #[serde(skip)]
    is_an_error: bool,
    /// The config from which `synth` makes the model again.
    #[serde(skip)]
    config: Option<String>,
    /// Among cases that fail alike, the smallest is shown.
    #[serde(skip)]
    size: usize,
}

#[derive(Serialize)]
pub struct Section {
    title: String,
    checks: Vec<Check>,
    /// What was and was not checked.
    notes: Vec<String>,
    /// The failures that belong to no one check.
    #[serde(skip)]
    problems: Vec<String>,
}

/// What `verify --json` prints.
#[derive(Serialize)]
pub struct Answer {
    pub verdict: Verdict,
    /// False after Ctrl-C.
    complete: bool,
    failures: Vec<String>,
    /// What could not be checked, for a reason that rules out a pass.
    unsettled: Vec<String>,
    sections: Vec<Section>,
}

fn excess(error: f64, limit: f64) -> String {
    if error.is_finite() {
        format!("the error is {error:.1e} where the limit is {limit:.1e}")
    } else {
        "some values are not finite".into()
    }
}

impl Check {
    fn new(case: &str, subject: &str, kind: &'static str, result: Mark) -> Self {
        Self {
            case: case.into(),
            subject: subject.into(),
            family: None,
            kind,
            result,
            output_error: None,
            state_error: None,
            limit: None,
            reason: None,
            diagnosis: None,
            is_an_error: false,
            config: None,
            size: 0,
        }
    }

    fn error(&self) -> Option<f64> {
        self.output_error.map(|outputs| outputs.max(self.state_error.unwrap_or(0.0)))
    }

    /// Its subject and its family.
    fn who(&self) -> (&str, Option<&str>) {
        (&self.subject, self.family.as_deref())
    }

    /// `the case "short" of mamba2`
    fn place(&self) -> String {
        let family = self.family.as_ref().map(|it| format!(" of {it}"));
        format!("the case \"{}\"{}", self.case, family.unwrap_or_default())
    }
}

impl Section {
    fn new(title: String) -> Self {
        Self { title, checks: Vec::new(), notes: Vec::new(), problems: Vec::new() }
    }

    fn marked(&self, mark: Mark) -> impl Iterator<Item = &Check> {
        self.checks.iter().filter(move |it| it.result == mark)
    }

    /// For each way in which a subject fails, its smallest case and a sentence.
    fn failures(&self) -> Vec<(&Check, String)> {
        let alike = |it: &&Check| {
            (
                it.subject.clone(),
                it.family.clone(),
                it.diagnosis.ok_or((it.kind, it.error().is_some())),
            )
        };
        let describe = |mut group: Vec<_>| {
            group.sort_by_key(|it: &&Check| it.size);
            let check = group[0];
            let reason = check.reason.as_deref().unwrap_or_default();
            let mut text = format!("{} is wrong in {}: {reason}.", check.subject, check.place());
            if let Some(mistake) = check.diagnosis {
                text +=
                    &format!(" This matches the mistake {}: {}.", mistake.name(), mistake.advice());
            }
            if group.len() > 1 {
                text += &format!(
                    " It fails alike in {}.",
                    units::counted(group.len() - 1, "other case")
                );
            }
            (check, text)
        };
        grouped(self.marked(Mark::Wrong), alike).into_iter().map(describe).collect()
    }
}

impl Answer {
    pub fn new(sections: Vec<Section>) -> Self {
        let of_section = |it: &Section| {
            it.problems
                .iter()
                .cloned()
                .chain(it.failures().into_iter().map(|(_, text)| text))
                .collect::<Vec<_>>()
        };
        let failures: Vec<_> = sections.iter().flat_map(of_section).collect();
        let errors = sections.iter().flat_map(|it| &it.checks).filter(|it| it.is_an_error);
        let describe = |group: Vec<&Check>| {
            let (first, cases) = (group[0], units::counted(group.len(), "case"));
            format!(
                "{} broke with an error in {cases}, the first being {}.",
                first.subject,
                first.place()
            )
        };
        let mut unsettled: Vec<_> =
            grouped(errors, |it| it.subject.clone()).into_iter().map(describe).collect();
        let complete = !interrupt::requested();
        unsettled.extend((!complete).then(|| "Interrupted: these are the results so far.".into()));
        Self {
            verdict: Verdict::from_reasons(&failures, &unsettled),
            complete,
            failures,
            unsettled,
            sections,
        }
    }
}
