//! The engines that a user can name, and what each says of itself.

use anyhow::Result;

use super::cpu::Cpu;
use super::mlx::Mlx;
use super::{Device, Engine, EngineFacts, EngineKind};
use crate::model::encoding::Dtype;

impl Default for EngineKind {
    fn default() -> Self {
        if cfg!(feature = "mlx") { Self::Mlx } else { Self::Cpu }
    }
}

impl EngineKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Mlx => "mlx",
        }
    }

    /// The type of the activations, given `--dtype` and the checkpoint's.
    pub fn activations(self, asked: Option<Dtype>, stored: Dtype) -> Result<Dtype> {
        match (self, asked) {
            (Self::Mlx, _) => Ok(asked.unwrap_or(stored)),
            (Self::Cpu, Some(Dtype::F16)) => anyhow::bail!(
                "the cpu engine computes in f32 or bf16: drop --dtype f16, or use --engine mlx"
            ),
            (Self::Cpu, _) => Ok(asked.unwrap_or(Dtype::F32)),
        }
    }

    /// Fails where this build lacks the engine.
    pub fn facts(self) -> Result<EngineFacts> {
        self.facts_in(Dtype::F32)
    }

    pub fn facts_in(self, dtype: Dtype) -> Result<EngineFacts> {
        match self {
            Self::Cpu => Cpu::new(dtype)?.facts(),
            Self::Mlx => Mlx::unconfigured()?.facts(),
        }
    }

    /// A Linux build with MLX runs on its CPU device. Any other build is asking about a Mac.
    pub fn device(self) -> Device {
        let linux_mlx = cfg!(feature = "mlx") && std::env::consts::OS == "linux";
        if self == Self::Cpu || linux_mlx { Device::Cpu } else { Device::Metal }
    }
}

/// Evaluates `$body`, a `Result`, with `$engine` bound to a new engine of `$kind`.
macro_rules! with_engine {
    ($kind:expr, $dtype:expr, $cache_limit:expr, $engine:ident => $body:expr) => {
        match $kind {
            $crate::runtime::backend::EngineKind::Cpu => {
                $crate::runtime::backend::cpu::Cpu::new($dtype).and_then(|$engine| $body)
            }
            $crate::runtime::backend::EngineKind::Mlx => {
                $crate::runtime::backend::mlx::Mlx::new($dtype, $cache_limit)
                    .and_then(|$engine| $body)
            }
        }
    };
}
pub(crate) use with_engine;
