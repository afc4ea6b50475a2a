//! From the record to cells, growth laws and the verdict. It computes, and lays nothing out.
//!
//! `Summary` is `summary.json`, a pure function of an archive.

pub mod axes;
pub mod buffers;
pub mod cells;
pub mod compare;
mod failures;
pub mod figures;
mod finding;
pub mod growth;
pub mod outputs;
pub mod reach;
pub mod retention;
mod rivals;
pub mod setting;
pub mod stats;
pub mod warnings;
mod work;

use serde::Serialize;

use crate::archive::{Archive, VERSION};
use axes::{FastestSetting, RequestCost};
use buffers::Explanation;
use cells::Cell;
use growth::Growth;
use reach::Reach;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Pass,
    Fail,
}

#[derive(Serialize)]
pub struct Summary<'a> {
    pub format: u32,
    pub tool_version: &'static str,
    pub verdict: Verdict,
    pub complete: bool,
    pub synthetic_weights: bool,
    /// The device, the engines and the kind of weights.
    pub setting: String,
    pub finding: String,
    pub failures: Vec<String>,
    pub warnings: Vec<String>,
    pub cells: Vec<Cell<'a>>,
    /// The cells of the plan's real prompts.
    pub prompts: Vec<Cell<'a>>,
    pub growth: Vec<Growth<'a>>,
    pub longest_prompts: Vec<Reach<'a>>,
    pub fastest_settings: Vec<FastestSetting<'a>>,
    pub request_costs: Vec<RequestCost<'a>>,
    /// With `--explain`.
    pub explanation: Option<Explanation<'a>>,
}

impl Verdict {
    pub fn of(passed: bool) -> Self {
        if passed { Self::Pass } else { Self::Fail }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Pass { "pass" } else { "fail" }
    }
}

impl<'a> Summary<'a> {
    pub fn of(archive: &'a Archive) -> Self {
        let manifest = &archive.manifest;
        let all = cells::of(archive);
        let (cells, prompts): (Vec<_>, _) =
            all.into_iter().partition(|cell| cell.key.prompt.is_none());
        let growth = growth::all(manifest, &cells);
        let mut summary = Self {
            format: manifest.format,
            tool_version: VERSION,
            verdict: Verdict::Fail,
            complete: archive.is_complete(),
            synthetic_weights: manifest.is_synthetic(),
            setting: setting::sentence(manifest, &cells),
            finding: String::new(),
            failures: Vec::new(),
            warnings: Vec::new(),
            longest_prompts: reach::all(manifest, &cells, &growth),
            fastest_settings: axes::fastest(&cells),
            request_costs: axes::request_costs(&cells),
            explanation: manifest.plan.explain.then(|| Explanation::of(&archive.traces, &cells)),
            growth,
            cells,
            prompts,
        };
        summary.failures = failures::of(archive, &summary);
        summary.verdict = Verdict::of(summary.failures.is_empty());
        summary.warnings = warnings::of(manifest, &summary);
        summary.finding = finding::of(manifest, &summary);
        summary
    }

    /// The memory cells of the plan's arm of this index.
    pub fn cells_of(&self, arm_index: usize) -> impl DoubleEndedIterator<Item = &Cell<'a>> {
        self.cells.iter().filter(move |cell| cell.arm_index == arm_index)
    }

    pub fn all_cells(&self) -> impl Iterator<Item = &Cell<'a>> {
        self.cells.iter().chain(&self.prompts)
    }

    /// The growth that tells most about an arm: of its GPU peak if it has one, else of its process peak.
    pub fn main_growth(&self, arm_index: usize) -> Option<&Growth<'a>> {
        let of = |figure: figures::Figure| {
            self.growth
                .iter()
                .find(|it| it.arm_index == arm_index && Some(it.figure) == figure.growth)
        };
        of(figures::DEVICE_PEAK).or(of(figures::PROCESS_PEAK))
    }
}
