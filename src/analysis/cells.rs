//! From samples to cells: a status, and the median of each figure.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::figures::{self, ABOVE, DECODED, Figure, PROCESS_PEAK};
use super::outputs::Agreement;
use super::phases::WorkPeak;
use super::retention::Retention;
use super::stats::{self, Spread};
use super::{rivals, work};
use crate::archive::Archive;
use crate::archive::key::CellKey;
use crate::archive::log::{Method, Run};
use crate::archive::manifest::Manifest;
use crate::archive::plan::ArmPlan;
use crate::archive::protocol::PeakBlock;
use crate::archive::sample::{Measured, Sample, Status};

/// What `above_bytes` is above.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    Weights,
    /// An outside engine may map its weights or load them lazily.
    MemoryAfterLoad,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Markers {
    Attributed,
    Unattributed,
    NotChecked,
}

#[derive(Serialize)]
pub struct Cell<'a> {
    #[serde(flatten)]
    pub key: CellKey,
    pub status: Status,
    pub reason: Option<String>,
    /// How many samples entered the medians.
    pub samples: usize,
    /// The arm's own count of the prompt's tokens.
    pub counted_tokens: Option<usize>,
    pub weights_bytes: Option<u64>,
    pub predicted_bytes: Option<u64>,
    /// By each figure's key.
    #[serde(flatten)]
    figures: BTreeMap<&'static str, Option<Spread>>,
    pub above_basis: Option<Basis>,
    /// The arm that this one is compared with.
    pub baseline: Option<String>,
    /// Of the work's peak, against the baseline's: 0.75 is three quarters less.
    pub reduction: Option<f64>,
    /// Why it is not compared with the baseline, though both were measured.
    pub different_work: Option<String>,
    /// Of a sample that was cut short.
    pub peak_so_far_bytes: Option<u64>,
    pub peak_method: Option<Method>,
    pub peak_is_sampled_sum: bool,
    /// Whether the load's peak hid the work's in every sample, so that the work's figures are bounds.
    pub work_is_hidden: bool,
    pub host_busy: bool,
    pub host_swapped: bool,
    pub peak_block: Option<&'a PeakBlock>,
    pub retention: Option<Retention>,
    /// Whether concurrent requests were worked on together, in every sample.
    pub overlapped: Option<bool>,
    pub output_sha256: Option<&'a str>,
    pub output: Option<Agreement>,
    pub markers: Option<Markers>,
    /// Why each figure of a measured cell is absent, if it is.
    pub absent: BTreeMap<&'static str, &'static str>,

    #[serde(skip)]
    pub arm: &'a ArmPlan,
    /// The indices of its arm, its baseline's arm and its case in the plan.
    #[serde(skip)]
    pub arm_index: usize,
    #[serde(skip)]
    pub baseline_index: Option<usize>,
    #[serde(skip)]
    pub case: usize,
    /// Whether a server that refused requests answered others like them.
    #[serde(skip)]
    pub refused_only_some: bool,
    #[serde(skip)]
    has_estimate: bool,
    /// The tokens that it was asked to decode.
    #[serde(skip)]
    pub generate: usize,
    /// The samples that entered the medians.
    #[serde(skip)]
    pub good: Vec<&'a Sample>,
}

impl Basis {
    pub fn words(self) -> &'static str {
        if self == Self::Weights { "above the weights" } else { "above load" }
    }
}

/// Every cell, case by case, with the arms in the plan's order.
pub fn of(archive: &Archive) -> Vec<Cell<'_>> {
    let manifest = &archive.manifest;
    let mut samples: HashMap<&CellKey, Vec<&Sample>> = HashMap::new();
    for sample in &archive.samples {
        samples.entry(&sample.slot.cell).or_default().push(sample);
    }
    let mut all = Vec::new();
    for (case_index, case) in manifest.plan.cases().iter().enumerate() {
        if !manifest.holds_case(case_index) {
            continue;
        }
        let mut row = Vec::new();
        for (arm_index, arm) in manifest.plan.arms.iter().enumerate() {
            let own = samples.get(&arm.cell(case)).cloned().unwrap_or_default();
            row.push(Cell::new(manifest, case_index, arm_index, own));
        }
        rivals::compare_row(archive, &mut row);
        all.append(&mut row);
    }
    all
}

