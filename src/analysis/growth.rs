//! How each arm's memory grows with the prompt, by measurement and by its ledger.

use serde::Serialize;

use super::cells::{Basis, Cell};
use super::figures::{self, ABOVE, ALLOCATOR_PEAK, Figure, LOADED, WORK_PEAK};
use crate::analysis::classify::Series;
use crate::archive::builtin::Scores;
use crate::archive::key::Parameters;
use crate::archive::manifest::Manifest;
use crate::archive::plan::{ArmPlan, Class};
use crate::archive::sample::Status;
use crate::util::law::{LEAST_NOISE, Law, Point};

/// A ledger decides a class only if each measured point is this close to it, or within the noise.
const CLOSE_ENOUGH: f64 = 0.15;

#[derive(Serialize)]
pub struct Growth<'a> {
    pub arm: &'a str,
    pub parameters: &'a Parameters,
    pub figure: &'static str,
    pub class: Class,
    pub law: Option<Law>,
    /// The shortest and the longest length that it rests on. It says nothing of others.
    pub between_tokens: Option<[usize; 2]>,
    /// The law's slope at the longest measured length.
    pub bytes_per_token: Option<f64>,
    /// c, in f32 buffers of [heads, L, L].
    pub quadratic_buffers: Option<f64>,
    /// Whether the KV cache is all that grows.
    pub flat_but_for_kv_cache: bool,
    /// Where the class is not settled, the lengths that would settle it.
    pub further_lengths: Vec<usize>,
    pub predicted: Option<Prediction>,
    #[serde(skip)]
    pub arm_index: usize,
    #[serde(skip)]
    pub figure_label: &'static str,
}

/// The law that an arm's dry runs give, over all the planned lengths.
#[derive(Clone, Copy, Serialize)]
pub struct Prediction {
    pub class: Class,
    pub law: Law,
    /// The furthest that a measured point is from its prediction.
    pub largest_error_bytes: Option<f64>,
    /// The same for its rise from the shortest length, as a share of the predicted rise.
    pub growth_error: Option<f64>,
}

/// The memory above load has a law of its own only where the load changes with the length.
pub const ABOVE_LOAD: Figure =
    Figure { label: "peak above load", growth: Some("above_load"), ..ABOVE };

/// One for each arm and each figure that it has.
pub fn all<'a>(manifest: &'a Manifest, cells: &[Cell]) -> Vec<Growth<'a>> {
    let (mut laws, mut above_load) = (Vec::new(), Vec::new());
    let mut with_laws: Vec<_> =
        figures::ALL.iter().filter(|figure| figure.growth.is_some()).collect();
    with_laws.sort_by_key(|figure| figure.key != WORK_PEAK.key);
    for arm_index in 0..manifest.plan.arms.len() {
        let own: Vec<_> = cells.iter().filter(|cell| cell.arm_index == arm_index).collect();
        for figure in &with_laws {
            if figure.key == WORK_PEAK.key || own.iter().any(|cell| cell.figure(figure).is_some()) {
                laws.push(Growth::of(manifest, arm_index, figure, &own));
            }
        }
        let loads: Vec<_> = own.iter().filter_map(|cell| cell.figure(&LOADED)).collect();
        let load_varies = loads
            .iter()
            .any(|a| loads.iter().any(|b| a.median - b.median > a.noise().max(b.noise())));
        if load_varies && own.iter().any(|cell| cell.above_basis == Some(Basis::MemoryAfterLoad)) {
            above_load.push(Growth::of(manifest, arm_index, &ABOVE_LOAD, &own));
        }
    }
    laws.append(&mut above_load);
    laws
}

impl<'a> Growth<'a> {
    pub fn of(manifest: &'a Manifest, arm_index: usize, figure: &Figure, cells: &[&Cell]) -> Self {
        let arm = &manifest.plan.arms[arm_index];
        let is_exact = |cell: &&&Cell| !(figure.is_of_the_work && cell.work_is_hidden);
        let measured: Vec<_> = cells
            .iter()
            .filter(is_exact)
            .filter_map(|cell| Some((*cell, cell.figure(figure)?)))
            .collect();
        let noise = measured.iter().map(|(_, spread)| spread.noise()).fold(0.0, f64::max);
        let points: Vec<_> =
            measured.iter().map(|(cell, spread)| (cell.length(), spread.median)).collect();
        let longest = points.iter().map(|point| point.0).fold(0.0, f64::max);
        let series = Series { points: &points, noise, floor: floor(figure, cells) };
        let predicted = Prediction::of(manifest, arm_index, figure, cells);
        let is_followed = |it: &Prediction| {
            let miss = |error: f64| error * (it.law.at(longest) - it.law.at(points[0].0));
            it.growth_error.is_some_and(|error| error <= CLOSE_ENOUGH || miss(error) <= noise)
        };
        let followed = predicted.filter(is_followed);
        let (class, law) = series.settled(followed.map(|it| it.class));

        let is_flat_beyond_kv_cache = || {
            let ledgers = &manifest.arms[arm_index].ledgers;
            let beyond_kv_cache: Vec<_> = measured
                .iter()
                .filter_map(|(cell, spread)| {
                    let kv_cache = ledgers.get(cell.case)?.kv_cache_bytes as f64;
                    Some((cell.length(), spread.median - kv_cache))
                })
                .collect();
            Series { points: &beyond_kv_cache, noise, floor: 0.0 }.apparent().0 == Class::Flat
        };
        // A load that changes with the length has made the cache, so what grows above it is not that.
        let counts_the_cache = figure.growth != ABOVE_LOAD.growth;
        let buffers =
            law.zip(square_heads(manifest, arm)).map(|(law, heads)| law.c / (4.0 * heads as f64));
        Self {
            arm: &arm.name,
            parameters: &arm.parameters,
            figure: figure.growth.unwrap_or_default(),
            class,
            law,
            between_tokens: law.map(|_| [points[0].0 as usize, longest as usize]),
            bytes_per_token: law.map(|law| law.b + 2.0 * law.c * longest),
            quadratic_buffers: buffers.filter(|_| class == Class::Quadratic),
            flat_but_for_kv_cache: counts_the_cache
                && class == Class::Linear
                && is_flat_beyond_kv_cache(),
            further_lengths: match class {
                Class::TooFewPoints => further_lengths(&series, cells),
                _ => Vec::new(),
            },
            predicted,
            arm_index,
            figure_label: figure.label,
        }
    }

