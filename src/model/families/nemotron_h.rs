//! Nemotron-H (<https://arxiv.org/abs/2504.03624>): one sublayer a layer, and no rotary embedding
//! whatever `rope_theta` says.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Described;
use super::parts::attention::AttentionSizes;
use super::parts::mamba::MambaSizes;
use super::parts::{self, MixerSpec, feed_forward, layers};
use crate::model::config::{Config, ensure_divides};
use crate::model::network::{Experts, Mixer, Mlp, Network, Scoring, SsdShape, Sublayer};
use crate::model::spec::{EXPERT, Layout, MatrixSpec, Precision, Role, VectorSpec};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

const KINDS: [(&str, Kind); 10] = [
    ("M", Kind::Mamba),
    ("mamba", Kind::Mamba),
    ("linear_attention", Kind::Mamba),
    ("*", Kind::Attention),
    ("attention", Kind::Attention),
    ("full_attention", Kind::Attention),
    ("-", Kind::Mlp),
    ("mlp", Kind::Mlp),
    ("E", Kind::Experts),
    ("moe", Kind::Experts),
];

pub fn read(config: &Config, _: Layout) -> Result<Described> {
    parts::refuse_biases(config)?;
    parts::require_silu(config, "mamba_hidden_act")?;
    config.require("mlp_hidden_act", &[json!("relu2")], "an MLP activation other than relu2")?;
    let (hidden, vocabulary) = (config.size(&["hidden_size"])?, config.size(&["vocab_size"])?);
    let mamba = MambaSizes {
        shape: SsdShape {
            heads: config.size(&["mamba_num_heads"])?,
            head_size: config.size(&["mamba_head_dim"])?,
            groups: config.size(&["n_groups", "mamba_n_groups"])?,
            state_size: config.size(&["ssm_state_size"])?,
            dt_limit: config.dt_limit(match config.get("time_step_limit") {
                Some(_) => "time_step_limit",
                None => "mamba_dt_limit",
            })?,
        },
        kernel: config.size_or(&["conv_kernel", "mamba_d_conv"], 4)?,
        conv_bias: config.flag_or(&["use_conv_bias", "mamba_conv_bias"], true)?,
    };
    let sublayers =
        layers::required(config, &KINDS)?.into_iter().enumerate().map(|(layer, kind)| {
            let module = format!("backbone.layers.{layer}.mixer");
            let mixer = match kind {
                Kind::Mamba => Mixer::Mamba(mamba.mixer(&module, hidden)?),
                Kind::Attention => Mixer::Attention(
                    AttentionSizes::without_positions(config)?.plain(&module, hidden),
                ),
                Kind::Mlp => Mixer::Mlp(mlp(&module, hidden, config.size(&["intermediate_size"])?)),
                Kind::Experts => experts(config, &module, hidden)?,
            };
            let norm = VectorSpec::gain(&format!("backbone.layers.{layer}.norm"), hidden);
            Ok(Sublayer { layer, norm, mixers: vec![mixer] })
        });
    let eps_keys = ["layer_norm_epsilon", "norm_eps", "rms_norm_eps"];
    let network = Network {
        embedding: MatrixSpec::whole("backbone.embeddings", vocabulary, hidden),
        sublayers: sublayers.collect::<Result<_>>()?,
        norm: VectorSpec::gain("backbone.norm_f", hidden),
        head: parts::head(config.flag_or(&["tie_word_embeddings"], false)?, vocabulary, hidden),
        scalars: parts::scalars(config, &eps_keys, 1e-5, false)?,
    };
    let chunk_size = Some(config.size_or(&["chunk_size", "mamba_chunk_size"], 128)?);
    Ok(Described { network, chunk_size })
}

fn mlp(module: &str, hidden: usize, width: usize) -> Mlp<MatrixSpec> {
    Mlp {
        gate: None,
        up: MatrixSpec::whole(format!("{module}.up_proj"), width, hidden),
        down: MatrixSpec::whole(format!("{module}.down_proj"), hidden, width),
    }
}

fn experts(config: &Config, module: &str, hidden: usize) -> Result<MixerSpec> {
    config.require("n_shared_experts", &[json!(1)], "any number of shared experts but one")?;
    let count = config.size(&["n_routed_experts"])?;
    let (groups, chosen_groups) =
        (config.size_or(&["n_group"], 1)?, config.size_or(&["topk_group"], 1)?);
    ensure_divides(("`n_group`", groups), ("`n_routed_experts`", count))?;
    ensure!(chosen_groups <= groups, "`topk_group` ({chosen_groups}) exceeds `n_group` ({groups})");
    let scoring = Scoring::Sigmoid {
        groups,
        chosen_groups,
        normalize: config.flag_or(&["norm_topk_prob"], true)?,
        scale: config.positive_or(&["routed_scaling_factor"], 1.0)?,
    };
    let latent = config.optional_size(&["moe_latent_size"])?;
    let width = config.size(&["moe_intermediate_size"])?;
    let each = mlp(&format!("{module}.experts.{EXPERT}"), latent.unwrap_or(hidden), width);
    let shared_width = config.size(&["moe_shared_expert_intermediate_size"])?;
    Ok(Mixer::Experts(Experts {
        routing: feed_forward::routing(config, count, count / groups * chosen_groups, scoring)?,
        router: MatrixSpec {
            precision: Precision::Unchanged,
            ..MatrixSpec::whole(format!("{module}.gate"), count, hidden)
        },
        router_bias: Some(VectorSpec::new(
            format!("{module}.gate.e_score_correction_bias"),
            count,
            Role::RouterBias,
        )),
        routed: Mlp {
            gate: None,
            up: each.up.or_at(format!("{module}.switch_mlp.fc1")).for_experts(count),
            down: each.down.or_at(format!("{module}.switch_mlp.fc2")).for_experts(count),
        },
        shared: Some(mlp(&format!("{module}.shared_experts"), hidden, shared_width)),
        shared_gate: None,
        latent: latent.map(|latent| {
            let into = MatrixSpec::whole(format!("{module}.fc1_latent_proj"), latent, hidden);
            (into, MatrixSpec::whole(format!("{module}.fc2_latent_proj"), hidden, latent))
        }),
    }))
}
