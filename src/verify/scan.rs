//! The scan of each arm, and each control, against the oracle.

use std::ops::Range;

use anyhow::Result;

use super::controls::{self, Mistake};
use super::problem::{NORM_EPS, Problem, Recipe, Solution};
use super::{Check, Mark, Section, core_cases, oracle};
use crate::checkpoint::architecture::ScanShape;
use crate::checkpoint::encoding::Dtype;
use crate::checkpoint::stored::Floats;
use crate::engine::{Engine, EngineKind, ScanInput, with_engine};
use crate::model::arm::{Arm, Blocks, Scanner, Strategy};

/// Of the largest true value.
pub const TOLERANCE: f64 = 1e-4;
/// A control counts as caught when its error is this large.
const GLARING: f64 = 100.0 * TOLERANCE;
const CHUNK: usize = 32;

pub const PLAIN: Recipe = Recipe {
    shape: ScanShape {
        heads: 4,
        head_size: 20,
        groups: 1,
        state_size: 12,
        dt_limit: (0.0, f32::INFINITY),
    },
    chunk_size: CHUNK,
    batch: 1,
    carried: CHUNK / 2 + 3,
    tokens: 2 * CHUNK + 5,
    dtype: Dtype::F32,
    raw_dt: (-4.0, -1.0),
    a_log: (-2.0, 0.5),
};

/// The four core cases come first.
pub fn cases() -> Vec<(&'static str, Recipe)> {
    let core = core_cases(CHUNK)
        .map(|case| (case.name, Recipe { carried: case.carried, tokens: case.tokens, ..PLAIN }));
    let grouped = ScanShape { heads: 8, groups: 4, ..PLAIN.shape };
    let long = Recipe {
        shape: ScanShape { groups: 2, ..PLAIN.shape },
        chunk_size: 128,
        carried: 0,
        tokens: 3019,
        ..PLAIN
    };
    let around = [
        ("one token past a chunk", Recipe { carried: 0, tokens: CHUNK + 1, ..PLAIN }),
        ("exactly one chunk", Recipe { carried: 0, tokens: CHUNK, ..PLAIN }),
        ("exact multiples, carried", Recipe { carried: 2 * CHUNK, tokens: 3 * CHUNK, ..PLAIN }),
        ("one token, empty state", Recipe { carried: 0, tokens: 1, ..PLAIN }),
        ("one token, carried state", Recipe { tokens: 1, ..PLAIN }),
        ("a batch of three", Recipe { batch: 3, shape: grouped, ..PLAIN }),
        ("four groups", Recipe { shape: grouped, ..PLAIN }),
        ("slowly decaying heads", Recipe { a_log: (-9.0, -6.0), tokens: 9 * CHUNK + 7, ..PLAIN }),
        ("f16 inputs", Recipe { dtype: Dtype::F16, shape: grouped, ..PLAIN }),
        ("bf16 inputs", Recipe { dtype: Dtype::Bf16, shape: grouped, ..PLAIN }),
        ("dt below 0.001", Recipe { raw_dt: (-12.0, -8.0), ..PLAIN }),
        (
            "dt above time_step_limit",
            Recipe {
                raw_dt: (-5.0, 2.0),
                shape: ScanShape { dt_limit: (0.02, 0.08), ..PLAIN.shape },
                ..PLAIN
            },
        ),
        ("3,019 tokens, slow decay", Recipe { a_log: (-7.0, -3.0), ..long }),
        ("3,019 tokens, fast decay", Recipe { a_log: (0.0, 2.8), raw_dt: (-6.0, 1.0), ..long }),
    ];
    core.into_iter().chain(around).collect()
}

