//! The reference for a whole model: the `cpu` engine, with the f64 recurrence in place of its scan.

use std::collections::HashMap;

use anyhow::Result;

use crate::model::Checkpoint;
use crate::model::encoding::Dtype;
use crate::model::network::SsdShape;
use crate::runtime::Model;
use crate::runtime::arm::{ArmKind, Strategy};
use crate::runtime::backend::cpu::Cpu;
use crate::runtime::backend::{Engine, ScanInput, ScanRule};
use crate::runtime::scanner::Scanner;
use crate::verify::scan::Scan;
use crate::verify::scan::mistakes::Mistake;
use crate::verify::scan::reference::{Inputs, Sizes};

/// A mistake to make, and how the engine that may have made it cuts a prompt.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fault {
    pub mistake: Mistake,
    pub chunk: usize,
    pub step: Option<usize>,
}

/// A fault, a prompt and a reply.
type Question = (Option<Fault>, Vec<u32>, Vec<u32>);

pub struct Reference {
    model: Model<Cpu>,
    known: HashMap<Question, Vec<Vec<f32>>>,
}

impl Reference {
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        Ok(Self { model: Model::load(Cpu::new(Dtype::F32)?, checkpoint)?, known: HashMap::new() })
    }

    /// The logits after the `prompt`, and after each token of the `reply`. Without a fault, the prompt is fed whole.
    pub fn logits(
        &mut self,
        prompt: &[u32],
        reply: &[u32],
        fault: Option<Fault>,
    ) -> Result<Vec<Vec<f32>>> {
        let key = (fault, prompt.to_vec(), reply.to_vec());
        if let Some(known) = self.known.get(&key) {
            return Ok(known.clone());
        }
        let whole = Strategy::new(ArmKind::Quadratic, None, None);
        let mut session = self.model.session(whole, prompt.len() + reply.len())?;
        let steps = prompt.chunks(fault.and_then(|it| it.step).unwrap_or(prompt.len()));
        let (earlier, calls) = (steps.len() - 1, steps.chain(reply.chunks(1)));
        let logits = calls.map(|ids| session.logits_after(ids, 0, &mut Recurrence(fault)));
        let logits = logits.collect::<Result<Vec<_>>>()?.split_off(earlier);
        self.known.insert(key, logits.clone());
        Ok(logits)
    }
}

struct Recurrence(Option<Fault>);

impl<E: Engine> Scanner<E> for Recurrence {
    fn scan(
        &mut self,
        engine: &E,
        input: ScanInput<E>,
        state: &mut E::Tensor,
    ) -> Result<E::Tensor> {
        let (scan, sizes, dt_limit, d_or_beta) = match input.rule {
            ScanRule::Ssd { shape, d } => {
                let SsdShape {
                    heads,
                    groups,
                    state_size: key_size,
                    head_size: value_size,
                    dt_limit,
                } = shape;
                (
                    Scan::Ssd,
                    Sizes { heads, groups, key_size, value_size },
                    dt_limit,
                    engine.widen(d)?,
                )
            }
            ScanRule::Delta { shape, beta } => {
                let (heads, groups) = (shape.value_heads, shape.key_heads);
                let sizes =
                    Sizes { heads, groups, key_size: shape.key_size, value_size: shape.value_size };
                (Scan::GatedDelta, sizes, (0.0, f32::INFINITY), engine.to_host(&beta)?)
            }
        };
        let inputs = Inputs {
            scan,
            sizes,
            tokens: input.tokens,
            lengths: vec![input.tokens; input.batch],
            channels: engine.to_host(&input.channels)?,
            dt: engine.to_host(&input.dt)?,
            dt_bias: engine.widen(input.dt_bias)?,
            a_log: engine.widen(input.a_log)?,
            dt_limit,
            d_or_beta,
            state: engine.to_host(state)?,
        };
        let solution =
            self.0.map_or_else(|| inputs.truth(), |it| it.mistake.solve(&inputs, it.chunk));
        let narrow = |values: Vec<f64>, cols| {
            engine.tensor(values.into_iter().map(|it| it as f32).collect(), cols, Dtype::F32)
        };
        *state = narrow(solution.state, sizes.value_size)?;
        narrow(solution.y, sizes.inner())
    }

    fn norm_width(&self, shape: SsdShape) -> usize {
        shape.inner()
            / if self.0.is_some_and(|it| it.mistake == Mistake::WholeNorm) {
                1
            } else {
                shape.groups
            }
    }
}
