//! The tensors in the compute buffer, from the graph that llama.cpp lists.
//!
//! The listing has each operation with its inputs, but no views and no shapes, and its sizes are
//! rounded down. So a shape is worked out from the model's dimensions, and is taken only if it has
//! the listed size. The buffer's own size never depends on this.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use regex::Regex;

use super::log::Log;
use crate::archive::trace::Purpose;
use crate::model::gguf::Gguf;
use crate::model::gguf::header::Tensor;
use crate::util::units::MIB;

/// The listing cuts names to this length.
const NAME_LENGTH: usize = 20;
/// How far back the tensor is looked for that a renamed view shows.
const RECENT_NODES: usize = 32;
/// These write into their first input, and make nothing.
const WRITES_INTO_A_CACHE: [&str; 3] = ["SET_ROWS", "CPY", "SET"];
/// These may write over an input that nothing else needs.
const IN_PLACE: &str = "ADD ADD1 ADD_ID CLAMP DIV EXP FILL GELU LOG MUL NEG RELU RMS_NORM ROPE SCALE \
    SIGMOID SILU SOFTPLUS SOFT_MAX SQR SQRT SUB TANH";

pub struct Node<'a> {
    /// Without its layer's number.
    pub name: &'a str,
    pub layer: Option<usize>,
    pub dtype: &'static str,
    pub shape: Vec<u64>,
    pub bytes: u64,
    operation: &'a str,
    listed_bytes: u64,
    inputs: Vec<usize>,
    /// Its uses that have not been seen yet.
    awaited: usize,
}

/// The dimensions from which shapes are made.
struct Dimensions<'a> {
    step: u64,
    /// The lengths of the caches, and the widths of the weights.
    contexts: Vec<u64>,
    widths: BTreeSet<u64>,
    heads: u64,
    experts_used: u64,
    weights: HashMap<&'a str, &'a Tensor>,
}

fn listed(bytes: u64) -> u64 {
    bytes - bytes % if bytes >= MIB { MIB } else { 1024 }
}

impl<'a> Dimensions<'a> {
    fn of(gguf: &'a Gguf, log: &Log) -> Self {
        let caches = log.caches.iter().filter(|it| it.purpose == Purpose::KvCache);
        let cut = |name: &'a str| name.get(..NAME_LENGTH).unwrap_or(name);
        Self {
            step: log.step,
            contexts: caches.map(|it| it.cells).collect(),
            widths: gguf.tensors().flat_map(|it| it.shape.iter().copied().take(2)).collect(),
            heads: gguf.setting("attention.head_count").unwrap_or(1),
            experts_used: gguf.setting("expert_used_count").unwrap_or(1),
            weights: gguf.tensors().map(|it| (cut(&it.name), it)).collect(),
        }
    }

    /// The likeliest first. A product with a `weight` is as wide as that has rows.
    fn shapes(&self, node: &Node, weight: Option<&Tensor>, like: Option<&Node>) -> Vec<Vec<u64>> {
        let (step, used) = (self.step, self.experts_used);
        let rows = |width: &u64| [vec![step, *width], vec![step, used, *width]];
        let scores =
            self.contexts.iter().flat_map(|&it| [vec![step, it], vec![self.heads, step, it]]);
        let is_over_the_context =
            weight.is_none() && (node.name.contains("kq") || node.operation.is_empty());
        let of_weight =
            weight.filter(|_| node.operation.starts_with("MUL_MAT")).and_then(|it| it.shape.get(1));
        let shapes = of_weight.into_iter().flat_map(rows).chain(like.map(|it| it.shape.clone()));
        let shapes = shapes.chain(scores.filter(|_| is_over_the_context));
        shapes.chain(self.widths.iter().flat_map(rows)).collect()
    }

    fn give_a_shape(&self, node: &mut Node, weight: Option<&Tensor>, like: Option<&Node>) {
        let types: &[_] =
            if node.name.contains("mask") { &[("f32", 4), ("f16", 2)] } else { &[("f32", 4)] };
        let typed = self.shapes(node, weight, like).into_iter().flat_map(|shape| {
            let values = shape.iter().fold(1u64, |all, size| all.saturating_mul(*size));
            types
                .iter()
                .map(move |(dtype, size)| (*dtype, shape.clone(), values.saturating_mul(*size)))
        });
        let flat = ("u8", vec![node.listed_bytes], node.listed_bytes);
        (node.dtype, node.shape, node.bytes) =
            { typed }.find(|(.., bytes)| listed(*bytes) == node.listed_bytes).unwrap_or(flat);
    }
}

impl<'a> Node<'a> {
    fn new(operation: &'a str, name: &'a str, listed_bytes: u64, awaited: usize) -> Self {
        let own = name.split(" (").next().unwrap_or(name);
        let numbered =
            own.rsplit_once('-').and_then(|(name, layer)| Some((name, layer.parse().ok()?)));
        let name = match numbered.map_or(own, |(name, _)| name) {
            unnamed if unnamed.is_empty() || unnamed.starts_with("node_") => operation,
            unnamed if unnamed.starts_with("leaf_") => "input",
            name => name,
        };
        let (layer, shape, inputs) = (numbered.map(|(_, layer)| layer), Vec::new(), Vec::new());
        Self { name, layer, dtype: "", shape, bytes: 0, operation, listed_bytes, inputs, awaited }
    }
}

