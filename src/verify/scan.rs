//! The scan of each arm, and each control, against the oracle. SSD and gated delta are checked
//! alike.

use std::ops::Range;

use anyhow::Result;
use fastrand::Rng;

use super::{Check, Mark, Section};
use crate::model::encoding::Dtype;
use crate::runtime::arm::{ArmKind, Strategy};
use crate::runtime::backend::{Engine, EngineKind, with_engine};

/// Of the largest true value.
pub const TOLERANCE: f64 = 1e-4;
/// A control counts as caught when its error is this large.
const GLARING: f64 = 100.0 * TOLERANCE;
pub const CHUNK: usize = 32;
pub const NORM_EPS: f32 = 1e-5;

/// How a problem's tokens are fed, and how fast its state decays.
#[derive(Clone, Copy, Debug)]
pub struct Feeding {
    pub chunk_size: usize,
    pub batch: usize,
    /// The tokens that go through first, to leave a state.
    pub carried: usize,
    /// The tokens after those.
    pub tokens: usize,
    pub dtype: Dtype,
    /// The ranges of dt before its softplus, and of log(-A).
    pub raw_dt: (f32, f32),
    pub a_log: (f32, f32),
}

pub const PLAIN: Feeding = Feeding {
    chunk_size: CHUNK,
    batch: 1,
    carried: CHUNK / 2 + 3,
    tokens: 2 * CHUNK + 5,
    dtype: Dtype::F32,
    raw_dt: (-4.0, -1.0),
    a_log: (-2.0, 0.5),
};
pub const LONG: Feeding = Feeding { chunk_size: 128, carried: 0, tokens: 3019, ..PLAIN };

/// Seeded inputs of one kind of scan and its gated norm.
pub trait ScanProblem: Sized {
    const NAME: &str;