impl<'a> Cell<'a> {
    fn new(
        manifest: &'a Manifest,
        case_index: usize,
        arm_index: usize,
        all: Vec<&'a Sample>,
    ) -> Self {
        let (case, arm) = (manifest.plan.cases()[case_index], &manifest.plan.arms[arm_index]);
        let worst = all.iter().copied().min_by_key(|sample| sample.status);
        let mut status = worst.map_or(Status::Pending, |sample| sample.status);
        if all.len() < case.reps {
            status = status.min(Status::Pending);
        }
        let good: Vec<_> =
            all.iter().copied().filter(|sample| sample.status == Status::Ok).collect();
        let first = good.first().map(|sample| &sample.measured);
        let spread = |figure: &Figure| Spread::of(values(&good, arm, figure), figure.unit);
        let runs = || all.iter().filter_map(|sample| sample.run.as_ref());
        let builtin = arm.loads_only_weights();
        let stored_weights = manifest.shape().map(|shape| shape.weights_bytes).filter(|_| builtin);
        let admission = worst.and_then(|sample| sample.predicted_bytes);
        let estimate = manifest.arms[arm_index].estimated_bytes.get(case_index).copied();
        let overlaps = runs().filter_map(|run| run.serving.as_ref()?.overlapped);
        let mut cell = Self {
            key: arm.cell(&case),
            status,
            reason: match status {
                Status::Pending => {
                    Some(format!("{} of {} repetitions have run", all.len(), case.reps))
                }
                _ => worst.and_then(|sample| sample.reason.clone()),
            },
            samples: good.len(),
            counted_tokens: first.and_then(|it| it.counted_tokens),
            weights_bytes: first.and_then(|it| it.weights_bytes).or(stored_weights),
            predicted_bytes: if status == Status::NotAdmitted {
                admission
            } else {
                estimate.or(admission)
            },
            figures: figures::ALL.iter().map(|figure| (figure.key, spread(figure))).collect(),
            above_basis: spread(&ABOVE)
                .map(|_| if builtin { Basis::Weights } else { Basis::MemoryAfterLoad }),
            baseline: None,
            reduction: None,
            different_work: None,
            peak_so_far_bytes: worst
                .filter(|it| it.status != Status::Ok)
                .and_then(|it| it.measured.process_peak_bytes),
            peak_method: good.first().and_then(|sample| sample.run.as_ref()?.method),
            peak_is_sampled_sum: runs().any(|run| run.summed),
            work_is_hidden: !good.is_empty() && good.iter().all(|sample| is_hidden(sample, arm)),
            host_busy: runs().any(|run| run.host_load.busy()),
            host_swapped: runs().any(|run| run.host_load.swapped),
            peak_block: first.and_then(|it| it.peak_block.as_ref()),
            retention: spread(&PROCESS_PEAK)
                .and_then(|peak| Retention::of(&good, peak.median, manifest.budget_bytes)),
            overlapped: overlaps.reduce(|a, b| a && b),
            output_sha256: first.and_then(|it| it.output_sha256.as_deref()),
            output: None,
            markers: markers(arm, &all),
            absent: BTreeMap::new(),
            arm,
            arm_index,
            baseline_index: None,
            case: case_index,
            refused_only_some: runs()
                .any(|run| run.serving.as_ref().is_some_and(|it| it.completed() > 0)),
            has_estimate: estimate.is_some(),
            generate: arm.generate(&case),
            good,
        };
        if cell.samples > 0 {
            cell.explain_absences();
        }
        cell
    }

    fn explain_absences(&mut self) {
        for figure in &figures::ALL {
            let reason = figure.absent.filter(|_| self.figure(figure).is_none());
            self.absent.extend(reason.map(|reason| (figure.key, reason)));
        }
        if self.weights_bytes.is_none() {
            self.absent.insert("weights_bytes", "the arm does not report it");
        }
        if self.output_sha256.is_none() {
            self.absent.insert("output_sha256", "the arm printed no output");
        }
    }