    /// `linear`, `flat but for the KV cache`, `quadratic (predicted)` or the like.
    pub fn words(&self) -> String {
        match (self.class, self.predicted) {
            _ if self.flat_but_for_kv_cache => "flat but for the KV cache".into(),
            (Class::TooFewPoints, Some(predicted)) => {
                format!("{} (predicted)", predicted.class.words())
            }
            (class, _) => class.words().into(),
        }
    }
}

impl Prediction {
    fn of(manifest: &Manifest, arm_index: usize, figure: &Figure, cells: &[&Cell]) -> Option<Self> {
        let facts = &manifest.arms[arm_index];
        let estimate = |case: usize| match figure.key {
            key if key == WORK_PEAK.key => Some(*facts.estimated_bytes.get(case)? as f64),
            key if key == ALLOCATOR_PEAK.key => {
                Some(facts.ledgers.get(case)?.allocator_bytes as f64)
            }
            _ => None,
        };
        let lengths = manifest.plan.tokens.iter().enumerate();
        let points: Vec<Point> =
            lengths.filter_map(|(case, &tokens)| Some((tokens as f64, estimate(case)?))).collect();
        let weights = manifest.shape().map_or(0.0, |shape| shape.weights_bytes as f64);
        let (class, law) =
            Series { points: &points, noise: LEAST_NOISE, floor: weights }.settled(None);

        let pairs: Vec<_> = cells
            .iter()
            .filter_map(|cell| Some((estimate(cell.case)?, cell.figure(figure)?.median)))
            .collect();
        let errors = pairs.iter().map(|(predicted, measured)| (predicted - measured).abs());
        let growth_error = pairs.first().zip(pairs.last()).and_then(|(first, last)| {
            let misses = pairs.iter().map(|pair| ((pair.0 - first.0) - (pair.1 - first.1)).abs());
            Some(
                misses.fold(0.0, f64::max)
                    / Some(last.0 - first.0).filter(|rise| *rise > LEAST_NOISE)?,
            )
        });
        Some(Self { class, law: law?, largest_error_bytes: errors.reduce(f64::max), growth_error })
    }
}

fn floor(figure: &Figure, cells: &[&Cell]) -> f64 {
    if figure.key == ABOVE.key {
        return 0.0;
    }
    let weights = |cell: &&Cell| cell.weights_bytes.map(|bytes| bytes as f64);
    let loaded = |cell: &&Cell| Some(cell.figure(&LOADED)?.min);
    let lowest = |values: &mut dyn Iterator<Item = f64>| values.reduce(f64::min);
    let after_load =
        lowest(&mut cells.iter().filter_map(loaded)).filter(|_| figure.key == WORK_PEAK.key);
    after_load.or(lowest(&mut cells.iter().filter_map(weights))).unwrap_or(0.0)
}

/// The heads of the [heads, L, L] buffer that the arm would hold.
fn square_heads(manifest: &Manifest, arm: &ArmPlan) -> Option<usize> {
    let (shape, strategy) = (manifest.shape()?, arm.strategy());
    let only_scores =
        strategy.is_some_and(|it| it.scores == Some(Scores::Held) && it.chunk_size.is_some());
    let heads = if only_scores || shape.scan_layers == 0 {
        shape.attention_heads
    } else {
        shape.scan_heads
    };
    (heads > 0).then_some(heads)
}

/// Past the longest length or, where a longer one did not fit, below it.
fn further_lengths(series: &Series, cells: &[&Cell]) -> Vec<usize> {
    let unfit = [Status::NotAdmitted, Status::OverBudget];
    let ceiling =
        cells.iter().find(|cell| unfit.contains(&cell.status)).map(|cell| cell.key.tokens);
    let mut lengths = series.further_lengths(cells.first().map_or(8, |cell| cell.key.tokens));
    if let (Some(_), Some(&(longest, _))) = (ceiling, series.points.last()) {
        lengths = [0.3, 0.6, 0.8].map(|share| (longest * share).ceil() as usize).into();
    }
    // The work comes out from behind the load's peak only at a greater length.
    if let (None, Some(last)) = (ceiling, cells.last().filter(|cell| cell.work_is_hidden)) {
        lengths = [2, 3, 4].map(|times| times * last.key.tokens).into();
    }
    lengths.retain(|length| cells.iter().all(|cell| cell.key.tokens != *length));
    lengths.dedup();
    lengths
}
