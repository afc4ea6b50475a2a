//! Qwen3-Next.

use anyhow::Result;

use super::Described;
use super::parts::delta::{self, Projections};
use super::parts::feed_forward::Mixture;
use crate::model::config::Config;
use crate::model::network::DeltaShape;
use crate::model::spec::{Layout, MatrixSpec, Runs};

pub fn read(config: &Config, layout: Layout) -> Result<Described> {
    let normalize = config.flag_or(&["norm_topk_prob"], true)?;
    let mixture = Mixture { normalize, has_shared_expert: true, fused: false };
    delta::read_hybrid(config, layout, projections, |layer, module, hidden| {
        mixture.or_dense(config, layer, module, hidden)
    })
}

/// Both tensors are laid out by key head. For each, `in_proj_qkvz` holds its q and k, then the v
/// and the z of its value heads, and `in_proj_ba` holds their b and then their a.
fn projections(module: &str, shape: DeltaShape, hidden: usize) -> Projections {
    let DeltaShape { key_heads, value_heads, key_size, value_size } = shape;
    let served = value_heads / key_heads;
    let values = served * value_size;
    let by_key_head = |name: &str, period: usize, parts: &[(usize, usize)]| {
        let runs = parts.iter().map(|&(first, len)| Runs { first, len, period, count: key_heads });
        MatrixSpec::part(format!("{module}.{name}"), period * key_heads, runs.collect(), hidden)
    };
    let qkvz = |parts| by_key_head("in_proj_qkvz", 2 * (key_size + values), parts);
    let ba = |first| by_key_head("in_proj_ba", 2 * served, &[(first, served)]);
    let (q, k, v) = ((0, key_size), (key_size, key_size), (2 * key_size, values));
    let (qkv, z) = ([q, k, v], [(2 * key_size + values, values)]);
    Projections { qkv: qkvz(&qkv), z: qkvz(&z), beta: ba(0), dt: ba(served) }
}