/// Feeds `parts` of the problem to the engine one after another, in `strategy`'s blocks.
pub fn solve<E: Engine>(
    engine: &E,
    problem: &Problem,
    strategy: Strategy,
    parts: &[Range<usize>],
) -> Result<Solution> {
    let (inputs, dtype) = (&problem.inputs, problem.recipe.dtype);
    let (shape, batch, inner) = (inputs.shape, inputs.batch, inputs.shape.inner());
    let vector = |values: &[f32]| engine.load_vector(Floats::new(dtype, values.iter().copied()));
    let (dt_bias, a_log, d) =
        (&vector(&inputs.dt_bias)?, &vector(&inputs.a_log)?, &vector(&inputs.d)?);
    let mut state =
        engine.tensor(vec![0.0; batch * inner * shape.state_size], shape.head_size, Dtype::F32)?;
    let mut outputs = [(); 2].map(|()| vec![0.0; batch * inputs.tokens * inner]);
    for part in parts {
        let spans = |width: usize| {
            (0..batch).map(move |it| {
                (it * inputs.tokens + part.start) * width..(it * inputs.tokens + part.end) * width
            })
        };
        let tensor = |all: &[f32], width| {
            engine.tensor(spans(width).flat_map(|span| all[span].to_vec()).collect(), width, dtype)
        };
        let (xbc, dt) = (tensor(&inputs.xbc, shape.channels())?, tensor(&inputs.dt, shape.heads)?);
        let input = ScanInput { shape, batch, tokens: part.len(), xbc, dt, dt_bias, a_log, d };
        let y = Blocks::new(strategy).scan(engine, input, &mut state)?;
        let plain = engine.to_host(&y)?;
        let normed = engine.gated_norm(
            y,
            tensor(&problem.gate, inner)?,
            &vector(&problem.gain)?,
            shape.groups,
            NORM_EPS,
        )?;
        for (all, values) in outputs.iter_mut().zip([plain, engine.to_host(&normed)?]) {
            spans(inner).flatten().zip(values).for_each(|(index, value)| all[index] = value.into());
        }
    }
    let [y, normed] = outputs;
    Ok(Solution { y, normed, state: engine.to_host(&state)?.into_iter().map(f64::from).collect() })
}

pub fn check(engine: EngineKind) -> Result<Section> {
    let mut section = Section::new(
        "the scan and its gated norm: the larger error of outputs and final state, over the largest true value",
    );
    for (seed, (case, recipe)) in (0..).zip(cases()) {
        let problem = Problem::new(recipe, seed);
        let truth = oracle::solve(&problem);
        // MLX rounds the outputs, though never the state, to the type of the inputs.
        let rounding =
            if engine == EngineKind::Mlx { 4.0 * f64::from(recipe.dtype.epsilon()) } else { 0.0 };
        for arm in Arm::all_on(engine) {
            let strategy = Strategy::new(arm, recipe.chunk_size, Some(3 * recipe.chunk_size / 2));
            let calls = [0..recipe.carried, recipe.carried..problem.inputs.tokens]
                .into_iter()
                .flat_map(|call| {
                    let window = strategy.window_of(call.len());
                    call.clone()
                        .step_by(window)
                        .map(move |first| first..call.end.min(first + window))
                });
            let parts: Vec<_> = calls.collect();
            let found = with_engine!(engine, recipe.dtype, None, engine => solve(&engine, &problem, strategy, &parts))?;
            let (outputs, state) = found.errors_against(&truth);
            let result = if outputs <= TOLERANCE.max(rounding) && state <= TOLERANCE {
                Mark::Right
            } else {
                Mark::Wrong
            };
            section.add(Check {
                state_error: Some(state),
                ..Check::new(case, arm.name(), result, Some(outputs))
            });
        }
        for mistake in Mistake::ALL {
            let (outputs, state) = controls::solve(&problem, Some(mistake)).errors_against(&truth);
            let result = if outputs.max(state) > GLARING { Mark::Caught } else { Mark::Hidden };
            section.add(Check {
                state_error: Some(state),
                ..Check::new(case, mistake.name(), result, Some(outputs))
            });
        }
    }
    judge_controls(&mut section);
    Ok(section)
}

fn judge_controls(section: &mut Section) {
    for mistake in Mistake::ALL {
        let checks: Vec<_> =
            section.checks.iter().filter(|check| check.subject == mistake.name()).collect();
        let caught = |check: &&Check| check.result == Mark::Caught;
        if !checks.iter().any(caught) {
            section.failures.push(format!("the control {} went unnoticed", mistake.name()));
        }
        let known_pattern = checks[0].error() <= Some(TOLERANCE) && checks[1..4].iter().all(caught);
        if mistake == Mistake::WrongAxis && !known_pattern {
            section.failures.push(
                "the control wrong-axis must be hidden in the first case alone of the first four"
                    .into(),
            );
        }
    }
}
