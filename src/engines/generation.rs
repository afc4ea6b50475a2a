//! Generating through an engine's own entry points, as `verify` does.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::subject::Subject;
use crate::model::encoding::Dtype;

/// Prompts to answer greedily. Several go through the engine's own batching.
#[derive(Serialize)]
pub struct Request {
    pub prompts: Vec<Vec<u32>>,
    /// The tokens to decode for each prompt.
    pub replies: Vec<usize>,
    /// The prefill step size, in place of the arm's.
    pub step: Option<usize>,
    /// The first tokens of each prompt, whose cache is saved, disturbed and restored.
    pub saved: usize,
}

/// One token of a reply.
#[derive(Deserialize)]
pub struct Step {
    pub token: u32,
    /// Of the likeliest tokens, by id. One that is not finite is absent.
    pub log_probabilities: Vec<(u32, Option<f64>)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Replies(Vec<Vec<Step>>),
    /// The engine declined the model or the request, for this reason.
    Refusal(String),
    /// It loaded the model, and then raised an error that it did not mean to.
    Error(String),
    /// Its process ended.
    Crash(String),
}

/// An engine that has entry points of its own.
pub trait Generate: Send + Sync {
    fn generator(&self) -> Box<dyn Generator + '_>;

    fn loads_safetensors(&self) -> bool;

    /// Refuses a model in a format that the engine does not read.
    fn check_format(&self, subject: &Subject) -> Result<()>;
}

/// A running engine, which loads each model as it is asked about it.
pub trait Generator {
    fn generate(&mut self, subject: &Subject, request: &Request) -> Result<Outcome>;

    /// The chunk of its scans, if that is not the model's.
    fn chunk_size(&self) -> Option<usize>;

    /// The type whose rounding its results have.
    fn precision(&self, subject: &Subject) -> Dtype;
}
