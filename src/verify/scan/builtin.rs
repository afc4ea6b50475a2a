//! The built-in arms' scans with their gated norms, and the controls, on the cases that any scan gets.

use std::ops::Range;

use anyhow::Result;
use fastrand::Rng;
use rayon::prelude::*;

use super::cases::{self, Case, Recipe};
use super::mistakes::Mistake;
use super::reference::{Sizes, Solution, sigmoid};
use super::{Scan, blank_check, judge, largest_error};
use crate::model::encoding::Dtype;
use crate::model::network::{DeltaShape, SsdShape};
use crate::model::stored::Floats;
use crate::runtime::arm::{ArmKind, Strategy};
use crate::runtime::backend::{Engine, EngineKind, Gate, ScanInput, ScanRule, with_engine};
use crate::runtime::scanner::{BlockScanner, Scanner};
use crate::verify::{Check, Mark, Section};

pub const DEFAULT_CHUNK: usize = 32;
const NORM_EPS: f32 = 1e-5;
/// A control counts as caught when its error is this many times the limit.
const GLARING: f64 = 10.0;

/// The gate and the gain of the norm that follows a scan.
struct GatedNorm {
    scan: Scan,
    gate: Vec<f32>,
    gain: Vec<f32>,
    /// The channels that are normed together.
    width: usize,
}

pub fn check(scan: Scan, engine: EngineKind, chunk: usize) -> Result<Section> {
    let (mut section, mut cases) =
        (Section::new(scan.title()), cases::cases(scan, &[chunk], Dtype::F32));
    for (name, dtype) in [("f16 inputs", Dtype::F16), ("bf16 inputs", Dtype::Bf16)] {
        let recipe = Recipe { dtype, lengths: vec![2 * chunk + 5], ..Recipe::default() };
        cases.push(recipe.draw(name.into(), scan, 0));
    }
    for case in &cases {
        let norm = GatedNorm::of(case);
        // MLX rounds the outputs, though never the state, to the type of the inputs.
        let limit = if engine == EngineKind::Mlx { case.limit_in_its_type() } else { case.limit };
        for arm in ArmKind::all_on(engine) {
            let strategy = Strategy::new(arm, Some(chunk), Some(3 * chunk / 2));
            let (found, normed) = with_engine!(engine, case.dtype, None, engine => {
                let found = solve(&engine, case, strategy, &[strategy.window_of(case.inputs.tokens)])?;
                norm.run(&engine, case, &found.y).map(|normed| (found, normed))
            })?;
            let mut check = judge(case, arm.name(), &found, [limit, case.limit]);
            let error = largest_error(&normed, &norm.truth(&found.y, norm.width));
            if error > limit {
                check.reason.get_or_insert(format!(
                    "in the gated norm, {}",
                    crate::verify::excess(error, limit)
                ));
                check.result = Mark::Wrong;
            }
            section.checks.push(check);
        }
    }
    for mistake in Mistake::of(scan) {
        let checks: Vec<_> = cases.par_iter().map(|case| control(case, mistake, chunk)).collect();
        // Some mistakes cannot be made in a very short chunk.
        if chunk == DEFAULT_CHUNK && checks.iter().all(|it| it.result == Mark::Hidden) {
            section.problems.push(format!("the control {} went unnoticed", mistake.name()));
        }
        section.checks.extend(checks);
    }
    Ok(section)
}

pub fn control(case: &Case, mistake: Mistake, chunk: usize) -> Check {
    let error = if mistake == Mistake::WholeNorm {
        let (norm, y) = (GatedNorm::of(case), &case.truth.y);
        largest_error(&norm.truth(y, case.inputs.sizes.inner()), &norm.truth(y, norm.width))
    } else {
        mistake.solve(&case.inputs, chunk).error_against(&case.truth)
    };
    let mark = if error > GLARING * case.limit { Mark::Caught } else { Mark::Hidden };
    Check { output_error: Some(error), ..blank_check(case, &mistake.name(), mark) }
}

/// Feeds the case in windows of these lengths, over and over. The built-in arms know no padding, so
/// rows of unequal lengths go one at a time.
pub fn solve<E: Engine>(
    engine: &E,
    case: &Case,
    strategy: Strategy,
    windows: &[usize],
) -> Result<Solution> {
    let (inputs, sizes) = (&case.inputs, case.inputs.sizes);
    let (mut solution, mut first_row) =
        (Solution { y: vec![0.0; case.truth.y.len()], state: Vec::new() }, 0);
    for lengths in inputs.lengths.chunk_by(|a, b| a == b) {
        let (rows, row_state) =
            (first_row..first_row + lengths.len(), sizes.heads * sizes.head_state());
        let prior = inputs.state[rows.start * row_state..rows.end * row_state].to_vec();
        let (mut state, mut fed) = (engine.tensor(prior, sizes.value_size, Dtype::F32)?, 0);
        for window in windows.iter().cycle() {
            let tokens = fed..lengths[0].min(fed + window);
            let y = scan_window(engine, case, strategy, &rows, &tokens, &mut state)?;
            for (row, y) in rows.clone().zip(y.chunks(y.len() / rows.len())) {
                let place = &mut solution.y[(row * inputs.tokens + fed) * sizes.inner()..];
                place.iter_mut().zip(y).for_each(|(place, &y)| *place = y.into());
            }
            fed = tokens.end;
            if fed == lengths[0] {
                break;
            }
        }
        solution.state.extend(engine.to_host(&state)?.into_iter().map(f64::from));
        first_row = rows.end;
    }
    Ok(solution)
}

