//! One model through an engine's own entry points: whole, in steps, from a saved cache and in a batch.

use std::collections::HashMap;

use anyhow::Result;
use fastrand::Rng;

use super::reference::{Fault, Reference};
use super::{USUAL_CHUNK, limit};
use crate::engines::generation::{Generator, Outcome, Request, Step};
use crate::engines::subject::Subject;
use crate::model::network::Mixer;
use crate::util::interrupt::{self, Interrupted};
use crate::verify::scan::Scan;
use crate::verify::scan::mistakes::Mistake;
use crate::verify::{Check, Mark, excess};

const REPLY: usize = 4;
/// A longer one stands for a scan in one block, which has no boundary to straddle.
const LONGEST_CHUNK: usize = 512;
const SHORTEST_LONG: usize = 101;
/// Known mistakes are not tried on a model that has more parameters.
const MOST_TO_DIAGNOSE: u128 = 200_000_000;
/// The ids below this are often special.
const FIRST_ID: u32 = 3;

/// One engine on one model.
pub struct Trial<'a> {
    pub label: &'a str,
    pub generator: &'a mut dyn Generator,
    pub subject: &'a Subject,
    /// Absent where the engine can only be compared with itself.
    pub reference: Option<Reference>,
    /// Without a reference: the reply to each prompt that has been run alone and whole.
    pub alone: HashMap<Vec<u32>, Vec<Step>>,
}

/// How far one step of a reply is from what it should be.
#[derive(Clone, Copy)]
struct Difference {
    row: usize,
    step: usize,
    error: f64,
    limit: f64,
}

/// Each with its kind and its name. No prompt is longer than `long`.
fn requests(chunk: usize, long: usize, vocabulary: u32) -> Vec<(&'static str, String, Request)> {
    let prompt = |length: usize| {
        let mut rng = Rng::with_seed(length as u64);
        (0..length.min(long)).map(|_| rng.u32(FIRST_ID.min(vocabulary - 1)..vocabulary)).collect()
    };
    let of = |lengths: &[usize], step, saved| Request {
        prompts: lengths.iter().copied().map(prompt).collect(),
        // The rows of a batch end at different times.
        replies: (0..lengths.len()).map(|row| REPLY - row % 3).collect(),
        step,
        saved,
    };
    let mut all = vec![
        ("whole", "short".into(), of(&[7], None, 0)),
        ("whole", "long".into(), of(&[long], None, 0)),
    ];
    for step in [1, 2, chunk.max(4) - 1, chunk + 1] {
        let length = if step <= 2 { 7 } else { long };
        all.push(("in steps", format!("in steps of {step}"), of(&[length], Some(step), 0)));
    }
    let unequal = [37, long, long / 2, 2];
    all.extend([
        ("from a saved cache", "from a saved cache".into(), of(&[long], None, long / 2 + 3)),
        ("in a batch", "in a batch of unequal lengths".into(), of(&unequal, None, 0)),
        ("in a batch", "in a batch, in steps".into(), of(&unequal, Some(chunk / 2 + 3), 0)),
        (
            "in a batch",
            "in a batch, from saved caches".into(),
            of(&unequal[..3], None, 20.min(long / 4)),
        ),
    ]);
    all
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let most = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let sum = logits.iter().map(|&it| (f64::from(it) - most).exp()).sum::<f64>();
    logits.iter().map(|&it| f64::from(it) - most - sum.ln()).collect()
}

impl Difference {
    fn is_wrong(&self) -> bool {
        self.error > self.limit
    }
}

