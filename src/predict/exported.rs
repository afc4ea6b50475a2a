//! The steps of an engine on MLX, as `harness/ssd_bench/mlx` exports them, played on the replay.

use std::rc::Rc;

use anyhow::{Context, Result};
use serde::Deserialize;
use ustr::Ustr;

use super::Device;
use super::ledger::{Book, Label, Ledger, Purpose, Shape, ValueType};
use super::machine::Chip;
use super::primitive::Primitive;
use super::replay::{Graph, Node};

/// One evaluation. Arrays and makers are known by their indices.
#[derive(Deserialize)]
pub struct Step {
    /// Each one's shape, type, and bytes a value.
    arrays: Vec<(Shape, Ustr, usize)>,
    makers: Vec<Maker>,
    /// Each after those that it needs.
    operations: Vec<Operation>,
    /// The cache's arrays as the step finds them. Any other that no operation makes is a weight.
    cached: Vec<(usize, Purpose)>,
    /// The cache's arrays as it leaves them.
    kept: Vec<(usize, Purpose)>,
    /// What else it evaluates.
    results: Vec<usize>,
}

#[derive(Deserialize)]
struct Maker {
    name: Ustr,
    site: Ustr,
    layer: Option<usize>,
    purpose: Purpose,
    /// The call of a compiled function that it is part of, or 0.
    compiled_call: usize,
}

/// Its name, a transposition's axes, its inputs, its output, and its maker.
#[derive(Deserialize)]
struct Operation(Ustr, Shape, Vec<usize>, usize, Option<usize>);

pub fn replay<'a>(
    steps: impl Iterator<Item = Option<&'a Step>>,
    device: Device,
    chip: Chip,
) -> Result<Book> {
    let (graph, mut cache) = (Graph::new(Ledger::default(), device, chip), Vec::new());
    for step in steps {
        cache =
            step.and_then(|it| it.play(&graph, cache)).context("the exported graph is damaged")?;
        graph.ledger.clear_the_buffer_cache();
    }
    Ok(graph.ledger.close())
}

impl Step {
    /// Takes over the arrays of the `cache`, and returns the new ones.
    fn play(&self, graph: &Rc<Graph>, cache: Vec<Rc<Node>>) -> Option<Vec<Rc<Node>>> {
        let typed = |array: usize| {
            let (shape, dtype, bytes) = self.arrays.get(array)?;
            Some((shape, ValueType(dtype.as_str(), *bytes)))
        };
        let mut nodes: Vec<_> = (0..self.arrays.len())
            .map(|array| typed(array).map(|(shape, values)| graph.unlisted(shape, values)))
            .collect::<Option<_>>()?;
        let mut cache = cache.into_iter();
        for &(array, purpose) in &self.cached {
            let (shape, values) = typed(array)?;
            let Some(held) = cache.next() else {
                nodes[array] = graph.filled(
                    Label { name: "cached from earlier turns", site: None, purpose },
                    shape,
                    values,
                );
                continue;
            };
            nodes[array] = match held.label.get().filter(|_| held.shape != *shape) {
                // It has grown in steps that the export passed over.
                Some(label) => {
                    graph.ledger.enter_layer(held.layer.get());
                    drop(held);
                    graph.filled(label, shape, values)
                }
                None => held,
            };
        }
        for (Operation(_, _, inputs, output, maker), primitive) in
            self.operations.iter().zip(self.primitives()?)
        {
            let inputs =
                inputs.iter().map(|&input| nodes.get(input).cloned()).collect::<Option<_>>()?;
            let (shape, values) = typed(*output)?;
            let node = graph.lazy(primitive, inputs, shape.clone(), values);
            if let Some(Maker { name, site, layer, purpose, .. }) =
                maker.and_then(|it| self.makers.get(it))
            {
                node.label.set(Some(Label {
                    name: name.as_str(),
                    site: Some(site.as_str()),
                    purpose: *purpose,
                }));
                node.layer.set(*layer);
            }
            nodes[*output] = node;
        }
        let mut kept = Vec::new();
        for (array, purpose) in &self.kept {
            kept.push(nodes.get(*array)?.clone());
            nodes[*array].keep_as(*purpose);
        }
        let results = self.results.iter().map(|&array| nodes.get(array).cloned());
        let outputs = kept.iter().cloned().map(Some).chain(results).collect::<Option<_>>()?;
        drop(nodes);
        graph.evaluate(outputs);
        Some(kept)
    }

    /// One for each operation. An array that only passes from one elementwise step of a compiled
    /// function to another is never stored.
    fn primitives(&self) -> Option<Vec<Primitive>> {
        // For each array: the compiled call that uses it, or 0 if anything else does.
        let mut used_in = vec![None; self.arrays.len()];
        for array in self.kept.iter().map(|(array, _)| array).chain(&self.results) {
            *used_in.get_mut(*array)? = Some(0);
        }
        let mut primitives = Vec::new();
        for Operation(name, axes, inputs, output, maker) in self.operations.iter().rev() {
            let (primitive, user) = (Primitive::named(name, axes.clone()), *used_in.get(*output)?);
            let own = maker.and_then(|it| Some(self.makers.get(it)?.compiled_call));
            let can_fuse = matches!(primitive, Primitive::Elementwise | Primitive::Broadcast);
            let call = own.or(user).filter(|_| can_fuse).unwrap_or(0);
            for &input in inputs.iter().filter(|_| user.is_some()) {
                let users = used_in.get_mut(input)?;
                *users = Some(if users.is_none_or(|other| other == call) { call } else { 0 });
            }
            primitives.push(if call > 0 && user == Some(call) {
                Primitive::Fused
            } else {
                primitive
            });
        }
        primitives.reverse();
        Some(primitives)
    }
}
