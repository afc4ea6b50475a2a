//! Choosing each token's experts. It runs on the host, once for all engines.

use crate::model::network::{Routing, Scoring};
use crate::trace::ledger::{Element, Entry, Label, Ledger};

/// The name of the router's output in a ledger.
pub const LOGITS: &str = "router logits";

/// One token's visit to one expert.
#[derive(Clone, Copy)]
pub struct Route {
    pub expert: u32,
    pub token: u32,
    pub weight: f32,
}

/// Every token has the same number of routes.
pub struct Routes {
    /// Sorted by expert and then token. Empty in a dry run.
    pub list: Vec<Route>,
    pub count: usize,
    _entry: Option<Entry>,
}

impl Routes {
    /// From [tokens, experts] logits, of which a dry run has none.
    pub fn choose(routing: Routing, tokens: usize, logits: &[f32], bias: Option<&[f32]>) -> Self {
        let mut list = Vec::with_capacity(logits.len() / routing.experts * routing.chosen);
        for (token, logits) in (0..).zip(logits.chunks(routing.experts)) {
            for (expert, weight) in choose(routing, logits, bias) {
                list.push(Route { expert: expert as u32, token, weight });
            }
        }
        list.sort_unstable_by_key(|route| (route.expert, route.token));
        Self { list, count: tokens * routing.chosen, _entry: None }
    }

    /// For an engine whose allocator also counts the host's memory.
    pub fn noted_in(self, ledger: Option<&Ledger>) -> Self {
        let shape = [self.count, size_of::<Route>() / Element::U32.bytes()];
        let label = Label::activations("routes");
        Self { _entry: ledger.map(|ledger| ledger.record(label, &shape, Element::U32)), ..self }
    }
}

fn choose(
    routing: Routing,
    logits: &[f32],
    bias: Option<&[f32]>,
) -> impl Iterator<Item = (usize, f32)> {
    let (experts, weights, factor): (_, Vec<f32>, _) = match routing.scoring {
        Scoring::Softmax { normalize } => {
            let experts = largest(logits, routing.chosen);
            let odds = |logit: &f32| (logit - logits[experts[0]]).exp();
            let weights: Vec<_> = experts.iter().map(|&expert| odds(&logits[expert])).collect();
            let total: f32 =
                if normalize { weights.iter().sum() } else { logits.iter().map(odds).sum() };
            (experts, weights, total.recip())
        }
        Scoring::Sigmoid { groups, chosen_groups, normalize, scale } => {
            let scores: Vec<_> =
                logits.iter().map(|logit| (1.0 + (-logit).exp()).recip()).collect();
            let mut ranks = scores.clone();
            ranks.iter_mut().zip(bias.unwrap_or_default()).for_each(|(rank, bias)| *rank += bias);
            if chosen_groups < groups {
                keep_best_groups(&mut ranks, groups, chosen_groups);
            }
            let experts = largest(&ranks, routing.chosen);
            let weights: Vec<_> = experts.iter().map(|&expert| scores[expert]).collect();
            let total = if normalize { weights.iter().sum::<f32>() + 1e-20 } else { 1.0 };
            (experts, weights, scale / total)
        }
    };
    experts.into_iter().zip(weights.into_iter().map(move |weight| weight * factor))
}

/// A group is as good as the sum of its two best experts.
fn keep_best_groups(ranks: &mut [f32], groups: usize, keep: usize) {
    let size = ranks.len() / groups;
    let merit = |group: &[f32]| largest(group, 2).into_iter().map(|index| group[index]).sum();
    let best = largest(&ranks.chunks(size).map(merit).collect::<Vec<f32>>(), keep);
    for (_, group) in ranks.chunks_mut(size).enumerate().filter(|(index, _)| !best.contains(index))
    {
        group.fill(f32::NEG_INFINITY);
    }
}

/// The indices of the `count` largest values, largest first, and the earlier of equals.
pub fn largest(values: &[f32], count: usize) -> Vec<usize> {
    let mut best: Vec<usize> = Vec::with_capacity(count + 1);
    for (index, value) in values.iter().enumerate() {
        let place = best.partition_point(|&other| values[other].total_cmp(value).is_ge());
        if place < count {
            best.insert(place, index);
            best.truncate(count);
        }
    }
    best
}
