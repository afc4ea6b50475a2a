//! The built-in arms: how each cuts a prompt into windows, and a window into blocks of the scan.

use anyhow::{Result, ensure};

pub use crate::archive::builtin::{ArmKind, Builtin, Logits, Strategy};
use crate::runtime::backend::{EngineKind, Scores};

pub const DEFAULT_WINDOW: usize = 512;

impl ArmKind {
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

impl Strategy {
    /// A model with no scan has no `chunk_size`, and its L×L matrix is attention's. The default
    /// window is rounded up to whole chunks.
    pub fn new(arm: ArmKind, chunk_size: Option<usize>, window: Option<usize>) -> Self {
        let window = window.unwrap_or(DEFAULT_WINDOW.next_multiple_of(chunk_size.unwrap_or(1)));
        let holds_scores = arm == ArmKind::Quadratic && chunk_size.is_none();
        Self {
            arm,
            chunk_size: chunk_size.filter(|_| arm != ArmKind::Quadratic),
            window: (arm == ArmKind::Streamed).then_some(window),
            scores: Some(if holds_scores { Scores::Held } else { Scores::Tiled }),
            logits: Some(Logits::Last),
        }
    }

    /// The tokens that go through the model together, out of `tokens`.
    pub fn window_of(&self, tokens: usize) -> usize {
        self.window.unwrap_or(tokens).clamp(1, tokens.max(1))
    }
}