    /// The four core cases come first.
    fn cases() -> Vec<(&'static str, Self)>;
    fn feeding(&self) -> Feeding;
    /// By a recurrence in f64.
    fn truth(&self) -> Solution;
    /// With each known mistake made, under the mistake's name.
    fn controls(&self) -> Vec<(&'static str, Solution)>;
    /// The rows and columns of the state.
    fn state_size(&self) -> (usize, usize);
    /// Scans `tokens` of every sequence. Returns the outputs before and after the gated norm.
    fn run<E: Engine>(
        &self,
        engine: &E,
        strategy: Strategy,
        tokens: &Range<usize>,
        state: &mut E::Tensor,
    ) -> Result<[Vec<f32>; 2]>;
}

pub struct Solution {
    pub y: Vec<f64>,
    /// `y` after the gated norm.
    pub normed: Vec<f64>,
    /// [batch, heads, state or key size, head or value size]
    pub state: Vec<f64>,
}

impl Feeding {
    /// The cases that any scan must pass: the four core ones, then those around a chunk's edge.
    pub fn shared_cases() -> Vec<(&'static str, Self)> {
        let core = super::core_cases(CHUNK)
            .map(|case| (case.name, Self { carried: case.carried, tokens: case.tokens, ..PLAIN }));
        let around = [
            ("one token past a chunk", Self { carried: 0, tokens: CHUNK + 1, ..PLAIN }),
            ("exactly one chunk", Self { carried: 0, tokens: CHUNK, ..PLAIN }),
            ("exact multiples, carried", Self { carried: 2 * CHUNK, tokens: 3 * CHUNK, ..PLAIN }),
            ("one token, empty state", Self { carried: 0, tokens: 1, ..PLAIN }),
            ("one token, carried state", Self { tokens: 1, ..PLAIN }),
        ];
        core.into_iter().chain(around).collect()
    }

    /// Of each sequence.
    pub fn length(&self) -> usize {
        self.carried + self.tokens
    }

    /// Uniform values that `dtype` holds exactly.
    pub fn noise(&self, rng: &mut Rng, len: usize, (low, high): (f32, f32)) -> Vec<f32> {
        self.dtype.decode(&self.dtype.encode((0..len).map(|_| low + (high - low) * rng.f32())))
    }

    /// `tokens` of every sequence, out of a [batch, length, width] array.
    pub fn part<E: Engine>(
        &self,
        engine: &E,
        all: &[f32],
        tokens: &Range<usize>,
    ) -> Result<E::Tensor> {
        let width = all.len() / (self.batch * self.length());
        let sequences = all.chunks(self.length() * width);
        let values = sequences.flat_map(|it| &it[tokens.start * width..tokens.end * width]);
        engine.tensor(values.copied().collect(), width, self.dtype)
    }
}

impl Solution {
    /// The largest errors of the outputs and of the state, each over its largest true value.
    pub fn errors_against(&self, truth: &Self) -> (f64, f64) {
        let error = |found: &[f64], truth: &[f64]| {
            let differences = found.iter().zip(truth).map(|(a, b)| (a - b).abs());
            let largest = differences
                .map(|it| if it.is_nan() { f64::INFINITY } else { it })
                .fold(0.0, f64::max);
            let scale = truth.iter().fold(0.0, |most, value| value.abs().max(most));
            if found.len() == truth.len() { largest / scale } else { f64::INFINITY }
        };
        (
            error(&self.y, &truth.y).max(error(&self.normed, &truth.normed)),
            error(&self.state, &truth.state),
        )
    }
}

/// Feeds `parts` of the problem to the engine one after another, in `strategy`'s blocks.
pub fn solve<E: Engine>(
    engine: &E,
    problem: &impl ScanProblem,
    strategy: Strategy,
    parts: &[Range<usize>],
) -> Result<Solution> {
    let ((rows, cols), batch) = (problem.state_size(), problem.feeding().batch);
    let mut state = engine.tensor(vec![0.0; rows * cols], cols, Dtype::F32)?;
    let mut outputs = [vec![Vec::new(); batch], vec![Vec::new(); batch]];
    for part in parts {
        for (sequences, values) in
            outputs.iter_mut().zip(problem.run(engine, strategy, part, &mut state)?)
        {
            for (sequence, values) in sequences.iter_mut().zip(values.chunks(values.len() / batch))
            {
                sequence.extend(values.iter().copied().map(f64::from));
            }
        }
    }
    let [y, normed] = outputs.map(|sequences| sequences.concat());
    Ok(Solution { y, normed, state: engine.to_host(&state)?.into_iter().map(f64::from).collect() })
}

pub fn check<P: ScanProblem>(engine: EngineKind) -> Result<Section> {
    let mut section = Section::new(&format!(
        "the {} scan and its gated norm: the larger error of outputs and final state, over the largest true value",
        P::NAME
    ));
    let mut controls = Vec::new();
    for (case, problem) in P::cases() {
        let (feeding, truth) = (problem.feeding(), problem.truth());
        let mut add = |subject, found: Solution, mark: &dyn Fn(f64, f64) -> Mark| {
            let (outputs, state) = found.errors_against(&truth);
            let check = Check::new(case, subject, mark(outputs, state), Some(outputs));
            section.add(Check { state_error: Some(state), ..check });
        };
        // MLX rounds the outputs, though never the state, to the type of the inputs.
        let rounding =
            if engine == EngineKind::Mlx { 4.0 * f64::from(feeding.dtype.epsilon()) } else { 0.0 };
        for arm in ArmKind::all_on(engine) {
            let strategy =
                Strategy::new(arm, Some(feeding.chunk_size), Some(3 * feeding.chunk_size / 2));
            let parts = windows(strategy, feeding);
            let found = with_engine!(engine, feeding.dtype, None, engine => solve(&engine, &problem, strategy, &parts))?;
            add(arm.name(), found, &|outputs, state| {
                let right = outputs <= TOLERANCE.max(rounding) && state <= TOLERANCE;
                if right { Mark::Right } else { Mark::Wrong }
            });
        }
        for (name, found) in problem.controls() {
            add(name, found, &|outputs, state| {
                if outputs.max(state) > GLARING { Mark::Caught } else { Mark::Hidden }
            });
            if !controls.contains(&name) {
                controls.push(name);
            }
        }
    }
    for name in controls {
        if !section.checks_of(name).any(|check| check.result == Mark::Caught) {
            section.failures.push(format!("the control {name} went unnoticed"));
        }
    }
    Ok(section)
}

/// The carried tokens and then the others, each cut into `strategy`'s windows.
fn windows(strategy: Strategy, feeding: Feeding) -> Vec<Range<usize>> {
    let mut windows = Vec::new();
    for call in [0..feeding.carried, feeding.carried..feeding.length()] {
        let length = strategy.window_of(call.len());
        windows
            .extend(call.clone().step_by(length).map(|first| first..call.end.min(first + length)));
    }
    windows
}
