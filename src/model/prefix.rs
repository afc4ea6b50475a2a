//! Where the text model's tensors lie in a checkpoint that also sees or hears.
//!
//! A family names its tensors as a text-only checkpoint does: `model.layers.0…` and `lm_head`.

use super::shards::Shards;
use super::spec::{Layout, MatrixSpec};

const HEAD: &str = "lm_head";
/// The names that text models go by, where several towers have an embedding.
const TEXT_TOWERS: [&str; 4] = ["language_model", "llm", "thinker", "text_model"];

pub struct Prefix {
    /// The family's own first word with its dot: `model.` or `backbone.`.
    own: String,
    /// What stands in its place.
    body: String,
    /// What stands before `lm_head`.
    head: String,
}

impl Prefix {
    /// That of a text-only checkpoint.
    fn none(embedding: &MatrixSpec) -> Self {
        let module = &embedding.places[0].module;
        let own = module.split_inclusive('.').next().unwrap_or_default().to_owned();
        Self { body: own.clone(), own, head: String::new() }
    }

    /// The one that each library writes, for a text model that is `nested` or stands alone.
    pub fn written(embedding: &MatrixSpec, nested: bool, layout: Layout) -> Self {
        if !nested {
            return Self::none(embedding);
        }
        let own = Self::none(embedding).own;
        if layout == Layout::Transformers && own == "model." {
            return Self { body: "model.language_model.".into(), own, head: String::new() };
        }
        Self { body: format!("language_model.{own}"), own, head: "language_model.".into() }
    }

    /// The one under which `shards` hold the embedding.
    pub fn find(embedding: &MatrixSpec, shards: &Shards) -> Self {
        let plain = Self::none(embedding);
        let mut bodies = Vec::new();
        for place in &embedding.places {
            let ending = place.tensor_name(0, "weight").replacen(&plain.own, "", 1);
            let found = shards.names().filter_map(|name| name.strip_suffix(&ending));
            bodies.extend(found.filter(|body| body.is_empty() || body.ends_with('.')));
        }
        bodies.retain(|body| !is_extra(body));
        let is_text = |body: &str| body.split('.').any(|word| TEXT_TOWERS.contains(&word));
        let best = bodies.iter().min_by_key(|body| (**body != plain.own, !is_text(body)));
        let Some(&body) = best else { return plain };
        // The head is inside the text model, beside it, or further out.
        let mut outward = body.rmatch_indices('.').map(|(dot, _)| &body[..=dot]);
        let head = outward.find(|head| shards.has(&format!("{head}{HEAD}.weight")));
        Self { body: body.into(), head: head.unwrap_or_default().into(), ..plain }
    }

    pub fn stored_name(&self, name: &str) -> String {
        match name.strip_prefix(&self.own) {
            Some(rest) => format!("{}{rest}", self.body),
            None => format!("{}{name}", self.head),
        }
    }

    /// Whether a stored tensor that the config has no place for shows that the two disagree.
    pub fn must_be_used(&self, name: &str, has_other_towers: bool) -> bool {
        if is_extra(name) || name.starts_with(&format!("{}{HEAD}.", self.head)) {
            return false;
        }
        let alone = !has_other_towers && self.body == self.own;
        alone || name.starts_with(&format!("{}layers.", self.body))
    }
}

/// Multi-token prediction, and frequencies that older checkpoints saved though they are derived.
pub fn is_extra(name: &str) -> bool {
    name.split('.').any(|word| word == "mtp") || name.ends_with("rotary_emb.inv_freq")
}
