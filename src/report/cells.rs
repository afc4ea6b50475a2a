//! From samples to cells: medians, and how each arm's output compares with the others'.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::outputs::{self, Agreement, Likeness};
use super::stats::Spread;
use crate::archive::Archive;
use crate::archive::plan::{ArmPlan, Case, cell_name};
use crate::archive::sample::{Measured, Sample, Status};
use crate::model::PeakBlock;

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
    pub arm: &'a str,
    pub tokens: usize,
    pub prompt: Option<&'a str>,
    pub status: Status,
    pub reason: Option<String>,
    /// How many samples entered the medians.
    pub samples: usize,
    /// The arm's own count of the prompt's tokens.
    pub counted_tokens: Option<usize>,
    pub weights_bytes: Option<u64>,
    pub predicted_bytes: Option<u64>,
    pub process_peak_bytes: Option<Spread<u64>>,
    pub allocator_peak_bytes: Option<Spread<u64>>,
    pub prefill_seconds: Option<Spread<f64>>,
    pub above_bytes: Option<Spread<u64>>,
    pub above_basis: Option<Basis>,
    /// Of the process peak, against the first arm's: 0.75 is three quarters less.
    pub reduction: Option<f64>,
    /// Of a sample that was cut short.
    pub peak_so_far_bytes: Option<u64>,
    pub peak_is_sampled_sum: bool,
    pub host_busy: bool,
    pub host_swapped: bool,
    pub peak_block: Option<&'a PeakBlock>,
    pub output_sha256: Option<&'a str>,
    pub output: Option<Agreement>,
    pub markers: Option<Markers>,
    /// Why each figure of a measured cell is absent, if it is.
    pub absent: BTreeMap<&'static str, &'static str>,
    /// The samples that entered the medians.
    #[serde(skip)]
    pub good: Vec<&'a Sample>,
}

impl<'a> Cell<'a> {
    pub fn name(&self) -> String {
        cell_name(self.arm, self.tokens, self.prompt)
    }

    /// The cell's status, with its reason, as a sentence.
    pub fn explained(&self) -> String {
        let reason = self.reason.as_deref().unwrap_or_default();
        format!("{} is {}: {reason}", self.name(), self.status.name())
    }

    /// Where the cell stands on an axis of tokens.
    pub fn length(&self) -> f64 {
        self.counted_tokens.filter(|&count| count > 0).unwrap_or(self.tokens) as f64
    }

    pub fn first(&self) -> Option<&'a Measured> {
        self.good.first().map(|sample| &sample.measured)
    }

    pub fn median_bytes(&self, figure: impl Fn(&Measured) -> Option<u64>) -> Option<u64> {
        Spread::of_bytes(self.good.iter().filter_map(|sample| figure(&sample.measured)))
            .map(|it| it.median)
    }

    fn new(
        arm: &'a ArmPlan,
        case: &Case<'a>,
        samples: &[&'a Sample],
        weights: Option<u64>,
        estimate: Option<u64>,
    ) -> Self {
        let worst = samples.iter().min_by_key(|sample| sample.status);
        let unfinished = (samples.len() < case.reps).then_some(Status::Pending);
        let status = worst
            .map(|sample| sample.status)
            .into_iter()
            .chain(unfinished)
            .min()
            .unwrap_or(Status::Pending);
        let good: Vec<_> =
            samples.iter().copied().filter(|sample| sample.status == Status::Ok).collect();
        let (first, builtin) =
            (good.first().map(|sample| &sample.measured), arm.builtin().is_some());
        let bytes = |figure: &dyn Fn(&Measured) -> Option<u64>| {
            Spread::of_bytes(good.iter().filter_map(|it| figure(&it.measured)))
        };
        let floor = |it: &Measured| if builtin { it.weights_bytes } else { it.loaded_bytes() };
        let above_bytes = bytes(&|it| Some(it.process_peak_bytes?.saturating_sub(floor(it)?)));
        let runs = || samples.iter().filter_map(|sample| sample.run.as_ref());
        let admission = worst.and_then(|sample| sample.predicted_bytes);
        let checked = builtin || !arm.require.is_empty() || !arm.forbid.is_empty();
        let mut cell = Self {
            arm: &arm.name,
            tokens: case.tokens,
            prompt: case.prompt,
            status,
            reason: match status {
                Status::Pending => {
                    Some(format!("{} of {} repetitions have run", samples.len(), case.reps))
                }
                _ => worst.and_then(|sample| sample.reason.clone()),
            },
            samples: good.len(),
            counted_tokens: first.and_then(|it| it.counted_tokens),
            weights_bytes: first.and_then(|it| it.weights_bytes).or(weights.filter(|_| builtin)),
            predicted_bytes: if status == Status::NotAdmitted {
                admission
            } else {
                estimate.or(admission)
            },
            process_peak_bytes: bytes(&|it| it.process_peak_bytes),
            allocator_peak_bytes: bytes(&|it| it.allocator_peak_bytes),
            prefill_seconds: Spread::of(good.iter().filter_map(|it| it.measured.prefill_seconds)),
            above_bytes,
            above_basis: above_bytes
                .map(|_| if builtin { Basis::Weights } else { Basis::MemoryAfterLoad }),
            reduction: None,
            peak_so_far_bytes: worst
                .filter(|it| it.status != Status::Ok)
                .and_then(|it| it.measured.process_peak_bytes),
            peak_is_sampled_sum: runs().any(|run| run.summed),
            host_busy: runs().any(|run| run.host_load.busy()),
            host_swapped: runs().any(|run| run.host_load.swapped),
            peak_block: first.and_then(|it| it.peak_block.as_ref()),
            output_sha256: first.and_then(|it| it.output_sha256.as_deref()),
            output: None,
            markers: match samples.iter().any(|sample| sample.status == Status::Unattributed) {
                true => Some(Markers::Unattributed),
                false => {
                    first.map(|_| if checked { Markers::Attributed } else { Markers::NotChecked })
                }
            },
            absent: BTreeMap::new(),
            good,
        };
        cell.explain_absences();
        cell
    }

    fn explain_absences(&mut self) {
        let unreported = "the arm does not report it";
        let figures = [
            ("allocator_peak_bytes", self.allocator_peak_bytes.is_none(), unreported),
            ("prefill_seconds", self.prefill_seconds.is_none(), unreported),
            ("weights_bytes", self.weights_bytes.is_none(), unreported),
            (
                "above_bytes",
                self.above_bytes.is_none(),
                "the arm does not report its memory after load",
            ),
            ("output_sha256", self.output_sha256.is_none(), "the arm printed no output"),
        ];
        let absent = figures.into_iter().filter(|(_, absent, _)| *absent && self.samples > 0);
        self.absent = absent.map(|(name, _, reason)| (name, reason)).collect();
    }
}

