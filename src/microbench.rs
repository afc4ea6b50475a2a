//! The workloads of `cargo bench`. They are here because the engines are private, and they are no
//! part of the library's interface.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::json;

use crate::checkpoint::architecture::{Attention, Experts, Mixer};
use crate::checkpoint::encoding::Dtype;
use crate::checkpoint::source::{self, DEMO, Need};
use crate::checkpoint::{Checkpoint, presets, synth};
use crate::engine::{Engine, EngineKind, ScanInput, with_engine};
use crate::model::arm::{Arm, Blocks, Scanner, Strategy};
use crate::model::{Model, routing};
use crate::prompt;

/// Runs a workload once, and returns its seconds and the allocator's peak above its inputs.
pub type Workload<'a> = &'a dyn Fn() -> Result<(f64, u64)>;
/// Gets each workload with its name and its number of tokens.
pub type Visitor<'a> = &'a mut dyn FnMut(&str, usize, Workload);

/// Every workload on every engine in this build.
pub fn for_each(visit: Visitor) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let mut config = presets::config("nemotron-3-nano-30b-a3b").context("no such preset")?;
    // One block of each kind at full width, with fewer experts and a token vocabulary.
    let cuts = json!({"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "vocab_size": 256, "n_routed_experts": 16});
    config.values.extend(cuts.as_object().cloned().unwrap_or_default());
    synth::write(config.reshaped(None, Some(4))?, 0, scratch.path())?;
    let wide = Checkpoint::open(scratch.path())?;
    let demo = Checkpoint::open(&source::locate(DEMO, Path::new("."), Need::Runnable)?.folder)?;

    let mlx = cfg!(feature = "mlx").then_some(EngineKind::Mlx);
    for kind in [EngineKind::Cpu].into_iter().chain(mlx) {
        let mut named = |name: &str, tokens, workload: Workload| {
            visit(&format!("{}/{name}/{tokens}", kind.name()), tokens, workload)
        };
        with_engine!(kind, Dtype::F32, None, engine => {
            kernels(&engine, &wide, &mut named).and_then(|()| prefill(Model::load(engine, &demo)?, &demo, &mut named))
        })?;
    }
    Ok(())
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

fn kernels<E: Engine>(engine: &E, checkpoint: &Checkpoint, visit: Visitor) -> Result<()> {
    let network = Model::load_network(engine, checkpoint)?;
    let mixers: Vec<_> = network.blocks.iter().map(|block| &block.mixer).collect();
    let [
        Mixer::Mamba(mamba),
        Mixer::Attention(Attention { shape: heads, .. }),
        Mixer::Experts(Experts { routing, routed, .. }),
    ] = mixers[..]
    else {
        bail!("the benchmark's model has other blocks than it was written with");
    };
    let input = |rows: usize, cols| engine.tensor(noise(rows * cols), cols, Dtype::F32);
    let (shape, hidden) = (mamba.shape, checkpoint.architecture.hidden());

    for (tokens, chunk_size) in [
        (512, None),
        (1519, None),
        (512, Some(128)),
        (1519, Some(64)),
        (1519, Some(128)),
        (1519, Some(256)),
        (3019, Some(128)),
    ] {
        let name =
            chunk_size.map_or("scan/quadratic".into(), |size| format!("scan/chunks of {size}"));
        let strategy = chunk_size.map_or(Strategy::new(Arm::Quadratic, 1, None), |size| {
            Strategy::new(Arm::Chunked, size, None)
        });
        visit(&name, tokens, &|| {
            let (xbc, dt) = (input(tokens, shape.channels())?, input(tokens, shape.heads)?);
            let scan = ScanInput {
                shape,
                batch: 1,
                tokens,
                xbc,
                dt,
                dt_bias: &mamba.dt_bias,
                a_log: &mamba.a_log,
                d: &mamba.d,
            };
            let mut state = input(shape.heads * shape.state_size, shape.head_size)?;
            measure(engine, || Blocks::new(strategy).scan(engine, scan, &mut state))
        });
    }
    for tokens in [1, 64] {
        let x = input(tokens, hidden)?;
        visit("4-bit product", tokens, &|| measure(engine, || engine.linear(&x, &mamba.z)));
    }
    for tokens in [512, 1519] {
        visit("attention", tokens, &|| {
            let [q, k, v] = [heads.heads, heads.kv_heads, heads.kv_heads]
                .map(|count| input(tokens, count * heads.head_size));
            measure(engine, || engine.attend(q?, k?, v?, &mut engine.new_keys(*heads, tokens)?))
        });
    }
    // Each of these sixteen experts then gets as many tokens as one of 128 does from 512.
    let (x, routes) =
        (input(64, hidden)?, routing::route(*routing, &noise(64 * routing.experts), None));
    visit("experts", 64, &|| measure(engine, || engine.experts(&x, routed, &routes)));
    Ok(())
}

fn prefill<E: Engine>(model: Model<E>, checkpoint: &Checkpoint, visit: Visitor) -> Result<()> {
    let ids = prompt::seeded(1027, checkpoint.architecture.vocabulary());
    for arm in Arm::DEFAULT {
        let strategy = Strategy::new(arm, checkpoint.architecture.chunk_size, None);
        visit(&format!("demo prefill/{}", arm.name()), ids.len(), &|| {
            measure(&model.engine, || {
                let logits = model.session(ids.len()).feed(
                    &ids,
                    None,
                    strategy.window,
                    &mut Blocks::new(strategy),
                )?;
                model.engine.tensor(logits, 1, Dtype::F32)
            })
        });
    }
    Ok(())
}
