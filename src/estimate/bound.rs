//! A bound on an engine's peak that a server can evaluate for each request.
//!
//! The peak is highest when a whole step ends with the last token and the cache has just had to
//! grow. Dry runs of that case, and of shorter steps, are made over the whole range. Straight lines
//! are then laid above them, each over as long a stretch as it stays close.
//!
//! The highest of several lines can only bend upward. So where a peak's growth slows, as when MLX
//! starts to keep fewer layers in flight, the bound cannot follow it, and the range ends there.

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::Estimator;
use crate::trace::{CACHE_STRIDE, Workload};
use crate::util::units::{self, size};

/// From one length that is traced to the next.
const SPACING: f64 = 1.5;
/// What is added for the rises and falls of the peak between those lengths: the larger of these.
const SLACK_SHARE: f64 = 0.015;
const SLACK_BYTES: f64 = 0.08e9;
/// A short step may keep one more command buffer in flight. This falls to nothing at a whole step.
const SHORT_STEP_BYTES: f64 = 0.21e9;
/// A bound is close while it is above the peak by no more than the larger of these.
const CLOSE_SHARE: f64 = 0.05;
const CLOSE_BYTES: f64 = 0.3e9;
/// The range is not cut to less than this share of the context.
const LEAST_RANGE: f64 = 0.25;

/// The highest of its `pieces` bounds one arm's peak.
#[derive(Serialize)]
pub struct Bound {
    pub arm: String,
    pub max_total_tokens: usize,
    pub pieces: Vec<Piece>,
    pub warning: Option<String>,
}

/// `constant + new·n + cached·c + step_by_total·min(n, step)·(n + c)` bytes.
#[derive(Serialize)]
pub struct Piece {
    constant: f64,
    new: f64,
    cached: f64,
    step_by_total: f64,
    step: usize,
}

struct Sample {
    /// The part of a whole step that it takes at a time.
    share_of_a_step: f64,
    /// The fewest tokens, new and cached, for which the cache may be as large.
    total: f64,
    bytes: f64,
}

#[derive(Clone, Copy)]
struct Line {
    constant: f64,
    slope: f64,
}

fn slack(bytes: f64) -> f64 {
    SLACK_BYTES.max(SLACK_SHARE * bytes)
}

impl Bound {
    pub fn new(
        estimator: &mut Estimator,
        workload: Workload,
        asked_tokens: Option<usize>,
    ) -> Result<Self> {
        let step = estimator
            .engine
            .tracer
            .stride()
            .context("it has no step, so this form cannot bound it: use mlx-lm or llama.cpp")?;
        let context = estimator.predict([workload])?.context;
        let room = context.map(|it| workload.room_in(it));
        let most = asked_tokens.into_iter().chain(room).min();
        let most =
            most.context("the model's context is not known: give the range with --tokens")?;
        ensure!(most > 1, "the range must be of two tokens or more");
        let whole = step.min(most - 1);
        let mut histories = vec![0];
        while let Some(&last) = histories.last().filter(|&&last| last + whole + 1 < most) {
            let next = (((last + whole) as f64 * SPACING) as usize - whole).next_multiple_of(whole);
            histories.push(next.min(most - whole - 1));
        }
        let groups = histories
            .iter()
            .map(|&cached| samples(estimator, Workload { cached, ..workload }, whole, step));
        let groups = groups.collect::<Result<Vec<_>>>()?;
        let weights_bytes = estimator.trace(workload)?.weights_bytes as f64;
        let up_to = |last: usize| Self {
            arm: estimator.arm.name.clone(),
            max_total_tokens: histories[last] + whole + 1,
            pieces: pieces_above(&groups[..=last], step, weights_bytes),
            warning: None,
        };
        let full = up_to(groups.len() - 1);
        let Some(gap) = full.wide_gap(&groups) else { return Ok(full) };
        let loose = format!(
            "up to {} it is as much as {} above the peak",
            units::tokens(most),
            size(gap as u64)
        );
        let close = (0..groups.len()).rev().map(|last| (last, up_to(last)));
        let close = close
            .take_while(|(_, it)| it.max_total_tokens as f64 >= LEAST_RANGE * most as f64)
            .find(|(last, it)| it.wide_gap(&groups[..=*last]).is_none());
        Ok(match close.filter(|_| asked_tokens.is_none()) {
            Some((_, close)) => Self {
                warning: Some(format!(
                    "The range ends early, since {loose}. --tokens {most} gives that bound."
                )),
                ..close
            },
            None => Self { warning: Some(format!("The bound holds, but {loose}.")), ..full },
        })
    }

    /// Its largest distance above a length's highest peak, among those that are not close.
    fn wide_gap(&self, groups: &[Vec<Sample>]) -> Option<f64> {
        let gaps = groups.iter().filter_map(|group| group.last()).filter_map(|it| {
            let total = it.total + CACHE_STRIDE as f64;
            let at = |piece: &Piece| {
                piece.constant + (piece.new + piece.step_by_total * piece.step as f64) * total
            };
            let gap = self.pieces.iter().map(at).fold(0.0, f64::max) - it.bytes;
            (gap > CLOSE_BYTES.max(CLOSE_SHARE * it.bytes)).then_some(gap)
        });
        gaps.reduce(f64::max)
    }
}

