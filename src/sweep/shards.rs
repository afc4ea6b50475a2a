//! Dividing a plan's lengths among hosts. It reads only the plan, so every host divides it alike.

use anyhow::{Context, Result};

use crate::archive::builtin::{ArmKind, Scores};
use crate::archive::manifest::Shard;
use crate::archive::plan::{ArmPlan, Case, Plan};
use crate::util::limits;

/// Costs are in tokens of prefill. These are what starting a process and decoding a token cost.
const START: f64 = 256.0;
const DECODED_TOKEN: f64 = 16.0;
/// The lengths at which work that is quadratic costs as much as the rest: an L×L block for each
/// head, and attention in tiles.
const BLOCK_EVEN_AT: f64 = 4096.0;
const TILES_EVEN_AT: f64 = 32_768.0;

/// `2/4`
pub fn parse(text: &str) -> Result<(usize, usize)> {
    let numbers = || {
        let (index, count) = text.split_once('/')?;
        let (index, count) = (index.trim().parse().ok()?, count.trim().parse().ok()?);
        ((1..=count).contains(&index) && count <= limits::SHARDS).then_some((index, count))
    };
    numbers().with_context(|| {
        format!("write it like 2/4, counting from 1, with at most {} shards", limits::SHARDS)
    })
}

/// The costliest case goes first, each to the shard that has least so far.
pub fn assign(plan: &Plan, (index, count): (usize, usize)) -> Shard {
    let cases = plan.cases();
    let cost_of = |case: &Case| plan.arms.iter().map(|arm| cost(arm, case)).sum::<f64>();
    let mut by_cost: Vec<_> = cases.iter().map(cost_of).enumerate().collect();
    by_cost.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (mut loads, mut own) = (vec![0.0f64; count], Vec::new());
    for (case, cost) in by_cost {
        let lightest = (0..count).min_by(|&a, &b| loads[a].total_cmp(&loads[b])).unwrap_or(0);
        loads[lightest] += cost;
        own.extend((lightest + 1 == index).then_some(case));
    }
    own.sort_unstable();
    Shard { index, count, cases: own }
}

fn cost(arm: &ArmPlan, case: &Case) -> f64 {
    let strategy = arm.strategy();
    let holds_a_square =
        strategy.is_some_and(|it| it.arm == ArmKind::Quadratic || it.scores == Some(Scores::Held));
    let (tokens, even_at) =
        (case.tokens as f64, if holds_a_square { BLOCK_EVEN_AT } else { TILES_EVEN_AT });
    let request = tokens * (1.0 + tokens / even_at) + DECODED_TOKEN * arm.generate(case) as f64;
    case.reps as f64 * (START + arm.requests() as f64 * request)
}
