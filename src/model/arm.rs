//! The built-in arms: how each cuts a prompt into windows, and a window into blocks of the scan.

use anyhow::{Result, ensure};

use crate::checkpoint::encoding::Dtype;
use crate::engine::{EngineKind, Scores};

pub const DEFAULT_WINDOW: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Arm {
    /// The whole prompt as one block of the scan. With no scan, attention holds its scores
    Quadratic,
    /// One chunk at a time, each evaluated before the next is built
    Chunked,
    /// Chunked, with the whole model fed one window at a time
    Streamed,
    /// Chunked without the evaluation between chunks (mlx only)
    ChunkedLazy,
}

impl Arm {
    pub const DEFAULT: [Self; 3] = [Self::Quadratic, Self::Chunked, Self::Streamed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Quadratic => "quadratic",
            Self::Chunked => "chunked",
            Self::Streamed => "streamed",
            Self::ChunkedLazy => "chunked-lazy",
        }
    }

    pub fn all_on(engine: EngineKind) -> Vec<Self> {
        let lazy = (engine == EngineKind::Mlx).then_some(Self::ChunkedLazy);
        Self::DEFAULT.into_iter().chain(lazy).collect()
    }

    pub fn check_engine(self, engine: EngineKind) -> Result<()> {
        ensure!(
            Self::all_on(engine).contains(&self),
            "the arm {} needs --engine mlx: the cpu engine is not lazy",
            self.name()
        );
        Ok(())
    }
}

/// The positions on which the head runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Logits {
    /// Every position that is fed at once, as transformers does by default
    All,
    /// The prompt's last position
    #[default]
    Last,
}

/// An arm with the settings that apply to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Strategy {
    pub arm: Arm,
    pub chunk_size: Option<usize>,
    pub window: Option<usize>,
    pub scores: Scores,
    pub logits: Logits,
}

/// A built-in arm with everything that decides how it computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Builtin {
    pub strategy: Strategy,
    pub engine: EngineKind,
    pub dtype: Dtype,
    pub cache_limit_bytes: Option<u64>,
}

impl Strategy {
    /// A model with no scan has no `chunk_size`, and its L×L matrix is attention's. The default
    /// window is rounded up to whole chunks.
    pub fn new(arm: Arm, chunk_size: Option<usize>, window: Option<usize>) -> Self {
        let window = window.unwrap_or(DEFAULT_WINDOW.next_multiple_of(chunk_size.unwrap_or(1)));
        let holds_scores = arm == Arm::Quadratic && chunk_size.is_none();
        Self {
            arm,
            chunk_size: chunk_size.filter(|_| arm != Arm::Quadratic),
            window: (arm == Arm::Streamed).then_some(window),
            scores: if holds_scores { Scores::Held } else { Scores::Tiled },
            logits: Logits::Last,
        }
    }

    /// The tokens that go through the model together, out of `tokens`.
    pub fn window_of(&self, tokens: usize) -> usize {
        self.window.unwrap_or(tokens).clamp(1, tokens.max(1))
    }
}
