//! What the kernels really ran, summed over layers and windows.

pub use crate::archive::protocol::{AttentionMarker, HeadMarker, ScanMarker};

impl AttentionMarker {
    pub(super) fn count(&mut self, tokens: usize, held_scores: Option<usize>) {
        self.tokens += tokens;
        self.calls += 1;
        if let Some(scores) = held_scores {
            self.held_calls += 1;
            self.most_held_scores = self.most_held_scores.max(scores);
        }
    }
}

impl HeadMarker {
    pub(super) fn count(&mut self, positions: usize) {
        self.positions += positions;
        self.calls += 1;
        self.most_positions = self.most_positions.max(positions);
    }
}
