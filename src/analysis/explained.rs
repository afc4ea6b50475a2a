//! What `explain` finds, from dry runs or from a small sweep.

use anyhow::{Context, Result};
use serde::Serialize;

use super::buffers::Explanation;
use super::{Summary, Verdict, warnings};
use crate::archive::key::CellKey;
use crate::archive::manifest::Manifest;
use crate::archive::trace::TracedCell;
use crate::estimate::Predictions;
use crate::estimate::summary::{self, Longest};
use crate::util::interrupt::Interrupted;

/// What `explain --json` prints.
#[derive(Serialize)]
pub struct Explained<'a> {
    #[serde(flatten)]
    pub explanation: &'a Explanation<'a>,
    pub synthetic_weights: bool,
    /// Samples that did not run as they should.
    pub failures: Vec<String>,
    pub warnings: Vec<String>,
    pub max_tokens: Longest,
}

/// Every trace as a cell that can be explained, from short to long.
pub fn cells(predictions: &Predictions) -> Vec<TracedCell> {
    let mut cells = Vec::new();
    for prediction in &predictions.arms {
        cells.extend(prediction.traces.iter().cloned().map(|(tokens, trace)| TracedCell {
            cell: CellKey {
                arm: prediction.arm.name.clone(),
                tokens,
                prompt: None,
                parameters: Default::default(),
            },
            spec: Some(prediction.options.spec().to_string()),
            manifest_sha256: None,
            trace: Some(trace),
            reason: None,
        }));
    }
    cells.sort_by_key(|it| it.cell.tokens);
    cells
}

impl<'a> Explained<'a> {
    pub fn predicted(explanation: &'a Explanation, predictions: &Predictions) -> Self {
        Self {
            explanation,
            synthetic_weights: predictions.question.subject.is_synthetic(),
            failures: Vec::new(),
            warnings: summary::warnings(predictions.arms.iter()),
            max_tokens: predictions.longest(),
        }
    }

    pub fn measured(manifest: &Manifest, summary: &'a Summary) -> Result<Self> {
        let failed = summary.cells.iter().filter(|cell| cell.status.is_a_fault());
        // The estimator's answer where the arm has dry runs, and else what its samples show.
        let longest = summary.longest_prompts.iter().zip(&manifest.arms).map(|(reach, facts)| {
            let tokens = facts.longest_fitting_tokens.or(reach.predicted_tokens);
            (reach.arm.into(), tokens.max(reach.measured_tokens).unwrap_or(0))
        });
        Ok(Self {
            explanation: summary
                .explanation
                .as_ref()
                .filter(|_| summary.complete)
                .context(Interrupted)?,
            synthetic_weights: summary.synthetic_weights,
            failures: failed.map(|cell| cell.explained()).collect(),
            warnings: warnings::of_arms(manifest),
            max_tokens: manifest.plan.budget_bytes.map(|_| longest.collect()).unwrap_or_default(),
        })
    }

    pub fn verdict(&self) -> Verdict {
        Verdict::of(self.failures.is_empty() && self.explanation.untraced.is_empty())
    }
}
