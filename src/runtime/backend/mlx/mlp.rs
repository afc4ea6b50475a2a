//! MLPs, dense and routed.

use anyhow::Result;

use super::array::Array;
use super::array::op::{Binary, Op, Unary};
use super::weights::Matrix;
use crate::model::network::Mlp;
use crate::runtime::backend::routing::Routes;
use crate::trace::ledger::Label;

pub fn feed_forward(x: &Array, mlp: &Mlp<Matrix>, experts: Option<&Array>) -> Result<Array> {
    let up = mlp.up.apply(x, experts)?;
    let hidden = match &mlp.gate {
        Some(gate) => gate.apply(x, experts)?.silu()?.multiply(&up)?,
        None => up.binary(Binary::Maximum, &up.scalar(0.0)?)?.unary(Unary::Square)?,
    };
    Ok(mlp.down.apply(&hidden.named(Label::MLP_HIDDEN), experts)?.named(Label::MLP_OUTPUT))
}

pub fn routed(x: &Array, mlps: &Mlp<Matrix>, routes: &Routes) -> Result<Array> {
    let (backend, list) = (x.backend(), &routes.list);
    let (tokens, cols, sent) = (x.shape[0], x.shape[1], padded_rows(routes.count));
    // The padding repeats the last route, so that the experts stay sorted.
    let padded = || list.iter().chain(list.last().into_iter().cycle()).take(sent);
    let rows = x.take(&backend.indices(sent, padded().map(|route| route.token))?)?;
    let rows = rows.reshape(&[sent, 1, cols])?.named(Label::EXPERT_ROWS);
    let experts = backend.indices(sent, padded().map(|route| route.expert))?;
    let outputs = feed_forward(&rows, mlps, Some(&experts))?;

    let mut by_token: Vec<u32> = (0..list.len() as u32).collect();
    by_token.sort_by_key(|&index| list[index as usize].token);
    let chosen = routes.count / tokens;
    let weights = by_token.iter().map(|&index| list[index as usize].weight);
    let weights = backend.floats(&[tokens, chosen, 1], x.element, weights)?;
    let outputs = outputs.take(&backend.indices(routes.count, by_token.into_iter())?)?;
    let weighted = outputs.reshape(&[tokens, chosen, cols])?.multiply(&weights)?;
    let sums = weighted.named(Label::EXPERT_ROWS).then(Op::Sum { axis: 1 }, &[])?;
    Ok(sums.reshape(&x.shape)?.named(Label::MLP_OUTPUT))
}

/// On M5, MLX 0.32's sorted `gather_qmm` corrupts its output past 32,768 rows, unless they are a
/// multiple of 64 (ml-explore/mlx issue 3856).
fn padded_rows(routes: usize) -> usize {
    if routes > 32_768 { routes.next_multiple_of(64) } else { routes }
}

#[test]
fn only_counts_that_metal_gets_wrong_are_padded() {
    // The 30B sends six rows for each token.
    assert_eq!([5461, 5462, 8192].map(|tokens| padded_rows(6 * tokens)), [32_766, 32_832, 49_152]);
}
