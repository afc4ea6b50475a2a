//! `summary.json`: the cells, the growth laws and the verdict, as a pure function of an archive.

use serde::Serialize;

use super::cells::{self, Cell};
use super::outputs::Likeness;
use super::stats::{self, Class, Law, Spread};
use super::{finding, warnings};
use crate::archive::sample::Status;
use crate::archive::{Archive, VERSION};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Pass,
    Fail,
}

impl Verdict {
    pub fn of(passed: bool) -> Self {
        if passed { Self::Pass } else { Self::Fail }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Pass { "pass" } else { "fail" }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Figure {
    ProcessPeak,
    AllocatorPeak,
}

impl Figure {
    pub fn of(self, cell: &Cell) -> Option<Spread<u64>> {
        if self == Self::ProcessPeak { cell.process_peak_bytes } else { cell.allocator_peak_bytes }
    }
}

#[derive(Serialize)]
pub struct Growth<'a> {
    pub arm: &'a str,
    pub figure: Figure,
    pub class: Class,
    pub law: Option<Law>,
    /// The law's slope at the longest measured length.
    pub bytes_per_token: Option<f64>,
    /// c, in f32 buffers of [heads, L, L].
    pub quadratic_buffers: Option<f64>,
}

#[derive(Serialize)]
pub struct Summary<'a> {
    pub format: u32,
    pub tool_version: &'static str,
    pub verdict: Verdict,
    pub complete: bool,
    pub synthetic_weights: bool,
    pub finding: String,
    pub failures: Vec<String>,
    pub warnings: Vec<String>,
    pub cells: Vec<Cell<'a>>,
    /// The cells of the plan's real prompts.
    pub prompts: Vec<Cell<'a>>,
    pub growth: Vec<Growth<'a>>,
}

impl<'a> Summary<'a> {
    pub fn of(archive: &'a Archive) -> Self {
        let (manifest, all) = (&archive.manifest, cells::of(archive));
        let (planned, recorded) = (manifest.plan.slots().count(), archive.samples.len());
        let mut failures: Vec<_> = all.iter().filter_map(|cell| failure(cell, &all)).collect();
        if recorded < planned {
            failures.push(format!("The sweep is unfinished, with {recorded} of {planned} samples: repeat its command with --resume."));
        }
        let (finding, warnings) = (finding::of(manifest, &all), warnings::of(manifest, &all));
        let (cells, prompts): (Vec<_>, _) = all.into_iter().partition(|cell| cell.prompt.is_none());
        let heads = manifest.shape().map(|shape| shape.scan_heads);
        let growth = manifest.plan.arms.iter().flat_map(|arm| {
            let own: Vec<_> = cells.iter().filter(|cell| cell.arm == arm.name).collect();
            let has_allocator = own.iter().any(|cell| cell.allocator_peak_bytes.is_some());
            let figures = [Figure::ProcessPeak]
                .into_iter()
                .chain(has_allocator.then_some(Figure::AllocatorPeak));
            figures.map(move |figure| Growth::of(&arm.name, figure, &own, heads))
        });
        Self {
            format: manifest.format,
            tool_version: VERSION,
            verdict: Verdict::of(failures.is_empty()),
            complete: recorded >= planned,
            synthetic_weights: manifest.model.as_ref().is_some_and(|model| model.synthetic),
            growth: growth.collect(),
            finding,
            failures,
            warnings,
            cells,
            prompts,
        }
    }

    pub fn cells_of(&self, arm: &str) -> impl DoubleEndedIterator<Item = &Cell<'a>> {
        self.cells.iter().filter(move |cell| cell.arm == arm)
    }

    pub fn all_cells(&self) -> impl Iterator<Item = &Cell<'a>> {
        self.cells.iter().chain(&self.prompts)
    }
}

impl<'a> Growth<'a> {
    pub fn of(arm: &'a str, figure: Figure, cells: &[&Cell], heads: Option<usize>) -> Self {
        let measured: Vec<_> =
            cells.iter().filter_map(|cell| Some((cell.length(), figure.of(cell)?))).collect();
        let noise = measured.iter().map(|(_, spread)| spread.noise()).fold(0.0, f64::max);
        let points: Vec<_> =
            measured.iter().map(|(length, spread)| (*length, spread.median as f64)).collect();
        let (class, law) = stats::fit(&points, noise);
        let longest = points.iter().map(|point| point.0).fold(0.0, f64::max);
        let buffers = law.zip(heads).map(|(law, heads)| law.c / (4.0 * heads as f64));
        Self {
            arm,
            figure,
            class,
            law,
            bytes_per_token: law.map(|law| law.b + 2.0 * law.c * longest),
            quadratic_buffers: buffers.filter(|_| class == Class::Quadratic),
        }
    }
}

fn failure(cell: &Cell, all: &[Cell]) -> Option<String> {
    // A server may refuse what would not fit. One that answers nothing at all is set up wrongly.
    let never_answered = || all.iter().all(|other| other.arm != cell.arm || other.samples == 0);
    if matches!(cell.status, Status::Failed | Status::Unattributed | Status::TimedOut)
        || cell.status == Status::Rejected && never_answered()
    {
        return Some(cell.explained());
    }
    let output = cell.output.as_ref().filter(|output| output.result == Likeness::Differs)?;
    let against = output.against.as_deref().unwrap_or("itself");
    Some(format!(
        "The output of {} differs from that of {against}: {}",
        cell.name(),
        output.detail.as_deref().unwrap_or_default()
    ))
}
