//! A tokenizer for a synthetic model. It spells text in bytes, and has a word for every other id.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::model::prompt::TOKENIZER;

const END: &str = "<|end|>";
const CHAT_TEMPLATE: &str = "{% for it in messages %}{{ it.role }}: {{ it.content }}\n{% endfor %}\
                             {% if add_generation_prompt %}assistant: {% endif %}";

/// A vocabulary that has no room for every byte gets no tokenizer.
pub fn write(vocabulary: usize, folder: &Path) -> Result<()> {
    let mut bytes: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    bytes.sort();
    if vocabulary < bytes.len() {
        return Ok(());
    }
    let (end, has_an_end) = (bytes.len(), vocabulary > bytes.len());
    let words = (end + 1..).map(|id| format!("Ġw{id}"));
    let tokens = bytes.into_iter().chain([END.into()]).chain(words).take(vocabulary);
    let ids: Map<_, _> = tokens.enumerate().map(|(id, token)| (token, id.into())).collect();
    let added = json!({
        "id": end, "content": END, "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    });
    let byte_level = ByteLevel::new(false, false, true);
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter(has_an_end.then_some(added)),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": []},
    });
    let config = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": has_an_end.then_some(END),
        "chat_template": CHAT_TEMPLATE,
    });
    fs::write(folder.join(TOKENIZER), tokenizer.to_string())?;
    Ok(fs::write(folder.join("tokenizer_config.json"), config.to_string())?)
}
