//! Negative controls: a chunked scan in f64 that makes, on request, a mistake that has shipped.

use std::ops::Range;

use super::oracle::gated_norm;
use super::problem::Problem;
use crate::model::network::SsdShape;
use crate::verify::scan::Solution;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mistake {
    /// The sum between chunks runs over the wrong axis (transformers issue 47246).
    WrongAxis,
    /// dt is floored at `time_step_min` and has no upper bound (the same issue).
    DtFloor,
    /// Head h takes group h mod groups (transformers pull request 37533).
    TiledGroups,
    /// The gated norm runs over all channels (transformers pull request 40861).
    WholeNorm,
    /// A carried state decays from the start of its chunk (vllm pull request 23279).
    StalePosition,
}

impl Mistake {
    pub const ALL: [Self; 5] =
        [Self::WrongAxis, Self::DtFloor, Self::TiledGroups, Self::WholeNorm, Self::StalePosition];

    pub fn name(self) -> &'static str {
        match self {
            Self::WrongAxis => "wrong-axis",
            Self::DtFloor => "dt-floor",
            Self::TiledGroups => "tiled-groups",
            Self::WholeNorm => "whole-norm",
            Self::StalePosition => "stale-position",
        }
    }
}

/// One head of one sequence.
struct Head<'a> {
    problem: &'a Problem,
    mistake: Option<Mistake>,
    first_row: usize,
    head: usize,
}

pub fn solve(problem: &Problem, mistake: Option<Mistake>) -> Solution {
    let (inputs, shape, carried) = (&problem.inputs, problem.inputs.shape, problem.feeding.carried);
    let mut y = vec![0.0; inputs.batch * inputs.tokens * shape.inner()];
    let states = (0..inputs.batch * shape.heads).flat_map(|index| {
        let head = Head {
            problem,
            mistake,
            first_row: index / shape.heads * inputs.tokens,
            head: index % shape.heads,
        };
        let state = head.scan(0..carried, vec![0.0; shape.state_size * shape.head_size], &mut y);
        head.scan(carried..inputs.tokens, state, &mut y)
    });
    let state = states.collect();
    let groups = if mistake == Some(Mistake::WholeNorm) { 1 } else { shape.groups };
    Solution { normed: gated_norm(problem, &y, groups), y, state }
}

impl Head<'_> {
    fn dt(&self, t: usize) -> f64 {
        let inputs = &self.problem.inputs;
        let raw = f64::from(inputs.dt[(self.first_row + t) * inputs.shape.heads + self.head])
            + f64::from(inputs.dt_bias[self.head]);
        let (low, high) = if self.mistake == Some(Mistake::DtFloor) {
            (0.001, f32::INFINITY)
        } else {
            inputs.shape.dt_limit
        };
        raw.exp().ln_1p().clamp(low.into(), high.into())
    }

    fn decay(&self, tokens: Range<usize>) -> f64 {
        (-tokens.map(|t| self.dt(t)).sum::<f64>()
            * f64::from(self.problem.inputs.a_log[self.head]).exp())
        .exp()
    }

    /// x, B and C.
    fn token(&self, t: usize) -> [&[f32]; 3] {
        let shape @ SsdShape { heads, head_size, groups, state_size, .. } =
            self.problem.inputs.shape;
        let row = &self.problem.inputs.xbc[(self.first_row + t) * shape.channels()..];
        let group = if self.mistake == Some(Mistake::TiledGroups) {
            self.head % groups
        } else {
            self.head * groups / heads
        };
        let [b, c] = [group, groups + group]
            .map(|index| &row[shape.inner() + index * state_size..][..state_size]);
        [&row[self.head * head_size..][..head_size], b, c]
    }

    /// Adds `weight` · S·C to the output of token `t`.
    fn read_out(&self, t: usize, state: &[f64], weight: f64, y: &mut [f64]) {
        let (shape, [_, _, c]) = (self.problem.inputs.shape, self.token(t));
        let y = &mut y[(self.first_row + t) * shape.inner() + self.head * shape.head_size..];
        for (row, &c) in state.chunks(shape.head_size).zip(c) {
            y.iter_mut().zip(row).for_each(|(y, entry)| *y += weight * entry * f64::from(c));
        }
    }

    /// Adds a chunk's outputs from an empty state, and returns the state that it leaves.
    fn alone(&self, chunk: Range<usize>, y: &mut [f64]) -> Vec<f64> {
        let (shape, d) = (self.problem.inputs.shape, f64::from(self.problem.inputs.d[self.head]));
        let mut state = vec![0.0; shape.state_size * shape.head_size];
        for t in chunk {
            let ([x, b, _], dt, decay) = (self.token(t), self.dt(t), self.decay(t..t + 1));
            for (row, &b) in state.chunks_mut(shape.head_size).zip(b) {
                row.iter_mut().zip(x).for_each(|(entry, &x)| {
                    *entry = decay * *entry + dt * f64::from(x) * f64::from(b)
                });
            }
            self.read_out(t, &state, 1.0, y);
            let skip =
                y[(self.first_row + t) * shape.inner() + self.head * shape.head_size..].iter_mut();
            skip.zip(x).for_each(|(y, &x)| *y += d * f64::from(x));
        }
        state
    }

    fn scan(&self, tokens: Range<usize>, mut initial: Vec<f64>, y: &mut [f64]) -> Vec<f64> {
        let size = self.problem.feeding.chunk_size;
        if self.mistake == Some(Mistake::StalePosition) {
            let too_much = self.decay(tokens.start - tokens.start % size..tokens.start);
            initial.iter_mut().for_each(|entry| *entry *= too_much);
        }
        let chunks: Vec<_> =
            tokens.clone().step_by(size).map(|first| first..tokens.end.min(first + size)).collect();
        let own: Vec<_> = [initial]
            .into_iter()
            .chain(chunks.iter().map(|chunk| self.alone(chunk.clone(), y)))
            .collect();
        let decays: Vec<_> = chunks.iter().map(|chunk| self.decay(chunk.clone())).collect();
        // The state at boundary t is the sum over s of between(t, s) · own[s].
        let between = |t: usize, s: usize| decays[s..t].iter().product::<f64>();
        let at_boundary = |t: usize| -> Vec<f64> {
            if self.mistake == Some(Mistake::WrongAxis) {
                let column: f64 = (t..own.len()).map(|later| between(later, t)).sum();
                return own[t].iter().map(|entry| entry * column).collect();
            }
            let weights: Vec<_> = (0..=t).map(|s| between(t, s)).collect();
            (0..own[0].len())
                .map(|entry| {
                    weights.iter().zip(&own).map(|(weight, own)| weight * own[entry]).sum()
                })
                .collect()
        };
        for (index, chunk) in chunks.iter().enumerate() {
            let entering = at_boundary(index);
            chunk
                .clone()
                .for_each(|t| self.read_out(t, &entering, self.decay(chunk.start..t + 1), y));
        }
        at_boundary(chunks.len())
    }
}
