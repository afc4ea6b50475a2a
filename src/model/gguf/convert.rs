//! One of `verify`'s own models as a GGUF in f32, laid out as llama.cpp's converter would.
//!
//! Those models have no multipliers, no rotary scaling and no sigmoid routing, so none is written.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::writer::{Setting, Writer};
use crate::model::Checkpoint;
use crate::model::config::Config;
use crate::model::encoding::{Dtype, Encoding};
use crate::model::network::{Attention, Delta, DeltaShape, Experts, Mamba, Mixer, Mlp};
use crate::model::stored::{StoredMatrix, StoredVector};
use crate::model::synth::Weights;

/// By our name for the family: llama.cpp's, and its name for the norm before the feed-forward block.
const ARCHITECTURES: [(&str, &str, &str); 11] = [
    ("nemotron_h", "nemotron_h", ""),
    ("mamba2", "mamba2", ""),
    ("granitemoehybrid", "granitehybrid", "ffn_norm.weight"),
    ("bamba", "granitehybrid", "ffn_norm.weight"),
    ("falcon_h1", "falcon-h1", "ffn_norm"),
    ("qwen3_5", "qwen35", "post_attention_norm.weight"),
    ("qwen3_5_moe", "qwen35moe", "post_attention_norm.weight"),
    ("qwen3_next", "qwen3next", "post_attention_norm.weight"),
    ("llama", "llama", "ffn_norm.weight"),
    ("qwen3", "qwen3", "ffn_norm.weight"),
    ("qwen3_moe", "qwen3moe", "ffn_norm.weight"),
];
/// The numbers of the kinds of token.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;

/// The rows of a matrix, or of all its experts.
type Rows = Vec<Vec<f32>>;

struct Converter {
    writer: Writer,
    architecture: &'static str,
    layer: usize,
    /// For each layer. A 0 tells llama.cpp that the layer has no such block.
    kv_heads: Vec<usize>,
    widths: Vec<usize>,
}

/// Whether `verify` made the model.
pub fn takes(config: &Config) -> bool {
    Weights::of(config).is_ok_and(|it| it != Weights::Usual)
}

pub fn write(checkpoint: &Checkpoint, path: &Path) -> Result<()> {
    let (described, network) = (&checkpoint.architecture, &checkpoint.tensors);
    let known = ARCHITECTURES.iter().find(|it| it.0 == described.family);
    let (&(_, architecture, second_norm), layers) =
        (known.context("llama.cpp lacks this family")?, described.layers());
    let (kv_heads, widths) = (vec![0; layers], vec![0; layers]);
    let mut to =
        Converter { writer: Writer::default(), architecture, layer: usize::MAX, kv_heads, widths };
    to.describe(checkpoint);
    let head = [("token_embd", Some(&network.embedding)), ("output", network.head.as_ref())];
    for (name, matrix) in head.into_iter().filter_map(|(name, it)| Some((name, it?))) {
        to.writer.add(
            format!("{name}.weight"),
            &[matrix.rows, matrix.cols],
            &rows(matrix)?.concat(),
        );
    }
    to.writer.add("output_norm.weight".into(), &[network.norm.len], &values(&network.norm)?);
    for sublayer in &network.sublayers {
        let norm = if sublayer.layer == to.layer { second_norm } else { "attn_norm.weight" };
        to.layer = sublayer.layer;
        to.add(norm, &[sublayer.norm.len], &values(&sublayer.norm)?);
        for mixer in &sublayer.mixers {
            match mixer {
                Mixer::Mamba(mamba) => to.mamba(mamba)?,
                Mixer::Delta(delta) => to.delta(delta)?,
                Mixer::Attention(attention) => to.attention(attention)?,
                Mixer::Mlp(mlp) => to.mlp(mlp, "")?,
                Mixer::Experts(experts) => to.experts(experts)?,
            }
        }
    }
    let mut kv_heads = to.kv_heads.clone();
    if architecture.starts_with("qwen") {
        kv_heads.fill(to.kv_heads[layers - 1]);
        to.set(
            "full_attention_interval",
            1 + to.kv_heads.iter().take_while(|it| **it == 0).count(),
        );
    }
    to.set("attention.head_count_kv", kv_heads);
    to.set("feed_forward_length", to.widths.clone());
    Ok(std::fs::write(path, to.writer.finish())?)
}

fn rows(matrix: &StoredMatrix) -> Result<Rows> {
    let (Encoding::Dense(Dtype::F32), 1.0) = (matrix.encoding, matrix.multiplier) else {
        bail!("only plain weights in f32 are converted to a GGUF");
    };
    let mut values = vec![0.0; matrix.experts * matrix.rows * matrix.cols];
    for (expert, part) in values.chunks_mut(matrix.rows * matrix.cols).enumerate() {
        matrix.read_rows(expert, 0, 0..matrix.rows, bytemuck::cast_slice_mut::<f32, u8>(part))?;
    }
    Ok(values.chunks(matrix.cols).map(Into::into).collect())
}

