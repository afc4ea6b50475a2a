//! The workloads of `cargo bench`. They are here because the engines are private, and they are no
//! part of the library's interface.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::json;

use crate::model::ModelRef;
use crate::model::config::Config;
use crate::model::encoding::Dtype;
use crate::model::network::{Attention, Experts, Mixer};
use crate::model::prompt;
use crate::model::source::Need;
use crate::model::{Checkpoint, presets, synth};
use crate::runtime::Model;
use crate::runtime::arm::{ArmKind, Strategy};
use crate::runtime::backend::routing::Routes;
use crate::runtime::backend::{
    AttentionInput, Engine, EngineKind, ScanInput, ScanRule, Scores, with_engine,
};
use crate::runtime::scanner::{BlockScanner, Scanner};

/// Runs a workload once, and returns its seconds and the allocator's peak above its inputs.
pub type Workload<'a> = &'a dyn Fn() -> Result<(f64, u64)>;
/// Gets each workload with its name and its number of tokens.
pub type Visitor<'a> = &'a mut dyn FnMut(&str, usize, Workload);

/// Every workload on every engine in this build.
pub fn for_each(visit: Visitor) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    // One mixer of each kind at full width, with fewer experts and a token vocabulary.
    let cuts = json!({"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "vocab_size": 256, "n_routed_experts": 16});
    let nemotron = cut_down("nemotron-3-nano-30b-a3b", cuts, &scratch.path().join("nemotron"))?;
    let cuts = json!({"layer_types": ["linear_attention"], "num_hidden_layers": 1, "vocab_size": 256, "num_experts": 8});
    let qwen = cut_down("qwen3.5-35b-a3b", cuts, &scratch.path().join("qwen"))?;
    let demo = Checkpoint::open(&ModelRef::default().locate(Need::Runnable)?.folder)?;

    let mlx = cfg!(feature = "mlx").then_some(EngineKind::Mlx);
    for kind in [EngineKind::Cpu].into_iter().chain(mlx) {
        let mut named = |name: &str, tokens, workload: Workload| {
            visit(&format!("{}/{name}/{tokens}", kind.name()), tokens, workload)
        };
        with_engine!(kind, Dtype::F32, None, engine => kernels(&Model::load(engine, &nemotron)?, &mut named))?;
        with_engine!(kind, Dtype::F32, None, engine => delta_scan(&Model::load(engine, &qwen)?, &mut named))?;
        with_engine!(kind, Dtype::F32, None, engine => prefill(&Model::load(engine, &demo)?, &demo, &mut named))?;
    }
    Ok(())
}

/// A preset with some of its keys replaced, written to `folder` as synthetic 4-bit weights.
fn cut_down(preset: &str, cuts: serde_json::Value, folder: &Path) -> Result<Checkpoint> {
    let mut config: Config = presets::config(preset).context("no such preset")?;
    config.edit_text_model(|values| values.extend(cuts.as_object().cloned().unwrap_or_default()));
    synth::write(config.reshaped(None, Some(synth::Packing::new(4, None)))?, 0, folder)?;
    Checkpoint::open(folder)
}

fn measure<E: Engine>(engine: &E, work: impl FnOnce() -> Result<E::Tensor>) -> Result<(f64, u64)> {
    let inputs = engine.allocator()?.active_bytes;
    engine.reset_allocator_peak()?;
    let started = std::time::Instant::now();
    engine.evaluate(&[&work()?])?;
    Ok((started.elapsed().as_secs_f64(), engine.allocator()?.peak_bytes.saturating_sub(inputs)))
}

fn noise(len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

fn input<E: Engine>(engine: &E, rows: usize, cols: usize) -> Result<E::Tensor> {
    engine.tensor(noise(rows * cols), cols, Dtype::F32)
}

/// Lengths and chunk sizes of a scan whose own chunk is `usual`, each with its name and strategy.
fn scan_cases(scan: &str, usual: usize) -> Vec<(String, usize, Strategy)> {
    let mut cases = Vec::new();
    for tokens in [512, 1519] {
        cases.push((
            format!("{scan}/quadratic"),
            tokens,
            Strategy::new(ArmKind::Quadratic, Some(usual), None),
        ));
    }
    for (tokens, size) in
        [(512, usual), (1519, usual / 2), (1519, usual), (1519, 2 * usual), (3019, usual)]
    {
        cases.push((
            format!("{scan}/chunks of {size}"),
            tokens,
            Strategy::new(ArmKind::Chunked, Some(size), None),
        ));
    }
    cases
}

fn kernels<E: Engine>(Model { engine, network }: &Model<E>, visit: Visitor) -> Result<()> {
    let [
        Mixer::Mamba(mamba),
        Mixer::Attention(Attention { shape: heads, .. }),
        Mixer::Experts(Experts { routing, routed, .. }),
    ] = network.mixers().collect::<Vec<_>>()[..]
    else {
        bail!("the benchmark's model has other mixers than it was written with");
    };
    let (shape, hidden) = (mamba.shape, engine.widen(&network.norm)?.len());
    for (name, tokens, strategy) in scan_cases("scan", 128) {
        visit(&name, tokens, &|| {
            let scan = ScanInput {
                batch: 1,
                tokens,
                channels: input(engine, tokens, shape.channels())?,
                dt: input(engine, tokens, shape.heads)?,
                dt_bias: &mamba.dt_bias,
                a_log: &mamba.a_log,
                rule: ScanRule::Ssd { shape, d: &mamba.d },
            };
            let mut state = input(engine, shape.heads * shape.state_size, shape.head_size)?;
            measure(engine, || BlockScanner::new(strategy).scan(engine, scan, &mut state))
        });
    }
    for tokens in [1, 64] {
        let x = input(engine, tokens, hidden)?;
        visit("4-bit product", tokens, &|| measure(engine, || engine.linear(&x, &mamba.z, "gate")));
    }
    for tokens in [512, 1519] {
        visit("attention", tokens, &|| {
            let [q, k, v] = [heads.heads, heads.kv_heads, heads.kv_heads]
                .map(|count| input(engine, tokens, count * heads.head_size));
            let input = AttentionInput { q: q?, k: k?, v: v?, position: 0, scores: Scores::Tiled };
            measure(engine, || Ok(engine.attend(input, &mut engine.kv_cache(*heads, tokens)?)?.y))
        });
    }
    // Each of these sixteen experts then gets as many tokens as one of 128 does from 512.
    let routes = Routes::choose(*routing, 64, &noise(64 * routing.experts), None);
    let x = input(engine, 64, hidden)?;
    visit("experts", 64, &|| measure(engine, || engine.experts(&x, routed, &routes)));
    Ok(())
}

fn delta_scan<E: Engine>(Model { engine, network }: &Model<E>, visit: Visitor) -> Result<()> {
    let Some(Mixer::Delta(delta)) = network.mixers().next() else {
        bail!("the benchmark's model has no gated-delta layer");
    };
    let shape = delta.shape;
    for (name, tokens, strategy) in scan_cases("delta scan", 64) {
        visit(&name, tokens, &|| {
            let scan = ScanInput {
                batch: 1,
                tokens,
                channels: input(engine, tokens, shape.channels())?,
                dt: input(engine, tokens, shape.value_heads)?,
                dt_bias: &delta.dt_bias,
                a_log: &delta.a_log,
                rule: ScanRule::Delta { shape, beta: input(engine, tokens, shape.value_heads)? },
            };
            let mut state = input(engine, shape.value_heads * shape.key_size, shape.value_size)?;
            measure(engine, || BlockScanner::new(strategy).scan(engine, scan, &mut state))
        });
    }
    Ok(())
}

fn prefill<E: Engine>(model: &Model<E>, checkpoint: &Checkpoint, visit: Visitor) -> Result<()> {
    let ids = prompt::seeded(1027, checkpoint.architecture.vocabulary());
    for arm in ArmKind::DEFAULT {
        let strategy = Strategy::new(arm, checkpoint.architecture.chunk_size, None);
        visit(&format!("demo prefill/{}", arm.name()), ids.len(), &|| {
            measure(&model.engine, || {
                model.session(strategy, ids.len())?.feed(&ids, 0, &mut BlockScanner::new(strategy))
            })
        });
    }
    Ok(())
}