/// In the order of computing. An input of the graph has no operation.
pub fn nodes<'a>(gguf: &Gguf, log: &Log<'a>) -> Result<Vec<Node<'a>>> {
    let head = Regex::new(r"^node # *\d+ \( *(\S+)\):")?;
    let tensor = Regex::new(r" +(\S.{0,19}?) +\( *(\d+)([KM])\) \[[^\]]*\](?: use=(\d+)[^:]*:)?")?;
    let dimensions = Dimensions::of(gguf, log);
    let (mut nodes, mut by_name) = (Vec::<Node>::new(), HashMap::new());
    for line in log.graph.lines() {
        let Some((head, [operation])) = head.captures(line).map(|it| it.extract()) else {
            continue;
        };
        let mut tensors = tensor.captures_iter(&line[head.len()..]).filter_map(|it| {
            let bytes =
                it[2].parse::<u64>().ok()?.checked_mul(if &it[3] == "M" { MIB } else { 1024 })?;
            Some((
                it.get(1)?.as_str(),
                bytes,
                it.get(4).and_then(|uses| uses.as_str().parse().ok()),
            ))
        });
        let Some((own_name, bytes, uses)) = tensors.next() else { continue };
        let (mut node, mut weight) =
            (Node::new(operation, own_name, bytes, uses.unwrap_or(1)), None);
        for (name, bytes, _) in tensors {
            weight = weight.or(dimensions.weights.get(name).copied());
            if dimensions.weights.contains_key(name) || name.starts_with("cache_") {
                continue;
            }
            let own = name.split(" (").next().unwrap_or(name);
            let is_an_input = ["leaf_", "inp_", "attn_inp"].iter().any(|it| name.starts_with(it));
            if is_an_input && !by_name.contains_key(own) {
                let mut input = Node::new("", name, bytes, 0);
                dimensions.give_a_shape(&mut input, None, None);
                by_name.insert(own, nodes.len());
                nodes.push(input);
            }
            // A view has the name of what it shows, unless the model gave it one of its own.
            let mut recent = (0..nodes.len()).rev().take(RECENT_NODES);
            let may_be_shown = |it: &Node| it.awaited > 0 && (1..=it.listed_bytes).contains(&bytes);
            let known = by_name.get(name).or(by_name.get(own)).copied();
            if let Some(index) = known.or_else(|| recent.find(|&it| may_be_shown(&nodes[it]))) {
                nodes[index].awaited = nodes[index].awaited.saturating_sub(1);
                node.inputs.push(index);
            }
        }
        let is_in_a_cache = own_name.starts_with("cache_")
            || (WRITES_INTO_A_CACHE.contains(&operation) && uses == Some(0));
        if is_in_a_cache {
            node.awaited = 0;
        } else {
            let like =
                node.inputs.first().map(|&index| &nodes[index]).filter(|it| it.dtype != "u8");
            dimensions.give_a_shape(&mut node, weight, like);
            by_name.insert(own_name, nodes.len());
        }
        nodes.push(node);
    }
    Ok(nodes)
}

/// Each node's index, and whether it is made or freed, as ggml's allocator orders them.
pub fn events(nodes: &[Node]) -> Vec<(usize, bool)> {
    let mut last_uses: Vec<_> = (0..nodes.len()).collect();
    for (index, node) in nodes.iter().enumerate() {
        node.inputs.iter().for_each(|&input| last_uses[input] = index);
    }
    let is_input = |index: &usize| nodes[*index].operation.is_empty();
    let mut events: Vec<_> = (0..nodes.len()).filter(is_input).map(|index| (index, true)).collect();
    for (index, node) in nodes.iter().enumerate().filter(|(index, _)| !is_input(index)) {
        let mut freed: BTreeSet<_> =
            node.inputs.iter().copied().filter(|&it| last_uses[it] == index).collect();
        let is_in_place = IN_PLACE.split(' ').any(|it| it == node.operation);
        let overwritten =
            freed.iter().copied().find(|&it| is_in_place && nodes[it].bytes == node.bytes);
        events.extend(overwritten.and_then(|it| freed.take(&it)).map(|it| (it, false)));
        events.push((index, true));
        freed.extend((last_uses[index] == index).then_some(index));
        events.extend(freed.into_iter().map(|it| (it, false)));
    }
    events
}

/// The most that they hold together.
pub fn peak_bytes(nodes: &[Node], events: &[(usize, bool)]) -> u64 {
    let totals = events.iter().scan(0u64, |total, &(index, is_made)| {
        let bytes = nodes[index].bytes;
        *total = if is_made { total.saturating_add(bytes) } else { total.saturating_sub(bytes) };
        Some(*total)
    });
    totals.max().unwrap_or(0)
}