/// Every cell, case by case, with the arms in the plan's order.
pub fn of(archive: &Archive) -> Vec<Cell<'_>> {
    let manifest = &archive.manifest;
    let mut samples: HashMap<_, Vec<_>> = HashMap::new();
    for sample in &archive.samples {
        samples
            .entry((sample.slot.arm.as_str(), sample.slot.tokens, sample.slot.prompt.as_deref()))
            .or_default()
            .push(sample);
    }
    let (weights, mut all) = (manifest.shape().map(|shape| shape.weights_bytes), Vec::new());
    for (index, case) in manifest.plan.cases().iter().enumerate() {
        let cells = manifest.plan.arms.iter().zip(&manifest.arms).map(|(arm, facts)| {
            let own = samples
                .get(&(arm.name.as_str(), case.tokens, case.prompt))
                .map_or(&[][..], Vec::as_slice);
            Cell::new(arm, case, own, weights, facts.estimated_bytes.get(index).copied())
        });
        let mut cells: Vec<_> = cells.collect();
        for arm in 0..cells.len() {
            cells[arm].output = agreement(archive, &cells, arm);
            let peaks = cells[0]
                .process_peak_bytes
                .zip(cells[arm].process_peak_bytes)
                .filter(|(first, _)| arm > 0 && first.median > 0);
            cells[arm].reduction =
                peaks.map(|(first, own)| 1.0 - own.median as f64 / first.median as f64);
        }
        all.append(&mut cells);
    }
    all
}

/// Holds a cell's repetitions against each other, then the cell against the first comparable arm.
fn agreement(archive: &Archive, cells: &[Cell], index: usize) -> Option<Agreement> {
    let (arms, cell, own) = (&archive.manifest.plan.arms, &cells[index], cells[index].first()?);
    let not_compared = |why: &str| Some(Agreement::new(Likeness::NotCompared, Some(why.into())));
    if !arms[index].compare_output {
        return not_compared("the plan says that its output may differ");
    }
    // Only our own engines promise the same bits every time.
    let exact = arms[index].builtin().is_some();
    for sample in cell.good.iter().filter(|it| {
        (&it.measured.output_sha256, &it.measured.logits_sha256)
            != (&own.output_sha256, &own.logits_sha256)
    }) {
        let found = compare_archived((archive, own), (archive, &sample.measured));
        if exact || found.result == Likeness::Differs {
            let how = found.detail.unwrap_or("the logits are not the same bits".into());
            return Some(Agreement::new(
                Likeness::Differs,
                Some(format!("repetition {} differs from the first: {how}", sample.slot.rep)),
            ));
        }
    }
    if own.output_kind.is_none() {
        return not_compared("it printed no output");
    }
    let rivals = || {
        cells
            .iter()
            .zip(arms)
            .filter(|(_, arm)| arm.compare_output)
            .filter_map(|(cell, _)| Some((cell.arm, cell.first()?)))
    };
    let mut alike = rivals().filter(|(_, other)| other.output_kind == own.output_kind);
    let (name, reference) = alike.next()?;
    if name != cell.arm {
        return Some(Agreement {
            against: Some(name.into()),
            ..compare_archived((archive, reference), (archive, own))
        });
    }
    match (alike.next(), rivals().count()) {
        (Some(_), _) => Some(Agreement::new(Likeness::Reference, None)),
        (None, 1) => not_compared("no other arm gave an output to compare"),
        (None, _) => not_compared("no other arm hashes the same kind of output"),
    }
}

/// Compares two samples, with the logits that their archives hold.
pub fn compare_archived(
    reference: (&Archive, &Measured),
    other: (&Archive, &Measured),
) -> Agreement {
    let logits = [reference, other]
        .map(|(archive, it)| it.logits_sha256.as_ref().map(|hash| archive.logits(hash)));
    match &logits {
        [Some(Some(first)), Some(Some(second))] => {
            outputs::compare(reference.1, other.1, Some((first, second)))
        }
        [Some(_), Some(_)] => Agreement::new(
            Likeness::Differs,
            Some("the archived logits are missing or changed".into()),
        ),
        _ => outputs::compare(reference.1, other.1, None),
    }
}