    pub fn figure(&self, figure: &Figure) -> Option<Spread> {
        self.figures.get(figure.key).copied().flatten()
    }

    /// Its median, marked if that is only a bound.
    pub fn show(&self, figure: &Figure) -> Option<String> {
        let bound = if figure.is_of_the_work && self.work_is_hidden { "at most " } else { "" };
        Some(format!("{bound}{}", self.figure(figure)?.show()))
    }

    /// The samples that give its median.
    pub fn values(&self, figure: &Figure) -> Vec<f64> {
        values(&self.good, self.arm, figure)
    }

    /// The fewest and the most tokens that a server's replies decoded, if they did different work.
    pub fn uneven_replies(&self) -> Option<(usize, usize)> {
        let counts =
            || self.runs().filter_map(|run| run.serving.as_ref()).flat_map(|it| &it.decoded_tokens);
        let (fewest, most) = (counts().map(|it| it.0).min()?, counts().map(|it| it.0).max()?);
        work::decoded_otherwise(fewest, most).then_some((fewest, most))
    }

    /// The cell's status, with its reason, as a sentence.
    pub fn explained(&self) -> String {
        let verb = match self.status {
            Status::Failed | Status::TimedOut => "",
            _ => "is ",
        };
        format!(
            "{} {verb}{}: {}",
            self.key,
            self.status.words(),
            self.reason.as_deref().unwrap_or_default()
        )
    }

    /// Where the cell stands on an axis of tokens.
    pub fn length(&self) -> f64 {
        self.counted_tokens.filter(|&count| count > 0).unwrap_or(self.key.tokens) as f64
    }

    pub fn first(&self) -> Option<&'a Measured> {
        self.good.first().map(|sample| &sample.measured)
    }

    pub fn decoded(&self) -> Option<usize> {
        self.figure(&DECODED).map(|decoded| decoded.median as usize)
    }

    /// What the driver saw of the samples that entered the medians.
    pub fn runs(&self) -> impl Iterator<Item = &'a Run> {
        self.good.iter().filter_map(|sample| sample.run.as_ref())
    }

    /// A dry run's prediction, and how far above the measured peak it is.
    pub fn prediction_error(&self) -> Option<(u64, f64)> {
        let predicted = self.predicted_bytes.filter(|_| self.has_estimate)?;
        Some((predicted, predicted as f64 - self.figure(&PROCESS_PEAK)?.median))
    }

    pub fn uses_a_gpu(&self) -> bool {
        self.figure(&figures::DEVICE_PEAK).is_some() || self.runs().any(|run| run.device.is_some())
    }

    /// The median time from the end of the load, or from the start, to the end of a sample.
    pub fn working_seconds(&self) -> f64 {
        let load = |run: &Run| run.ready.as_ref().and_then(|ready| ready.seconds).unwrap_or(0.0);
        stats::median(self.runs().map(|run| run.wall_seconds - load(run))).unwrap_or(f64::INFINITY)
    }
}

fn is_hidden(sample: &Sample, arm: &ArmPlan) -> bool {
    WorkPeak::of(sample, arm).is_some_and(|peak| peak.is_hidden)
}

/// A bound counts only where no sample gave the figure itself.
fn values(samples: &[&Sample], arm: &ArmPlan, figure: &Figure) -> Vec<f64> {
    let (bounds, exact): (Vec<&Sample>, Vec<_>) =
        samples.iter().partition(|sample| figure.is_of_the_work && is_hidden(sample, arm));
    let counted = if exact.is_empty() { bounds } else { exact };
    counted.iter().filter_map(|sample| (figure.read)(sample, arm)).collect()
}

fn markers(arm: &ArmPlan, samples: &[&Sample]) -> Option<Markers> {
    let has = |status| samples.iter().any(|sample| sample.status == status);
    let checked = arm.has_marker_rules();
    if has(Status::Unattributed) {
        return Some(Markers::Unattributed);
    }
    has(Status::Ok).then_some(if checked { Markers::Attributed } else { Markers::NotChecked })
}
