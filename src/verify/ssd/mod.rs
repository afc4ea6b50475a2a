//! The cases, the oracle and the controls of the SSD scan.

pub mod controls;
pub mod oracle;
pub mod problem;

use std::ops::Range;

use anyhow::Result;

use super::scan::{self, CHUNK, Feeding, LONG, NORM_EPS, PLAIN, ScanProblem, Solution, TOLERANCE};
use super::{Mark, Section};
use crate::model::encoding::Dtype;
use crate::model::network::SsdShape;
use crate::model::stored::Floats;
use crate::runtime::arm::Strategy;
use crate::runtime::backend::{Engine, EngineKind, Gate, ScanInput, ScanRule};
use crate::runtime::scanner::{BlockScanner, Scanner};
use controls::Mistake;
use problem::Problem;

pub const SHAPE: SsdShape =
    SsdShape { heads: 4, head_size: 20, groups: 1, state_size: 12, dt_limit: (0.0, f32::INFINITY) };

pub fn check(engine: EngineKind) -> Result<Section> {
    let mut section = scan::check::<Problem>(engine)?;
    let checks: Vec<_> = section.checks_of(Mistake::WrongAxis.name()).collect();
    let hidden_in_first = checks[0].error() <= Some(TOLERANCE);
    if !hidden_in_first || checks[1..4].iter().any(|check| check.result != Mark::Caught) {
        let failure =
            "the control wrong-axis must be hidden in the first case alone of the first four";
        section.failures.push(failure.into());
    }
    Ok(section)
}

impl ScanProblem for Problem {
    const NAME: &str = "SSD";

    fn cases() -> Vec<(&'static str, Self)> {
        let grouped = SsdShape { heads: 8, groups: 4, ..SHAPE };
        let two_groups = SsdShape { groups: 2, ..SHAPE };
        let limited = SsdShape { dt_limit: (0.02, 0.08), ..SHAPE };
        let own = [
            ("a batch of three", grouped, Feeding { batch: 3, ..PLAIN }),
            ("four groups", grouped, PLAIN),
            (
                "slowly decaying heads",
                SHAPE,
                Feeding { a_log: (-9.0, -6.0), tokens: 9 * CHUNK + 7, ..PLAIN },
            ),
            ("f16 inputs", grouped, Feeding { dtype: Dtype::F16, ..PLAIN }),
            ("bf16 inputs", grouped, Feeding { dtype: Dtype::Bf16, ..PLAIN }),
            ("dt below 0.001", SHAPE, Feeding { raw_dt: (-12.0, -8.0), ..PLAIN }),
            ("dt above time_step_limit", limited, Feeding { raw_dt: (-5.0, 2.0), ..PLAIN }),
            ("3,019 tokens, slow decay", two_groups, Feeding { a_log: (-7.0, -3.0), ..LONG }),
            (
                "3,019 tokens, fast decay",
                two_groups,
                Feeding { a_log: (0.0, 2.8), raw_dt: (-6.0, 1.0), ..LONG },
            ),
        ];
        let shared =
            Feeding::shared_cases().into_iter().map(|(name, feeding)| (name, SHAPE, feeding));
        let seeded = (0..).zip(shared.chain(own));
        seeded
            .map(|(seed, (name, shape, feeding))| (name, Self::new(shape, feeding, seed)))
            .collect()
    }

    fn feeding(&self) -> Feeding {
        self.feeding
    }

    fn truth(&self) -> Solution {
        oracle::solve(self)
    }

    fn controls(&self) -> Vec<(&'static str, Solution)> {
        Mistake::ALL.map(|mistake| (mistake.name(), controls::solve(self, Some(mistake)))).into()
    }

    fn state_size(&self) -> (usize, usize) {
        let shape = self.inputs.shape;
        (self.feeding.batch * shape.heads * shape.state_size, shape.head_size)
    }

    fn run<E: Engine>(
        &self,
        engine: &E,
        strategy: Strategy,
        tokens: &Range<usize>,
        state: &mut E::Tensor,
    ) -> Result<[Vec<f32>; 2]> {
        let (inputs, feeding, shape) = (&self.inputs, self.feeding, self.inputs.shape);
        let vector = |values: &[f32]| engine.vector(Floats::new(feeding.dtype, values.to_vec()));
        let input = ScanInput {
            batch: feeding.batch,
            tokens: tokens.len(),
            channels: feeding.part(engine, &inputs.xbc, tokens)?,
            dt: feeding.part(engine, &inputs.dt, tokens)?,
            dt_bias: &vector(&inputs.dt_bias)?,
            a_log: &vector(&inputs.a_log)?,
            rule: ScanRule::Ssd { shape, d: &vector(&inputs.d)? },
        };
        let y = BlockScanner::new(strategy).scan(engine, input, state)?;
        let plain = engine.to_host(&y)?;
        let gated = engine.gate(y, feeding.part(engine, &self.gate, tokens)?, Gate::Silu)?;
        let width = shape.inner() / shape.groups;
        let normed = engine.norm_groups(gated, &vector(&self.gain)?, width, NORM_EPS)?;
        Ok([plain, engine.to_host(&normed)?])
    }
}
