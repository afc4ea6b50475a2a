//! An arm's peak memory, from shapes alone.
//!
//! It walks the blocks as the layer loop does and counts what each engine holds at its fullest.
//! Counts are u128, which the limits on configs and tokens cannot overflow.

mod cpu;
mod mlx;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::checkpoint::architecture::{Architecture, MatrixSpec, Mixer, VectorSpec};
use crate::engine::EngineKind;
use crate::limits;
use crate::units::MIB;
use crate::worker::Builtin;

type MixerSpec = Mixer<MatrixSpec, VectorSpec>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Cpu,
    Metal,
}

impl Device {
    /// A Linux build with MLX runs on its CPU device. Any other build is asking about a Mac.
    pub fn of(engine: EngineKind) -> Self {
        let linux_mlx = cfg!(feature = "mlx") && std::env::consts::OS == "linux";
        if engine == EngineKind::Cpu || linux_mlx { Self::Cpu } else { Self::Metal }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Breakdown {
    pub weights_bytes: u64,
    pub kv_cache_bytes: u64,
    pub recurrent_state_bytes: u64,
    pub activations_bytes: u64,
    pub scan_workspace_bytes: u64,
    /// Code, threads, the buffer cache and, on Metal, the safety margin.
    pub runtime_bytes: u64,
}

impl Breakdown {
    /// The engine's own peak.
    pub fn allocator_bytes(&self) -> u64 {
        self.weights_bytes
            + self.kv_cache_bytes
            + self.recurrent_state_bytes
            + self.activations_bytes
            + self.scan_workspace_bytes
    }

    pub fn process_bytes(&self) -> u64 {
        self.allocator_bytes() + self.runtime_bytes
    }
}

/// What one block holds at its fullest, the residual stream included.
#[derive(Clone, Copy, Default)]
struct Held {
    activations: u128,
    scan: u128,
}

impl Held {
    fn activations(activations: u128) -> Self {
        Self { activations, scan: 0 }
    }

    fn total(&self) -> u128 {
        self.activations + self.scan
    }
}

/// One pass of a window through the model.
struct Pass<'a> {
    architecture: &'a Architecture,
    builtin: Builtin,
    device: Device,
    /// The tokens of the prompt, of the window and of the longest SSD block.
    tokens: u128,
    window: u128,
    block: u128,
    /// The bytes of one activation.
    width: u128,
}

pub struct Estimator<'a> {
    pub architecture: &'a Architecture,
    pub weights_bytes: u64,
    pub builtin: Builtin,
    pub device: Device,
    pub generate: usize,
}

impl Estimator<'_> {
    pub fn at(&self, tokens: usize) -> Result<Breakdown> {
        let Self { architecture, builtin, device, .. } = *self;
        let pass = Pass {
            architecture,
            builtin,
            device,
            tokens: tokens as u128,
            window: builtin.strategy.window_of(tokens) as u128,
            block: builtin.strategy.block_of(tokens) as u128,
            width: builtin.dtype.bytes() as u128,
        };
        let (kv_cache, state, held) = pass.fullest((tokens + self.generate) as u128);
        let runtime = match builtin.engine {
            EngineKind::Cpu => cpu::runtime(&pass, self.weights_bytes.into()),
            EngineKind::Mlx => mlx::runtime(&pass, held),
        };
        // Six parts of at most 2⁶⁰ bytes each can be added without a check.
        let bytes = |count: u128| {
            let too_large =
                || format!("at {tokens} tokens the estimate is past the limit of 1 EiB");
            u64::try_from(count)
                .ok()
                .filter(|&bytes| bytes <= MIB * MIB * MIB)
                .with_context(too_large)
        };
        Ok(Breakdown {
            weights_bytes: bytes(self.weights_bytes.into())?,
            kv_cache_bytes: bytes(kv_cache)?,
            recurrent_state_bytes: bytes(state)?,
            activations_bytes: bytes(held.activations)?,
            scan_workspace_bytes: bytes(held.scan)?,
            runtime_bytes: bytes(runtime)?,
        })
    }

    /// The longest prompt inside both `budget` and the model's context: 0 if none is.
    pub fn longest_within(&self, budget: u64) -> usize {
        let (mut fits, mut too_long) =
            (0, self.architecture.context.unwrap_or(usize::MAX).min(limits::TOKENS) + 1);
        while too_long - fits > 1 {
            let middle = fits.midpoint(too_long);
            match self.at(middle) {
                Ok(breakdown) if breakdown.process_bytes() <= budget => fits = middle,
                _ => too_long = middle,
            }
        }
        fits
    }
}

impl Pass<'_> {
    /// The KV cache, recurrent state and working memory at the fullest moment.
    fn fullest(&self, capacity: u128) -> (u128, u128, Held) {
        let (mut kv_cache, mut state, mut moments) = (0, 0, Vec::new());
        for block in &self.architecture.network.blocks {
            match &block.mixer {
                Mixer::Attention(attention) => {
                    kv_cache += 2 * capacity * attention.k.rows as u128 * self.width
                }
                Mixer::Mamba(mamba) => {
                    state += 4 * mamba.shape.inner() as u128 * mamba.shape.state_size as u128;
                    state +=
                        self.width * (mamba.kernel as u128 - 1) * mamba.shape.channels() as u128;
                }
                _ => {}
            }
            let stages = match self.builtin.engine {
                EngineKind::Cpu => cpu::stages(self, &block.mixer),
                EngineKind::Mlx => mlx::stages(self, &block.mixer),
            };
            moments.extend(stages.into_iter().map(|held| (kv_cache, state, held)));
        }
        if self.window < self.tokens {
            // From the second window on, the caches of later layers exist too.
            moments.iter_mut().for_each(|moment| (moment.0, moment.1) = (kv_cache, state));
        }
        let head = match self.builtin.engine {
            EngineKind::Cpu => 0,
            EngineKind::Mlx => mlx::head(self),
        };
        // The prompt's logits are kept while each decoded token's are computed and copied.
        let logits = (
            kv_cache,
            state,
            Held::activations(head + 3 * 4 * self.architecture.vocabulary() as u128),
        );
        moments
            .into_iter()
            .chain([logits])
            .max_by_key(|(kv_cache, state, held)| kv_cache + state + held.total())
            .unwrap_or(logits)
    }
}
