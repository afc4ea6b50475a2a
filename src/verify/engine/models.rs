//! The tiny models on which an engine is checked, and hostile variants of a user's synthetic one.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::engines::subject::Subject;
use crate::model::architecture::Architecture;
use crate::model::config::Config;
use crate::model::network::Mixer;
use crate::model::synth::{self, Weights};
use crate::util::units::MIB;

/// A config for each family, in a dialect that every engine reads. The first has attention alone.
const FAMILIES: &str = include_str!("../../../assets/verify.json");
/// The variants of a larger model keep only its first layers.
const LARGEST_WHOLE_BYTES: u128 = 256 * MIB as u128;
const KEPT_LAYERS: usize = 8;

/// A model that is yet to be written.
pub struct Variant {
    pub name: &'static str,
    pub config: Config,
}

/// For each family, an ordinary model and then the hostile ones.
pub fn of_every_family() -> Result<Vec<Variant>> {
    let mut variants = Vec::new();
    for values in serde_json::from_str::<Vec<Map<String, Value>>>(FAMILIES)? {
        let config = Config { path: "config.json".into(), values };
        variants.extend(of_weights(&config)?);
        let changes = [
            ("several groups", Weights::LongMemory, json!({"n_groups": 2, "mamba_n_groups": 2})),
            ("limits on dt that bind", Weights::WideDt, json!({"time_step_limit": [0.02, 0.08]})),
            (
                "odd head sizes",
                Weights::LongMemory,
                json!({"linear_key_head_dim": 24, "linear_value_head_dim": 24}),
            ),
        ];
        for (name, weights, changes) in changes {
            let mut changed = config.clone();
            changed.edit_text_model(|values| {
                for (key, value) in values.iter_mut().filter(|(key, _)| changes.get(key).is_some())
                {
                    *value = changes[key].clone();
                }
            });
            if changed.values != config.values {
                variants.push(Variant { name, config: weights.asked_of(changed) });
            }
        }
    }
    Ok(variants)
}

/// Synthetic weights are gentle, so the same shape is checked with harder ones too.
pub fn of_a_users_model(subject: &Subject) -> Result<Vec<Variant>> {
    let is_gentle =
        |it: &Config| it.is_synthetic() && matches!(Weights::of(it), Ok(Weights::Usual));
    let (Some(config), Ok(checkpoint)) = (subject.config().filter(is_gentle), subject.checkpoint())
    else {
        return Ok(Vec::new());
    };
    let architecture = &checkpoint.architecture;
    let is_large = architecture.weights_bytes() > LARGEST_WHOLE_BYTES;
    let config = config.reshaped(is_large.then(|| KEPT_LAYERS.min(architecture.layers())), None)?;
    if architecture.scans().next().is_none() { Ok(Vec::new()) } else { of_weights(&config) }
}

fn of_weights(config: &Config) -> Result<Vec<Variant>> {
    let architecture = Architecture::read(config)?;
    let mut kinds = vec![("ordinary", Weights::LongMemory)];
    if let Some(mixer) = architecture.scans().next() {
        kinds.extend([("fast decay", Weights::FastDecay), ("raw dt above 88", Weights::HugeDt)]);
        let is_delta = matches!(mixer, Mixer::Delta(_));
        kinds.push(if is_delta {
            ("tiny q and k", Weights::TinyKeys)
        } else {
            ("tiny dt", Weights::WideDt)
        });
    }
    Ok(kinds
        .into_iter()
        .map(|(name, weights)| Variant { name, config: weights.asked_of(config.clone()) })
        .collect())
}

impl Variant {
    /// With the tokenizer and any other files of the model that it is a variant of.
    pub fn write(&self, folder: &Path, original: Option<&Path>) -> Result<Subject> {
        synth::write(self.config.clone(), 0, folder)?;
        for path in
            original.into_iter().flat_map(fs::read_dir).flatten().flatten().map(|it| it.path())
        {
            let name = path.file_name().unwrap_or_default().display().to_string();
            if path.is_file() && name != "config.json" && !name.contains(".safetensors") {
                fs::copy(&path, folder.join(name))?;
            }
        }
        Subject::stored(folder.into())
    }
}
