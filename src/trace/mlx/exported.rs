//! The steps of an engine on MLX, as `harness/ssd_bench/mlx` exports them, played on the replay.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result};
use serde::Deserialize;
use ustr::Ustr;

use super::fusion::{CompiledCall, fuse};
use super::primitive::Primitive;
use super::{Graph, Inputs, Node};
use crate::trace::Device;
use crate::trace::ledger::{Book, Element, Label, Ledger, Purpose, Shape, ValueType};
use crate::trace::machine::Chip;

/// One call of the model, with the moves of caches around it. Arrays are known by their indices.
#[derive(Deserialize)]
#[serde(try_from = "Exported")]
pub struct Step {
    exported: Exported,
    /// Each after those that it needs.
    operations: Vec<Operation>,
}

#[derive(Deserialize)]
struct Exported {
    /// Each one's shape, type, and bytes a value.
    arrays: Vec<(Shape, Ustr, usize)>,
    makers: Vec<Maker>,
    operations: Vec<ExportedOperation>,
    /// The caches' arrays as the step finds them. Any other that no operation makes is a weight.
    cached: Vec<(usize, Purpose)>,
    /// The caches' arrays as the step leaves them. Some may still be lazy.
    kept: Vec<(usize, Purpose)>,
    /// The calls of `mx.eval`, in order.
    evaluations: Vec<Evaluation>,
}

/// Its name, its arguments, its inputs, its outputs, and its maker.
#[derive(Deserialize)]
struct ExportedOperation(Ustr, Shape, Vec<usize>, Vec<usize>, Option<usize>);

/// The line of Python that asked for an array.
#[derive(Deserialize)]
struct Maker {
    name: Ustr,
    site: Ustr,
    layer: Option<usize>,
    purpose: Purpose,
    compiled_call: Option<CompiledCall>,
}

#[derive(Deserialize)]
struct Evaluation {
    outputs: Vec<usize>,
    /// The arrays that Python's variables refer to meanwhile.
    held: Vec<usize>,
}

#[derive(Clone)]
pub(super) struct Operation {
    pub primitive: Primitive,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    pub compiled_call: Option<CompiledCall>,
    /// Absent for one that MLX makes on its way to another, such as a cast.
    maker: Option<usize>,
}

/// `kept_bytes` are held throughout.
pub fn replay<'a>(
    steps: impl Iterator<Item = Option<&'a Step>>,
    kept_bytes: usize,
    device: Device,
    chip: Chip,
) -> Result<Book> {
    let (graph, mut cache) = (Graph::new(Ledger::default(), device, chip), Vec::new());
    let kept = Label { name: "the server's prompt caches", site: None, purpose: Purpose::KvCache };
    let _kept = (kept_bytes > 0).then(|| graph.filled(kept, &[kept_bytes], Element::U8));
    for step in steps {
        cache = step.context("the tracer named a graph that it never sent")?.play(&graph, cache);
        graph.ledger.clear_the_buffer_cache();
    }
    Ok(graph.ledger.close())
}

impl TryFrom<Exported> for Step {
    type Error = &'static str;

    fn try_from(mut exported: Exported) -> Result<Self, Self::Error> {
        if !exported.is_sound() {
            return Err("the exported graph is damaged");
        }
        let (operations, needed) = (std::mem::take(&mut exported.operations), exported.needed());
        let operations = Unmerger::run(&mut exported, &operations, &needed);
        Ok(Self { operations: fuse(operations, exported.arrays.len(), &needed), exported })
    }
}

impl Exported {
    /// The arrays that are evaluated or kept.
    fn needed(&self) -> Vec<usize> {
        let evaluated = self.evaluations.iter().flat_map(|it| it.outputs.iter().copied());
        self.kept.iter().map(|(array, _)| *array).chain(evaluated).collect()
    }

    /// Whether each index leads somewhere.
    fn is_sound(&self) -> bool {
        let of_operations = self.operations.iter().flat_map(|it| it.2.iter().chain(&it.3));
        let held = self.evaluations.iter().flat_map(|it| &it.held);
        let cached = self.cached.iter().map(|(array, _)| array);
        let has_a_maker = |it: &ExportedOperation| it.4.is_none_or(|it| it < self.makers.len());
        of_operations
            .chain(held)
            .chain(cached)
            .chain(&self.needed())
            .all(|&it| it < self.arrays.len())
            && self.operations.iter().all(|it| !it.3.is_empty() && has_a_maker(it))
    }
}

/// MLX's export merges equal operations that have no maker, such as every layer's causal mask.
/// A real run does not, so each maker gets its own copy of them again.
struct Unmerger<'a> {
    exported: &'a mut Exported,
    /// For each array, the operation that makes it, if that has no maker.
    implicit: HashMap<usize, &'a ExportedOperation>,
    /// By the original array and the maker that uses it.
    copies: HashMap<(usize, Option<usize>), usize>,
    operations: Vec<Operation>,
}

