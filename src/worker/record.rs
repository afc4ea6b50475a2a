//! The running program's values, as the record stores them.

use crate::archive::{builtin as stored, protocol};
use crate::checkpoint::encoding::Dtype;
use crate::engine::routing::largest;
use crate::engine::{EngineKind, Scores};
use crate::model::arm::{Arm, Builtin, Logits};
use crate::model::markers::{AttentionTally, HeadTally, ScanTally};

pub fn builtin(builtin: &Builtin) -> stored::Builtin {
    let strategy = builtin.strategy;
    stored::Builtin {
        strategy: stored::Strategy {
            arm: match strategy.arm {
                Arm::Quadratic => stored::ArmKind::Quadratic,
                Arm::Chunked => stored::ArmKind::Chunked,
                Arm::Streamed => stored::ArmKind::Streamed,
                Arm::ChunkedLazy => stored::ArmKind::ChunkedLazy,
            },
            chunk_size: strategy.chunk_size,
            window: strategy.window,
            scores: Some(match strategy.scores {
                Scores::Held => stored::Scores::Held,
                Scores::Tiled => stored::Scores::Tiled,
            }),
            logits: Some(match strategy.logits {
                Logits::All => stored::Logits::All,
                Logits::Last => stored::Logits::Last,
            }),
        },
        engine: match builtin.engine {
            EngineKind::Cpu => stored::EngineName::Cpu,
            EngineKind::Mlx => stored::EngineName::Mlx,
        },
        dtype: precision(builtin.dtype),
        cache_limit_bytes: builtin.cache_limit_bytes,
    }
}

fn precision(dtype: Dtype) -> stored::Precision {
    match dtype {
        Dtype::F32 => stored::Precision::F32,
        Dtype::F16 => stored::Precision::F16,
        Dtype::Bf16 => stored::Precision::Bf16,
    }
}

pub fn markers(scan: ScanTally, attention: AttentionTally, head: HeadTally) -> [protocol::Line; 3] {
    let ScanTally { tokens, block_length, blocks, evaluations, scans } = scan;
    let scan = protocol::ScanMarker { tokens, block_length, blocks, evaluations, scans };
    let AttentionTally { tokens, calls, held_calls, most_held_scores } = attention;
    let attention = protocol::AttentionMarker { tokens, calls, held_calls, most_held_scores };
    let HeadTally { positions, calls, most_positions } = head;
    let head = protocol::HeadMarker { positions, calls, most_positions };
    [protocol::Line::Scan(scan), protocol::Line::Attention(attention), protocol::Line::Head(head)]
}

pub fn top_two(logits: &[f32]) -> protocol::TopTwo {
    let best = largest(logits, 2);
    let ids = [best[0], best[best.len() - 1]];
    protocol::TopTwo { ids: ids.map(|id| id as u32), logits: ids.map(|id| logits[id]) }
}