fn pieces_above(groups: &[Vec<Sample>], step: usize, weights_bytes: f64) -> Vec<Piece> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    while pieces.is_empty() || start + 1 < groups.len() {
        let fit = |end: usize| line_above(&groups[start..=end], groups);
        let next = (start + 1).min(groups.len() - 1);
        let allowed = fit(next).1.max(0.5);
        let end = (next..groups.len()).rfind(|&end| fit(end).1 <= allowed).unwrap_or(next);
        let piece = Piece::of(fit(end).0, &groups[start..=end], step, weights_bytes);
        let (constant, new) =
            (piece.constant + SHORT_STEP_BYTES, piece.new - SHORT_STEP_BYTES / step as f64);
        pieces.extend([Piece { constant, new, ..piece }, piece]);
        start = end;
    }
    pieces
}

/// After `cached` tokens: short steps, a whole one, and whole ones that reach the same end from further back.
/// The highest is last.
fn samples(
    estimator: &mut Estimator,
    workload: Workload,
    whole: usize,
    step: usize,
) -> Result<Vec<Sample>> {
    let cached = workload.cached;
    let full = cached / CACHE_STRIDE * CACHE_STRIDE;
    let mut loads: Vec<_> =
        [1, whole / 16, whole / 4, whole / 2].map(|new| (new.max(1), full)).into();
    for earlier in [cached / whole, 1.min(cached / whole), 0] {
        loads.push(((earlier + 1) * whole + 1, cached - earlier * whole));
    }
    let ends = Workload { tokens: whole + 1, ..workload };
    let hardest = estimator
        .hardest_requests(ends)?
        .into_iter()
        .filter(|it| it.total() <= ends.total() + CACHE_STRIDE);
    loads.extend(hardest.map(|it| (it.tokens, it.cached)));
    // The same last steps may also be whole prompts.
    let unfused_steps = estimator.trace(ends)?.unfused_steps;
    loads.extend(unfused_steps.iter().map(|short| (short + 1, cached + whole - short)));
    let sample = |(tokens, cached): (usize, usize)| {
        let trace = estimator.trace(Workload { tokens, cached, ..workload })?;
        Ok(Sample {
            share_of_a_step: tokens.min(step) as f64 / step as f64,
            total: (tokens + cached).saturating_sub(CACHE_STRIDE) as f64,
            bytes: trace.allocator_bytes() as f64,
        })
    };
    let mut samples: Vec<Sample> = loads.into_iter().map(sample).collect::<Result<_>>()?;
    samples.sort_by(|a, b| a.bytes.total_cmp(&b.bytes));
    Ok(samples)
}

/// The one above all that it must `cover` that is least far above `all`, and how far in slacks.
fn line_above(cover: &[Vec<Sample>], all: &[Vec<Sample>]) -> (Line, f64) {
    let ends: Vec<_> = all.iter().filter_map(|group| group.last()).collect();
    let slopes = ends
        .iter()
        .flat_map(|a| ends.iter().map(move |b| (b.bytes - a.bytes) / (b.total - a.total)));
    let lines = slopes.filter(|it| it.is_finite() && *it > 0.0).chain([0.0]).map(|slope| {
        let constants = cover.iter().flatten().map(|it| it.bytes - slope * it.total);
        let line = Line { constant: constants.fold(f64::MIN, f64::max), slope };
        let gaps =
            ends.iter().map(|it| (line.constant + slope * it.total - it.bytes) / slack(it.bytes));
        (line, gaps.fold(0.0, f64::max))
    });
    lines.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((Line { constant: 0.0, slope: 0.0 }, 0.0))
}

impl Piece {
    /// As much of the line's slope as the short steps allow goes to the term that shrinks with the step.
    fn of(
        Line { constant, slope }: Line,
        cover: &[Vec<Sample>],
        step: usize,
        weights_bytes: f64,
    ) -> Self {
        let short = cover.iter().flatten().filter(|it| it.share_of_a_step < 1.0 && it.total > 0.0);
        let needed = short.map(|it| {
            ((it.bytes - constant) / it.total - slope * it.share_of_a_step)
                / (1.0 - it.share_of_a_step)
        });
        let per_token = needed.fold(0.0, f64::max).min(slope);
        let with_slack = |bytes: f64| (bytes * (1.0 + SLACK_SHARE)).ceil();
        Self {
            // The weights are the same at every length, so they need no slack.
            constant: (constant + slack(constant - weights_bytes)).ceil(),
            new: with_slack(per_token),
            cached: with_slack(per_token),
            step_by_total: with_slack(slope - per_token) / step as f64,
            step,
        }
    }
}
