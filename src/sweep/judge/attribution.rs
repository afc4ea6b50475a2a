//! Whether a sample's markers prove that the planned code ran.

use regex::Regex;

use crate::archive::builtin::{ArmKind, Builtin, Logits, Scores};
use crate::archive::log::{Log, Stream};
use crate::archive::manifest::{Manifest, ModelShape};
use crate::archive::plan::ArmPlan;
use crate::archive::protocol::{AttentionMarker, HeadMarker, Line, LoadMarker, ScanMarker};
use crate::archive::sample::Measured;
use crate::archive::stored_name;

struct Rule {
    pattern: String,
    regex: Option<Regex>,
    required: bool,
}

/// The markers that one arm must print, and must not.
pub struct MarkerRules {
    builtin: Option<(Builtin, ModelShape)>,
    rules: Vec<Rule>,
}

impl MarkerRules {
    pub fn new(manifest: &Manifest, arm: &ArmPlan) -> Self {
        let mut rules = Vec::new();
        for (patterns, required) in [(&arm.require, true), (&arm.forbid, false)] {
            for pattern in patterns {
                rules.push(Rule {
                    pattern: pattern.clone(),
                    regex: Regex::new(pattern).ok(),
                    required,
                });
            }
        }
        let shape = manifest.shape().cloned().unwrap_or_default();
        Self { builtin: arm.builtin().map(|builtin| (*builtin, shape)), rules }
    }

    pub fn objection(&self, log: &Log, measured: &Measured) -> Option<String> {
        let broken = self.rules.iter().find(|rule| rule.matches(log) != rule.required);
        if let Some(Rule { pattern, required, .. }) = broken {
            let (kind, state) =
                if *required { ("required", "is missing") } else { ("forbidden", "appeared") };
            return Some(format!("the {kind} marker /{pattern}/ {state}"));
        }
        let (builtin, shape) = self.builtin.as_ref()?;
        let expected = expected_markers(builtin, shape, log.slot.cell.tokens);
        let show = |markers: &[Line]| serde_json::to_string(markers).unwrap_or_default();
        (measured.markers != expected).then(|| {
            format!(
                "its markers are {}, but the plan implies {}",
                show(&measured.markers),
                show(&expected)
            )
        })
    }
}

impl Rule {
    fn matches(&self, log: &Log) -> bool {
        let mut printed = log.lines.iter().filter(|(stream, _)| *stream != Stream::Cut);
        log.run.redacted_matches.contains(&self.pattern)
            || self
                .regex
                .as_ref()
                .is_some_and(|regex| printed.any(|(_, line)| regex.is_match(line)))
    }
}

/// By arithmetic, apart from the loops that count the real thing.
fn expected_markers(builtin: &Builtin, shape: &ModelShape, tokens: usize) -> Vec<Line> {
    let strategy = builtin.strategy;
    let window = strategy.window.unwrap_or(tokens).clamp(1, tokens.max(1));
    let (whole_windows, rest, windows) =
        (tokens / window, tokens % window, tokens.div_ceil(window));
    let block = strategy.chunk_size.unwrap_or(tokens).clamp(1, window);
    let in_layer = whole_windows * window.div_ceil(block) + rest.div_ceil(block);
    let blocks = shape.scan_layers.saturating_mul(in_layer);
    let load = LoadMarker { engine: stored_name(builtin.engine), dtype: builtin.dtype, strategy };
    let scan = ScanMarker {
        tokens: shape.scan_layers.saturating_mul(tokens),
        block_length: if shape.scan_layers == 0 { 0 } else { block },
        blocks,
        evaluations: if strategy.arm == ArmKind::ChunkedLazy { 0 } else { blocks },
        scans: shape.scan_layers.saturating_mul(windows),
    };
    let mut markers = vec![Line::Load(load), Line::Scan(scan)];

    if let Some(scores) = strategy.scores {
        let (held, calls) =
            (scores == Scores::Held, shape.attention_layers.saturating_mul(windows));
        let most_pairs = (window * whole_windows * window).max(rest * tokens);
        markers.push(Line::Attention(AttentionMarker {
            tokens: shape.attention_layers.saturating_mul(tokens),
            calls,
            held_calls: if held { calls } else { 0 },
            most_held_scores: if held {
                shape.attention_heads.saturating_mul(most_pairs)
            } else {
                0
            },
        }));
    }
    markers.extend(strategy.logits.map(|logits| {
        Line::Head(match logits {
            Logits::All => HeadMarker { positions: tokens, calls: windows, most_positions: window },
            Logits::Last => HeadMarker { positions: 1, calls: 1, most_positions: 1 },
        })
    }));
    markers
}