fn values(vector: &StoredVector) -> Result<Vec<f32>> {
    Ok(vector.read()?.widen())
}

/// One of `count` runs from each of `a` and `b` in turn.
fn interleaved(a: &Rows, b: &Rows, count: usize) -> Rows {
    a.chunks(a.len() / count)
        .zip(b.chunks(b.len() / count))
        .flat_map(|(a, b)| [a, b].concat())
        .collect()
}

impl Converter {
    fn set(&mut self, key: &str, value: impl Setting) {
        self.writer.set(&format!("{}.{key}", self.architecture), value);
    }

    fn add(&mut self, name: &str, shape: &[usize], values: &[f32]) {
        self.writer.add(format!("blk.{}.{name}", self.layer), shape, values);
    }

    fn matrix(&mut self, name: &str, rows: &Rows) {
        self.add(&format!("{name}.weight"), &[rows.len(), rows[0].len()], &rows.concat());
    }

    /// The tokenizer only has to print each id, since prompts come as ids.
    fn describe(&mut self, Checkpoint { architecture, tensors, .. }: &Checkpoint) {
        let ids = || 0..architecture.vocabulary();
        let text = |id| {
            ["<unk>", "<s>", "</s>", "\n"]
                .get(id)
                .map_or(format!("▁w{id}"), |it: &&str| (*it).into())
        };
        self.writer.set("general.architecture", self.architecture.to_owned());
        self.writer.set("general.name", "synthetic weights".to_owned());
        self.writer.set("tokenizer.ggml.model", "llama".to_owned());
        self.writer.set("tokenizer.ggml.tokens", ids().map(text).collect::<Vec<_>>());
        self.writer.set(
            "tokenizer.ggml.token_type",
            ids().map(|id| if id < 3 { CONTROL } else { NORMAL }).collect::<Vec<_>>(),
        );
        self.set("context_length", architecture.context.unwrap_or(1 << 20));
        self.set("block_count", architecture.layers());
        self.set("embedding_length", tensors.embedding.cols);
        self.set("attention.head_count", 0_usize);
        self.set("attention.layer_norm_rms_epsilon", tensors.scalars.norm_eps);
    }

    fn describe_scan(&mut self, [heads, head_size, groups, state_size, kernel]: [usize; 5]) {
        self.set("ssm.time_step_rank", heads);
        if self.architecture == "mamba2" {
            // Build 9222 sizes `ssm_in` by this.
            self.set("attention.head_count", heads);
        }
        self.set("ssm.inner_size", heads * head_size);
        self.set("ssm.group_count", groups);
        self.set("ssm.state_size", state_size);
        self.set("ssm.conv_kernel", kernel);
    }

    fn mamba(&mut self, mamba: &Mamba<StoredMatrix, StoredVector>) -> Result<()> {
        let (shape, heads) = (mamba.shape, mamba.shape.heads);
        ensure!(
            shape.dt_limit == (0.0, f32::INFINITY),
            "a GGUF has no setting for the limits on dt"
        );
        self.describe_scan([heads, shape.head_size, shape.groups, shape.state_size, mamba.kernel]);
        self.matrix("ssm_in", &[rows(&mamba.z)?, rows(&mamba.xbc)?, rows(&mamba.dt)?].concat());
        self.matrix("ssm_out", &rows(&mamba.out)?);
        self.add("ssm_conv1d.weight", &[shape.channels(), mamba.kernel], &values(&mamba.conv)?);
        self.add("ssm_dt.bias", &[heads], &values(&mamba.dt_bias)?);
        self.add(
            "ssm_a",
            &[heads, 1],
            &values(&mamba.a_log)?.iter().map(|it| -it.exp()).collect::<Vec<_>>(),
        );
        self.add("ssm_d", &[heads, 1], &values(&mamba.d)?);
        if let Some(bias) = &mamba.conv_bias {
            self.add("ssm_conv1d.bias", &[bias.len], &values(bias)?);
        }
        if let Some(norm) = &mamba.norm {
            self.add("ssm_norm.weight", &[shape.groups, norm.len / shape.groups], &values(norm)?);
        }
        Ok(())
    }

