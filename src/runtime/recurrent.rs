//! The mixers that carry a state: Mamba-2 and gated delta.

use anyhow::Result;

use super::Window;
use crate::model::network::{Delta, Mamba};
use crate::runtime::backend::{Engine, Gate, ScanInput, ScanRule};
use crate::trace::ledger::Label;

pub struct MambaLayer<'a, E: Engine> {
    weights: &'a Mamba<E::Matrix, E::Vector>,
    history: E::Tensor,
    state: E::Tensor,
}

pub struct DeltaLayer<'a, E: Engine> {
    weights: &'a Delta<E::Matrix, E::Vector>,
    history: E::Tensor,
    state: E::Tensor,
}

impl<'a, E: Engine> MambaLayer<'a, E> {
    pub fn new(engine: &E, weights: &'a Mamba<E::Matrix, E::Vector>) -> Result<Self> {
        let shape = weights.shape;
        Ok(Self {
            weights,
            history: engine.zeros(Label::HISTORY, weights.kernel - 1, shape.channels())?,
            state: engine.zeros(Label::STATE, shape.heads * shape.state_size, shape.head_size)?,
        })
    }

    pub fn forward(&mut self, window: &mut Window<E>) -> Result<E::Tensor> {
        let (engine, weights, shape) = (window.engine, self.weights, self.weights.shape);
        let x = window.input()?;
        let xbc = engine.linear(&x, &weights.xbc, "x, B and C")?;
        let dt = engine.linear(&x, &weights.dt, "dt")?;
        drop(x);
        let xbc = engine.conv(xbc, &mut self.history, &weights.conv, weights.conv_bias.as_ref())?;
        engine.evaluate(&[&self.history, &xbc, &dt])?;
        let input = ScanInput {
            batch: 1,
            tokens: engine.rows(&dt),
            channels: xbc,
            dt,
            dt_bias: &weights.dt_bias,
            a_log: &weights.a_log,
            rule: ScanRule::Ssd { shape, d: &weights.d },
        };
        let y = window.scanner.scan(engine, input, &mut self.state)?;
        engine.evaluate(&[&y, &self.state])?;

        // The gate is projected only now, so that it is not held during the scan.
        let gate = |y| window.gate(y, &weights.z, Gate::Silu);
        let width = window.scanner.norm_width(shape);
        let norm = |y, gain| engine.norm_groups(y, gain, width, window.norm_eps);
        let y = match &weights.norm {
            Some(gain) if weights.norm_before_gate => gate(norm(y, gain)?)?,
            Some(gain) => norm(gate(y)?, gain)?,
            None => gate(y)?,
        };
        engine.linear(&y, &weights.out, "mixer output")
    }
}

impl<'a, E: Engine> DeltaLayer<'a, E> {
    pub fn new(engine: &E, weights: &'a Delta<E::Matrix, E::Vector>) -> Result<Self> {
        let shape = weights.shape;
        Ok(Self {
            weights,
            history: engine.zeros(Label::HISTORY, weights.kernel - 1, shape.channels())?,
            state: engine.zeros(
                Label::STATE,
                shape.value_heads * shape.key_size,
                shape.value_size,
            )?,
        })
    }

    pub fn forward(&mut self, window: &mut Window<E>) -> Result<E::Tensor> {
        let (engine, weights, shape) = (window.engine, self.weights, self.weights.shape);
        let x = window.input()?;
        let qkv = engine.linear(&x, &weights.qkv, "q, k and v")?;
        let dt = engine.linear(&x, &weights.dt, "dt")?;
        let beta = engine.linear(&x, &weights.beta, "beta")?;
        drop(x);
        let qkv = engine.conv(qkv, &mut self.history, &weights.conv, None)?;
        engine.evaluate(&[&self.history, &qkv, &dt, &beta])?;
        let input = ScanInput {
            batch: 1,
            tokens: engine.rows(&dt),
            channels: qkv,
            dt,
            dt_bias: &weights.dt_bias,
            a_log: &weights.a_log,
            rule: ScanRule::Delta { shape, beta },
        };
        let y = window.scanner.scan(engine, input, &mut self.state)?;
        engine.evaluate(&[&y, &self.state])?;

        let y = engine.norm_groups(y, &weights.norm, shape.value_size, window.norm_eps)?;
        engine.linear(&window.gate(y, &weights.z, Gate::Silu)?, &weights.out, "mixer output")
    }
}
