//! The cases, the oracle and the controls of the gated-delta scan.

pub mod controls;
pub mod oracle;
pub mod problem;

use std::ops::Range;

use anyhow::Result;

use super::Section;
use super::scan::{self, CHUNK, Feeding, LONG, NORM_EPS, PLAIN, ScanProblem, Solution};
use crate::model::encoding::Dtype;
use crate::model::network::DeltaShape;
use crate::model::stored::Floats;
use crate::runtime::arm::Strategy;
use crate::runtime::backend::{Engine, EngineKind, Gate, ScanInput, ScanRule};
use crate::runtime::scanner::{BlockScanner, Scanner};
use controls::Mistake;
use problem::Problem;

const SHAPE: DeltaShape = DeltaShape { key_heads: 2, value_heads: 4, key_size: 12, value_size: 20 };

pub fn check(engine: EngineKind) -> Result<Section> {
    scan::check::<Problem>(engine)
}

impl ScanProblem for Problem {
    const NAME: &str = "gated-delta";

    fn cases() -> Vec<(&'static str, Self)> {
        let unshared = DeltaShape { key_heads: 4, ..SHAPE };
        let slow = Feeding { a_log: (-7.0, -3.0), ..LONG };
        let own = [
            ("a batch of three", SHAPE, Feeding { batch: 3, ..PLAIN }),
            ("a key head for each value head", unshared, PLAIN),
            (
                "slowly decaying heads",
                SHAPE,
                Feeding { a_log: (-9.0, -6.0), tokens: 9 * CHUNK + 7, ..PLAIN },
            ),
            ("f16 inputs", SHAPE, Feeding { dtype: Dtype::F16, ..PLAIN }),
            ("bf16 inputs", SHAPE, Feeding { dtype: Dtype::Bf16, ..PLAIN }),
            (
                "3,019 tokens, fast decay",
                SHAPE,
                Feeding { a_log: (0.0, 2.8), raw_dt: (-6.0, 1.0), ..LONG },
            ),
        ];
        let shared =
            Feeding::shared_cases().into_iter().map(|(name, feeding)| (name, SHAPE, feeding));
        let seeded = (1..).zip(shared.chain(own));
        let mut cases: Vec<_> = seeded
            .map(|(seed, (name, shape, feeding))| (name, Self::new(shape, feeding, seed)))
            .collect();
        cases.push((
            "3,019 tokens, slow decay, keys alike",
            Self::new(SHAPE, slow, 0).with_keys_alike(),
        ));
        cases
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
        (self.feeding.batch * shape.value_heads * shape.key_size, shape.value_size)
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
            channels: feeding.part(engine, &inputs.qkv, tokens)?,
            dt: feeding.part(engine, &inputs.dt, tokens)?,
            dt_bias: &vector(&inputs.dt_bias)?,
            a_log: &vector(&inputs.a_log)?,
            rule: ScanRule::Delta { shape, beta: feeding.part(engine, &inputs.beta, tokens)? },
        };
        let y = BlockScanner::new(strategy).scan(engine, input, state)?;
        let plain = engine.to_host(&y)?;
        let normed = engine.norm_groups(y, &vector(&self.gain)?, shape.value_size, NORM_EPS)?;
        let gated = engine.gate(normed, feeding.part(engine, &self.gate, tokens)?, Gate::Silu)?;
        Ok([plain, engine.to_host(&gated)?])
    }
}