    fn delta(&mut self, delta: &Delta<StoredMatrix, StoredVector>) -> Result<()> {
        let shape @ DeltaShape { key_heads, value_heads, key_size, value_size } = delta.shape;
        self.describe_scan([value_heads, value_size, key_heads, key_size, delta.kernel]);
        // For Qwen3.5, llama.cpp tiles the key heads, so the value heads are stored in that order.
        let is_next = self.architecture == "qwen3next";
        let head = |at: usize| {
            if is_next { at } else { at % key_heads * (value_heads / key_heads) + at / key_heads }
        };
        let reordered = |values: &[f32]| -> Vec<f32> {
            let size = values.len() / value_heads;
            (0..value_heads).flat_map(|at| &values[head(at) * size..][..size]).copied().collect()
        };
        let by_rows = |rows: &[Vec<f32>]| -> Rows {
            reordered(&rows.concat()).chunks(rows[0].len()).map(Into::into).collect()
        };
        let (qkv, conv, keys) = (rows(&delta.qkv)?, values(&delta.conv)?, 2 * shape.keys());
        self.matrix("attn_qkv", &[&qkv[..keys], &by_rows(&qkv[keys..])].concat());
        self.matrix("attn_gate", &by_rows(&rows(&delta.z)?));
        self.matrix("ssm_out", &rows(&delta.out)?.iter().map(|it| reordered(it)).collect());
        let (beta, alpha) = (by_rows(&rows(&delta.beta)?), by_rows(&rows(&delta.dt)?));
        if is_next {
            self.matrix("ssm_ba", &interleaved(&beta, &alpha, key_heads));
        } else {
            self.matrix("ssm_beta", &beta);
            self.matrix("ssm_alpha", &alpha);
        }
        let (of_keys, of_values) = conv.split_at(keys * delta.kernel);
        self.add(
            "ssm_conv1d.weight",
            &[shape.channels(), delta.kernel],
            &[of_keys, &reordered(of_values)].concat(),
        );
        self.add("ssm_dt.bias", &[value_heads], &reordered(&values(&delta.dt_bias)?));
        self.add(
            "ssm_a",
            &[value_heads],
            &reordered(&values(&delta.a_log)?).iter().map(|it| -it.exp()).collect::<Vec<_>>(),
        );
        self.add("ssm_norm.weight", &[value_size], &values(&delta.norm)?);
        Ok(())
    }

    fn attention(&mut self, attention: &Attention<StoredMatrix, StoredVector>) -> Result<()> {
        let (shape, pairs) =
            (attention.shape, attention.rotary.as_ref().map_or(0, |it| it.frequencies.len()));
        self.kv_heads[self.layer] = shape.kv_heads;
        self.set("attention.head_count", shape.heads);
        self.set("attention.key_length", shape.head_size);
        self.set("attention.value_length", shape.head_size);
        self.set("attention.scale", shape.scale);
        self.set("rope.scaling.finetuned", pairs > 0);
        if pairs > 0 {
            self.set("rope.dimension_count", 2 * pairs);
            self.set(
                "rope.dimension_sections",
                [pairs + 2, pairs + 1, pairs, 0].map(|it| it as i32 / 3).to_vec(),
            );
        }
        // These architectures rotate neighbouring channels together.
        let is_paired = ["llama", "granitehybrid"].contains(&self.architecture);
        let paired = |rows: Rows| -> Rows {
            let source =
                |at: usize| if is_paired && at < 2 * pairs { at / 2 + at % 2 * pairs } else { at };
            rows.chunks(shape.head_size)
                .flat_map(|head| (0..head.len()).map(|at| head[source(at)].clone()))
                .collect()
        };
        let mut queries = paired(rows(&attention.q)?);
        if let Some(gate) = &attention.gate {
            queries = interleaved(&queries, &rows(gate)?, shape.heads);
        }
        self.matrix("attn_q", &queries);
        self.matrix("attn_k", &paired(rows(&attention.k)?));
        self.matrix("attn_v", &rows(&attention.v)?);
        self.matrix("attn_output", &rows(&attention.out)?);
        for (name, norm) in [("q", &attention.q_norm), ("k", &attention.k_norm)] {
            if let Some(norm) = norm {
                self.add(&format!("attn_{name}_norm.weight"), &[norm.len], &values(norm)?);
            }
        }
        Ok(())
    }

    fn mlp(&mut self, mlp: &Mlp<StoredMatrix>, suffix: &str) -> Result<()> {
        self.widths[self.layer] = mlp.up.rows;
        let matrices =
            [("gate", mlp.gate.as_ref()), ("up", Some(&mlp.up)), ("down", Some(&mlp.down))];
        for (name, matrix) in matrices.into_iter().filter_map(|(name, it)| Some((name, it?))) {
            let shape = [matrix.experts, matrix.rows, matrix.cols];
            self.add(&format!("ffn_{name}{suffix}.weight"), &shape, &rows(matrix)?.concat());
        }
        Ok(())
    }

    fn experts(&mut self, experts: &Experts<StoredMatrix, StoredVector>) -> Result<()> {
        self.set("expert_count", experts.routing.experts);
        self.set("expert_used_count", experts.routing.chosen);
        self.set("expert_feed_forward_length", experts.routed.up.rows);
        self.matrix("ffn_gate_inp", &rows(&experts.router)?);
        self.mlp(&experts.routed, "_exps")?;
        if let (Some(shared), Some(gate)) = (&experts.shared, &experts.shared_gate) {
            self.set("expert_shared_feed_forward_length", shared.up.rows);
            self.mlp(shared, "_shexp")?;
            self.matrix("ffn_gate_inp_shexp", &rows(gate)?);
        }
        Ok(())
    }
}