impl<'a> Unmerger<'a> {
    fn run(
        exported: &'a mut Exported,
        operations: &'a [ExportedOperation],
        needed: &[usize],
    ) -> Vec<Operation> {
        let (implicit, copies) = Default::default();
        let mut unmerger = Self { exported, implicit, copies, operations: Vec::new() };
        let needed: std::collections::HashSet<_> = needed.iter().collect();
        for operation in operations {
            match operation {
                ExportedOperation(.., outputs, None)
                    if outputs.len() == 1 && !needed.contains(&outputs[0]) =>
                {
                    unmerger.implicit.insert(outputs[0], operation);
                }
                ExportedOperation(.., outputs, maker) => {
                    unmerger.add(operation, outputs.clone(), *maker)
                }
            }
        }
        unmerger.operations
    }

    fn add(&mut self, operation: &ExportedOperation, outputs: Vec<usize>, owner: Option<usize>) {
        let ExportedOperation(name, arguments, inputs, _, maker) = operation;
        let inputs = inputs.iter().map(|&input| self.own_copy(input, owner)).collect();
        self.operations.push(Operation {
            primitive: Primitive::named(name, arguments),
            compiled_call: owner.and_then(|it| self.exported.makers[it].compiled_call),
            maker: *maker,
            inputs,
            outputs,
        });
    }

    fn own_copy(&mut self, array: usize, owner: Option<usize>) -> usize {
        let Some(&operation) = self.implicit.get(&array) else { return array };
        if let Some(&copy) = self.copies.get(&(array, owner)) {
            return copy;
        }
        let copy = self.exported.arrays.len();
        self.exported.arrays.push(self.exported.arrays[array].clone());
        self.copies.insert((array, owner), copy);
        self.add(operation, vec![copy], owner);
        copy
    }
}

impl Step {
    fn typed(&self, array: usize) -> (&Shape, ValueType) {
        let (shape, dtype, bytes) = &self.exported.arrays[array];
        (shape, ValueType(dtype.as_str(), *bytes))
    }

    /// Takes over the arrays of the `cache`, and returns the new ones.
    fn play(&self, graph: &Rc<Graph>, cache: Vec<Rc<Node>>) -> Vec<Rc<Node>> {
        let mut nodes = self.build(graph, cache);
        let mut node = |array: usize| self.node(graph, &mut nodes, array);
        let kept = self.exported.kept.iter().map(|&(array, purpose)| {
            let kept = node(array);
            kept.keep_as(purpose);
            kept
        });
        let kept = kept.collect();
        let evaluations: Vec<(Inputs, Inputs)> = (self.exported.evaluations.iter())
            .map(|it| {
                [&it.outputs, &it.held].map(|it| it.iter().map(|&it| node(it)).collect()).into()
            })
            .collect();
        drop(nodes);
        for (outputs, _held) in evaluations {
            graph.evaluate(outputs);
        }
        kept
    }

    /// An array that nothing has made is a weight or a constant.
    fn node(&self, graph: &Rc<Graph>, nodes: &mut [Option<Rc<Node>>], array: usize) -> Rc<Node> {
        let (shape, values) = self.typed(array);
        nodes[array].get_or_insert_with(|| graph.unlisted(shape, values)).clone()
    }

    fn build(&self, graph: &Rc<Graph>, cache: Vec<Rc<Node>>) -> Vec<Option<Rc<Node>>> {
        let (mut nodes, mut cache) = (vec![None; self.exported.arrays.len()], cache.into_iter());
        for &(array, purpose) in &self.exported.cached {
            let (shape, values) = self.typed(array);
            let earlier = Label { name: "cached from earlier turns", site: None, purpose };
            nodes[array] = Some(match cache.next() {
                Some(held) if held.shape == *shape => held,
                // It has grown in steps that the export passed over.
                Some(held) => {
                    let (label, layer) = (held.label.get().unwrap_or(earlier), held.layer.get());
                    drop(held);
                    graph.ledger.enter_layer(layer);
                    let grown = graph.filled(label, shape, values);
                    grown.layer.set(layer);
                    grown
                }
                None => graph.filled(earlier, shape, values),
            });
        }
        for Operation { primitive, inputs, outputs, maker, .. } in &self.operations {
            let inputs = inputs.iter().map(|&input| self.node(graph, &mut nodes, input)).collect();
            let made = if let [output] = outputs[..] {
                let (shape, values) = self.typed(output);
                Inputs::from_elem(graph.lazy(primitive.clone(), inputs, shape.clone(), values), 1)
            } else {
                let typed: Vec<_> = outputs.iter().map(|&output| self.typed(output)).collect();
                graph.siblings(primitive.clone(), inputs, &typed)
            };
            for (node, &output) in made.into_iter().zip(outputs) {
                if let Some(Maker { name, site, layer, purpose, .. }) =
                    maker.map(|it| &self.exported.makers[it])
                {
                    let (name, site) = (name.as_str(), Some(site.as_str()));
                    node.label.set(Some(Label { name, site, purpose: *purpose }));
                    node.layer.set(*layer);
                }
                nodes[output] = Some(node);
            }
        }
        nodes
    }
}
