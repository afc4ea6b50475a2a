//! What llama.cpp logs as it loads a model: the sizes of its caches and buffers.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use regex::Regex;

use super::build::unreadable;
use crate::archive::trace::Purpose;
use crate::util::units::MIB;

pub struct Log<'a> {
    pub caches: Vec<Cache>,
    /// By the name of the memory that holds it, like `CPU` or `CUDA0`.
    pub compute_bytes: BTreeMap<&'a str, u64>,
    /// For the logits that are handed out.
    pub output_bytes: u64,
    /// The sums of its own table, whose rows are rounded down to whole MiB.
    pub least_weights_bytes: u64,
    pub least_cache_bytes: u64,
    /// The tensors of the file that it does not load.
    pub unused: Vec<&'a str>,
    /// The operations for which it has made room.
    pub most_nodes: u64,
    /// The tokens of the largest graph, and the lines that list it.
    pub step: u64,
    pub graph: &'a str,
}

pub struct Cache {
    pub purpose: Purpose,
    pub dtype: String,
    pub bytes: u64,
    /// The positions that it holds for each slot, or the slots of a recurrent state.
    pub cells: u64,
    pub layers: Vec<usize>,
}

fn from_mib(text: &str) -> Result<u64> {
    Ok((text.parse::<f64>()? * MIB as f64).round() as u64)
}

/// The groups of each match.
fn matches<'a, const N: usize>(pattern: &str, text: &'a str) -> Result<Vec<[&'a str; N]>> {
    Ok(Regex::new(pattern)?.captures_iter(text).map(|found| found.extract().1).collect())
}

/// What a real load logs of its weights, in all its buffers.
pub fn weights_bytes<'a>(lines: impl Iterator<Item = &'a str>) -> Option<u64> {
    let sizes =
        lines.filter_map(|line| line.split_once(" model buffer size =")?.1.strip_suffix(" MiB"));
    sizes.filter_map(|size| from_mib(size.trim()).ok()).reduce(u64::saturating_add)
}

impl<'a> Log<'a> {
    pub fn read(text: &'a str) -> Result<Self> {
        let lacks = |what: &str| unreadable(&format!("it logged no {what}"), text);
        // The graphs are most of the text, and lie between the caches and the compute buffer.
        let (load, _) = text.split_once("graph_reserve:").with_context(|| lacks("graph"))?;
        let (_, graph) =
            text.rsplit_once("graph_reserve: reserving").with_context(|| lacks("graph"))?;
        let mut compute_bytes = BTreeMap::new();
        // A build with BLAS logs the one buffer that it shares with the CPU twice.
        for [memory, size] in matches(r"(\S+) compute buffer size = +([\d.]+) MiB", graph)? {
            compute_bytes.insert(memory, from_mib(size)?);
        }
        ensure!(compute_bytes.values().any(|&bytes| bytes > 0), lacks("compute buffer"));
        let rows = matches(r"\d = +(\d+) \+ +(\d+) \+ +\d", graph)?;
        ensure!(!rows.is_empty(), lacks("table of its memory"));
        let column = |index: usize| {
            rows.iter().map(|row: &[&str; 2]| from_mib(row[index])).sum::<Result<u64>>()
        };
        let [step] =
            *matches(r"n_tokens = +(\d+)", graph)?.first().with_context(|| lacks("step"))?;
        let outputs = matches(r"output buffer size = +([\d.]+) MiB", load)?;
        Ok(Self {
            caches: caches(load)?,
            compute_bytes,
            output_bytes: outputs.iter().map(|[size]| from_mib(size)).sum::<Result<_>>()?,
            least_weights_bytes: column(0)?,
            least_cache_bytes: column(1)?,
            unused: matches::<1>(r"model has unused tensor (\S+)", load)?.into_flattened(),
            most_nodes: matches(r"max_nodes = (\d+)", load)?
                .first()
                .map_or(Ok(0), |[it]| it.parse())?,
            step: step.parse()?,
            graph,
        })
    }
}

/// Each lists its layers, and then gives its size.
fn caches(load: &str) -> Result<Vec<Cache>> {
    let layer = Regex::new(r"(?:kv_cache|memory_recurrent)\w*[:,] layer +(\d+): dev")?;
    let size = Regex::new(
        r"(kv_cache|memory_recurrent)\w*: size = +([\d.]+) MiB \( *(\d+) cells.*?\), \w \((\w+)\)",
    )?;
    let (mut caches, mut layers) = (Vec::new(), Vec::new());
    for line in load.lines() {
        if let Some(found) = layer.captures(line) {
            layers.push(found[1].parse()?);
        } else if let Some(found) = size.captures(line) {
            let (_, [kind, mib, cells, dtype]) = found.extract();
            caches.push(Cache {
                purpose: if kind == "kv_cache" {
                    Purpose::KvCache
                } else {
                    Purpose::RecurrentState
                },
                dtype: dtype.into(),
                bytes: from_mib(mib)?,
                cells: cells.parse()?,
                layers: std::mem::take(&mut layers),
            });
        }
    }
    Ok(caches)
}
