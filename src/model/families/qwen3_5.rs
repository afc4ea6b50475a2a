//! The text model of Qwen3.5 and 3.6, dense and MoE.

use anyhow::Result;
use serde_json::json;

use super::Described;
use super::parts::delta::{self, Projections};
use super::parts::feed_forward::{self, Mixture};
use crate::model::config::Config;
use crate::model::network::DeltaShape;
use crate::model::spec::{Layout, MatrixSpec};

pub fn read_dense(config: &Config, layout: Layout) -> Result<Described> {
    delta::read_hybrid(config, layout, projections, |_, module, hidden| {
        feed_forward::dense(config, module, hidden)
    })
}

/// As in transformers, the chosen experts' weights add up to 1 whatever `norm_topk_prob` says.
pub fn read_moe(config: &Config, layout: Layout) -> Result<Described> {
    config.require("mlp_only_layers", &[json!([])], "a dense layer in Qwen3.5-MoE")?;
    let mixture = Mixture { normalize: true, has_shared_expert: true, fused: true };
    delta::read_hybrid(config, layout, projections, |_, module, hidden| {
        mixture.experts(config, module, hidden)
    })
}

fn projections(module: &str, shape: DeltaShape, hidden: usize) -> Projections {
    let matrix = |name, rows| MatrixSpec::whole(format!("{module}.in_proj_{name}"), rows, hidden);
    Projections {
        qkv: matrix("qkv", shape.channels()),
        z: matrix("z", shape.inner()),
        dt: matrix("a", shape.value_heads),
        beta: matrix("b", shape.value_heads),
    }
}