fn scan_window<E: Engine>(
    engine: &E,
    case: &Case,
    strategy: Strategy,
    rows: &Range<usize>,
    tokens: &Range<usize>,
    state: &mut E::Tensor,
) -> Result<Vec<f32>> {
    let (inputs, Sizes { heads, groups, key_size, value_size }) = (&case.inputs, case.inputs.sizes);
    let part = |all: &[f32]| {
        let width = all.len() / (inputs.lengths.len() * inputs.tokens);
        let of_row =
            |row| &all[(row * inputs.tokens + tokens.start) * width..][..tokens.len() * width];
        engine.tensor(rows.clone().flat_map(of_row).copied().collect(), width, case.dtype)
    };
    let vector = |values: &[f32]| engine.vector(Floats::new(case.dtype, values.to_vec()));
    let d;
    let rule = if inputs.scan == Scan::Ssd {
        d = vector(&inputs.d_or_beta)?;
        let shape = SsdShape {
            heads,
            groups,
            head_size: value_size,
            state_size: key_size,
            dt_limit: inputs.dt_limit,
        };
        ScanRule::Ssd { shape, d: &d }
    } else {
        let shape = DeltaShape { key_heads: groups, value_heads: heads, key_size, value_size };
        ScanRule::Delta { shape, beta: part(&inputs.d_or_beta)? }
    };
    let input = ScanInput {
        batch: rows.len(),
        tokens: tokens.len(),
        channels: part(&inputs.channels)?,
        dt: part(&inputs.dt)?,
        dt_bias: &vector(&inputs.dt_bias)?,
        a_log: &vector(&inputs.a_log)?,
        rule,
    };
    engine.to_host(&BlockScanner::new(strategy).scan(engine, input, state)?)
}

impl GatedNorm {
    fn of(case: &Case) -> Self {
        let (scan, sizes, rng) = (case.inputs.scan, case.inputs.sizes, &mut Rng::with_seed(0));
        let [gains, width] = if scan == Scan::Ssd {
            [sizes.inner(), sizes.inner() / sizes.groups]
        } else {
            [sizes.value_size; 2]
        };
        let gate = cases::noise(rng, case.dtype, case.truth.y.len(), (-2.0, 2.0));
        Self { scan, gate, gain: cases::noise(rng, case.dtype, gains, (0.5, 1.5)), width }
    }

    /// Mamba-2 applies the gate before the RMS norm, and gated delta after it.
    fn truth(&self, y: &[f64], width: usize) -> Vec<f64> {
        let gate = |values: &[f64]| -> Vec<f64> {
            values
                .iter()
                .zip(&self.gate)
                .map(|(value, &z)| value * f64::from(z) * sigmoid(z))
                .collect()
        };
        let norm = |values: &[f64]| -> Vec<f64> {
            let normed = values.chunks(width).flat_map(|group| {
                let mean_square = group.iter().map(|it| it * it).sum::<f64>() / width as f64;
                group.iter().map(move |it| it / (mean_square + f64::from(NORM_EPS)).sqrt())
            });
            normed.zip(self.gain.iter().cycle()).map(|(it, &gain)| it * f64::from(gain)).collect()
        };
        if self.scan == Scan::Ssd { norm(&gate(y)) } else { gate(&norm(y)) }
    }

    fn run<E: Engine>(&self, engine: &E, case: &Case, y: &[f64]) -> Result<Vec<f64>> {
        let tensor = |values| engine.tensor(values, case.inputs.sizes.inner(), case.dtype);
        let gain = engine.vector(Floats::new(case.dtype, self.gain.clone()))?;
        let gate = |y| engine.gate(y, tensor(self.gate.clone())?, Gate::Silu);
        let norm = |y| engine.norm_groups(y, &gain, self.width, NORM_EPS);
        let y = tensor(y.iter().map(|&it| it as f32).collect())?;
        let normed = if self.scan == Scan::Ssd { norm(gate(y)?)? } else { gate(norm(y)?)? };
        Ok(engine.to_host(&normed)?.into_iter().map(f64::from).collect())
    }
}
