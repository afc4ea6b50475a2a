//! The text model's config, inside that of a model that also sees or hears.

use serde_json::{Map, Value};

use super::config::{Config, QUANTIZATION, SYNTHETIC};

/// The keys under which published configs nest it. `thinker_config` nests it once more.
const KEYS: [&str; 6] = [
    "text_config",
    "llm_config",
    "language_config",
    "language_model_config",
    "text_model_config",
    "thinker_config",
];
/// What the outer config may say on the text model's behalf.
const INHERITED: [&[&str]; 4] =
    [&["model_type"], &["dtype", "torch_dtype"], &QUANTIZATION, &[SYNTHETIC]];
const TIED: &str = "tie_word_embeddings";

fn nesting_key(values: &Map<String, Value>) -> Option<&'static str> {
    let holds_settings = |key: &&str| {
        values.get(*key).and_then(Value::as_object).is_some_and(|inner| !inner.is_empty())
    };
    KEYS.into_iter().find(holds_settings)
}

impl Config {
    pub fn is_nested(&self) -> bool {
        nesting_key(&self.values).is_some()
    }

    pub fn text_model(&self) -> Self {
        let Some(key) = nesting_key(&self.values) else { return self.clone() };
        let mut inner = self.section(key);
        for keys in INHERITED {
            if keys.iter().any(|key| inner.get(key).is_some()) {
                continue;
            }
            for &key in keys {
                inner.values.extend(self.get(key).map(|value| (key.to_owned(), value.clone())));
            }
        }
        if self.get(TIED) == Some(&Value::Bool(true)) {
            inner.values.insert(TIED.into(), true.into());
        }
        inner.text_model()
    }

    /// Changes the text model's own keys, wherever they lie.
    pub fn edit_text_model(&mut self, edit: impl FnOnce(&mut Map<String, Value>)) {
        fn descend(values: &mut Map<String, Value>, edit: impl FnOnce(&mut Map<String, Value>)) {
            match nesting_key(values).and_then(|key| values.get_mut(key)?.as_object_mut()) {
                Some(inner) => descend(inner, edit),
                None => edit(values),
            }
        }
        descend(&mut self.values, edit);
    }
}