impl Trial<'_> {
    pub fn run(&mut self, vocabulary: usize, mut add: impl FnMut(Check)) -> Result<()> {
        let own_chunk = self
            .reference
            .as_ref()
            .and(self.subject.checkpoint().ok())
            .and_then(|it| it.architecture.chunk_size);
        let chunk =
            self.generator.chunk_size().or(own_chunk).unwrap_or(USUAL_CHUNK).min(LONGEST_CHUNK);
        let long = (3 * chunk + 5)
            .max(SHORTEST_LONG)
            .min(self.subject.context().map_or(usize::MAX, |it| it.saturating_sub(REPLY).max(16)));
        let mut fault = None;
        for (kind, name, request) in requests(chunk, long, vocabulary as u32) {
            if kind == "whole" && self.reference.is_none() {
                continue;
            }
            let mut check = Check::new(&name, self.label, kind, Mark::Right);
            check.size = request.prompts.iter().map(Vec::len).sum();
            let judged = self.judge(&request, chunk, &mut fault, &mut check);
            if interrupt::requested() {
                return Err(Interrupted.into());
            }
            if let Some((mark, reason)) = judged? {
                (check.result, check.reason) = (mark, Some(reason));
            }
            add(check);
        }
        Ok(())
    }

    /// Returns nothing if the replies are right. `fault` is the mistake that explained the last failure.
    fn judge(
        &mut self,
        request: &Request,
        chunk: usize,
        fault: &mut Option<Mistake>,
        check: &mut Check,
    ) -> Result<Option<(Mark, String)>> {
        let replies = match self.generator.generate(self.subject, request)? {
            Outcome::Replies(replies) => replies,
            Outcome::Refusal(reason) => return Ok(Some((Mark::CannotRun, reason))),
            Outcome::Error(reason) => {
                // A family that we do not know may lack the entry point.
                check.is_an_error = self.reference.is_some();
                return Ok(Some((Mark::CannotRun, reason)));
            }
            Outcome::Crash(reason) => return Ok(Some((Mark::Wrong, reason))),
        };
        if replies.len() != request.prompts.len() || replies.iter().any(Vec::is_empty) {
            return Ok(Some((Mark::Wrong, "a prompt got no reply".into())));
        }
        let mut differences = Vec::new();
        for (row, (prompt, reply)) in request.prompts.iter().zip(&replies).enumerate() {
            if self.reference.is_some() {
                differences.extend(self.against_the_reference(row, prompt, reply, None)?);
                continue;
            }
            if !self.alone.contains_key(prompt) {
                let alone = Request {
                    prompts: vec![prompt.clone()],
                    replies: vec![REPLY],
                    step: None,
                    saved: 0,
                };
                match self.generator.generate(self.subject, &alone)? {
                    Outcome::Replies(mut replies) => {
                        self.alone.insert(prompt.clone(), replies.remove(0));
                    }
                    Outcome::Refusal(reason) | Outcome::Error(reason) | Outcome::Crash(reason) => {
                        return Ok(Some((Mark::CannotRun, reason)));
                    }
                }
            }
            differences.extend(self.against_itself(row, reply, &self.alone[prompt]));
        }
        let worst = differences.iter().max_by(|a, b| a.error.total_cmp(&b.error));
        (check.output_error, check.limit) = (worst.map(|it| it.error), worst.map(|it| it.limit));
        let Some(first) = differences.iter().find(|it| it.is_wrong()) else { return Ok(None) };
        let padded =
            |row: usize| request.prompts.iter().any(|it| it.len() > request.prompts[row].len());
        check.diagnosis =
            if differences.iter().all(|it| !it.is_wrong() || padded(it.row)) && fault.is_none() {
                Some(Mistake::IgnoredPadding)
            } else {
                self.diagnose(request, &replies, chunk, fault)?
            };
        Ok(Some((
            Mark::Wrong,
            format!(
                "the first wrong log-probabilities are those of reply token {} in row {}, whose prompt has {} tokens, and {}",
                first.step,
                first.row,
                request.prompts[first.row].len(),
                excess(first.error, first.limit)
            ),
        )))
    }

    /// `expected` gives a token's log-probability, if it is known.
    fn difference(
        &self,
        (row, step): (usize, usize),
        found: &Step,
        expected: impl Fn(u32) -> Option<f64>,
    ) -> Difference {
        let errors = found.log_probabilities.iter().filter_map(|&(id, value)| match value {
            Some(value) => Some((value - expected(id)?).abs()),
            None => Some(f64::INFINITY),
        });
        let error = errors.map(|it| if it.is_nan() { f64::INFINITY } else { it }).reduce(f64::max);
        let scale = found.log_probabilities.iter().filter_map(|it| it.1).fold(0.0, f64::min).abs();
        let limit = limit(self.generator.precision(self.subject), scale.min(30.0));
        Difference { row, step, error: error.unwrap_or(f64::INFINITY), limit }
    }

    /// The reference is fed the engine's own tokens, so a tie cannot part them.
    fn against_the_reference(
        &mut self,
        row: usize,
        prompt: &[u32],
        reply: &[Step],
        fault: Option<Fault>,
    ) -> Result<Vec<Difference>> {
        let Some(reference) = &mut self.reference else { return Ok(Vec::new()) };
        let last_id = self.subject.checkpoint()?.architecture.vocabulary() as u32 - 1;
        let fed: Vec<_> = reply[..reply.len() - 1].iter().map(|it| it.token.min(last_id)).collect();
        let logits = reference.logits(prompt, &fed, fault)?;
        let compare = |(step, (found, logits)): (usize, (&Step, &Vec<f32>))| {
            let expected = log_softmax(logits);
            self.difference((row, step), found, |id| expected.get(id as usize).copied())
        };
        Ok(reply.iter().zip(&logits).enumerate().map(compare).collect())
    }

    /// As far as the first step at which the two chose different tokens.
    fn against_itself(&self, row: usize, reply: &[Step], alone: &[Step]) -> Vec<Difference> {
        let same = reply.iter().zip(alone).take_while(|(a, b)| a.token == b.token).count();
        let compare = |(step, (found, alone)): (usize, (&Step, &Step))| {
            self.difference((row, step), found, |id| {
                alone.log_probabilities.iter().find(|it| it.0 == id)?.1
            })
        };
        reply.iter().zip(alone).take(same + 1).enumerate().map(compare).collect()
    }

    /// The known mistake with which the reference gives the longest prompt's reply. If the other rows
    /// are still wrong then, the padding is wrong too.
    fn diagnose(
        &mut self,
        request: &Request,
        replies: &[Vec<Step>],
        chunk: usize,
        fault: &mut Option<Mistake>,
    ) -> Result<Option<Mistake>> {
        let architecture =
            self.reference.as_ref().and(self.subject.checkpoint().ok()).map(|it| &it.architecture);
        let mixer = architecture
            .filter(|it| it.parameters() <= MOST_TO_DIAGNOSE)
            .and_then(|it| it.scans().next());
        let scan = mixer
            .map(|it| if matches!(it, Mixer::Mamba(_)) { Scan::Ssd } else { Scan::GatedDelta });
        let longest = (0..replies.len()).max_by_key(|&row| request.prompts[row].len()).unwrap_or(0);
        let mut distance = |row: usize, mistake| {
            self.distance(
                &request.prompts[row],
                &replies[row],
                Some(Fault { mistake, chunk, step: request.step }),
            )
        };
        if fault.map(|it| distance(longest, it)).transpose()?.flatten().is_none() {
            let mut matching = Vec::new();
            for mistake in scan.into_iter().flat_map(Mistake::of) {
                matching.extend(distance(longest, mistake)?.map(|it| (mistake, it)));
            }
            let Some((nearest, _)) = matching.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)) else {
                return Ok(None);
            };
            *fault = Some(nearest);
        }
        // Padding on the left moves a row's chunks.
        let Some(mistake) =
            fault.filter(|it| !it.depends_on_the_chunk() && is_finite(&replies[longest]))
        else {
            return Ok(*fault);
        };
        for row in 0..replies.len() {
            if distance(row, mistake)?.is_none() {
                return Ok(Some(Mistake::IgnoredPadding));
            }
        }
        Ok(*fault)
    }

    /// How far the reply is from the reference's with that `fault`, if it is within the limit.
    fn distance(
        &mut self,
        prompt: &[u32],
        reply: &[Step],
        fault: Option<Fault>,
    ) -> Result<Option<f64>> {
        if let (false, Some(reference)) = (is_finite(reply), &mut self.reference) {
            return Ok(reference.logits(prompt, &[], fault)?[0]
                .iter()
                .any(|it| !it.is_finite())
                .then_some(0.0));
        }
        let differences = self.against_the_reference(0, prompt, reply, fault)?;
        let is_near = !differences.iter().any(Difference::is_wrong);
        Ok(is_near.then(|| differences.iter().map(|it| it.error).sum()))
    }
}

fn is_finite(reply: &[Step]) -> bool {
    reply.iter().flat_map(|it| &it.log_probabilities).all(|(_, value)| value.is_some())
}
