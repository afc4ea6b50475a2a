//! How configs count and list their layers. What a name in a list means is the family's to say.

use anyhow::{Context, Result, ensure};

use crate::model::config::{Config, USE_A_PLAN};
use crate::util::limits;

pub const PATTERN_KEY: &str = "hybrid_override_pattern";
pub const LIST_KEYS: [&str; 2] = ["layers_block_type", "layer_types"];
const COUNT_KEY: &str = "num_hidden_layers";

pub fn count(config: &Config) -> Result<usize> {
    config.layers(COUNT_KEY)?.with_context(|| format!("`{COUNT_KEY}` is missing"))
}

/// The kind of each layer, from every key that lists them. `None` if no key does.
pub fn listed<K: Copy + PartialEq>(
    config: &Config,
    meanings: &[(&str, K)],
) -> Result<Option<Vec<K>>> {
    let mut lists: Vec<(&str, Vec<&str>)> = Vec::new();
    for key in LIST_KEYS {
        lists.extend(config.texts(&[key])?.map(|names| (key, names)));
    }
    if let Some(pattern) = config.text(&[PATTERN_KEY])? {
        lists.push((PATTERN_KEY, pattern.matches(|_| true).collect()));
    }
    let mut agreed: Option<(&str, Vec<K>)> = None;
    for (key, names) in lists {
        let most = limits::LAYERS;
        ensure!(!names.is_empty(), "`{key}` lists no layer");
        ensure!(names.len() <= most, "`{key}` lists more layers than the limit of {most}");
        let mut kinds = Vec::new();
        for name in names {
            let meaning = meanings.iter().find(|(known, _)| *known == name);
            let (_, kind) = meaning.with_context(|| {
                format!("the layer type `{name}` in `{key}` is not supported. {USE_A_PLAN}")
            })?;
            kinds.push(*kind);
        }
        if let Some((first_key, first)) = &agreed {
            ensure!(*first == kinds, "`{key}` disagrees with `{first_key}`: remove one");
        }
        agreed = Some((key, kinds));
    }
    if let (Some((key, kinds)), Some(count)) = (&agreed, config.layers(COUNT_KEY)?) {
        let listed = kinds.len();
        ensure!(count == listed, "`{COUNT_KEY}` is {count}, but `{key}` lists {listed} layers");
    }
    Ok(agreed.map(|(_, kinds)| kinds))
}

/// The same, in a family that has no rule to fall back on.
pub fn required<K: Copy + PartialEq>(config: &Config, meanings: &[(&str, K)]) -> Result<Vec<K>> {
    listed(config, meanings)?.with_context(|| {
        format!("the layers are not listed: it needs `{PATTERN_KEY}` or `{}`", LIST_KEYS[1])
    })
}

/// The number of layers in a family whose layers all hold full attention.
pub fn count_with_full_attention(config: &Config) -> Result<usize> {
    listed(config, &[("full_attention", ()), ("attention", ())])?;
    count(config)
}

/// The layers that `key` picks out of `count`.
pub fn indices(config: &Config, key: &str, count: usize) -> Result<Vec<usize>> {
    let indices = config.counts(key)?.unwrap_or_default();
    for index in &indices {
        ensure!(*index < count, "`{key}` names layer {index}, but `{COUNT_KEY}` is {count}");
    }
    Ok(indices)
}
