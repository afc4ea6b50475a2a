//! The bounds beyond which input is refused at once. `docs/commands.md` lists them.

pub const TOKENS: usize = 1 << 24;
pub const LENGTHS: usize = 1024;
pub const REPS: usize = 1000;
pub const ARMS: usize = 32;
/// Arms, counted once for each setting of their parameters.
pub const SETTINGS: usize = 256;
pub const SHARDS: usize = 1024;
pub const CONCURRENCY: usize = 256;
pub const REQUESTS: usize = 1_000_000;
pub const GENERATE: usize = 65_536;
pub const LAYERS: usize = 1024;
/// Any one size in a config: a width, a head count, a vocabulary.
pub const DIMENSION: usize = 1 << 22;
pub const PARAMETERS: u128 = 1 << 44;
pub const HEADER_BYTES: u64 = 100_000_000;
/// A config, plan, prompt or list of token ids.
pub const TEXT_BYTES: u64 = 256 << 20;
