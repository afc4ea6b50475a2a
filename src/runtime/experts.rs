//! The mixture of experts.

use anyhow::Result;

use super::Window;
use crate::model::network::Experts;
use crate::runtime::backend::{Engine, Gate};

pub fn forward<E: Engine>(
    window: &Window<E>,
    weights: &Experts<E::Matrix, E::Vector>,
) -> Result<E::Tensor> {
    let (engine, x) = (window.engine, window.input()?);
    let routed = routed(engine, weights, &x)?;
    engine.evaluate(&[&routed])?;
    let Some(shared) = &weights.shared else { return Ok(routed) };
    let mut shared = engine.mlp(x, shared)?;
    if let Some(gate) = &weights.shared_gate {
        shared = window.gate(shared, gate, Gate::Sigmoid)?;
    }
    engine.add(routed, shared, 1.0)
}

fn routed<E: Engine>(
    engine: &E,
    weights: &Experts<E::Matrix, E::Vector>,
    x: &E::Tensor,
) -> Result<E::Tensor> {
    let routes = engine.route(x, &weights.router, weights.router_bias.as_ref(), weights.routing)?;
    let Some((into, back)) = &weights.latent else {
        return engine.experts(x, &weights.routed, &routes);
    };
    let latent = engine.linear(x, into, "latent input")?;
    let routed = engine.experts(&latent, &weights.routed, &routes)?;
    drop(latent);
    engine.linear(&routed, back, "mixer output")
}
