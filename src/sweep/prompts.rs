//! A sweep's prompts. A very long one is made only once a sample that needs it has been admitted.

use anyhow::{Result, ensure};

use super::settings::Settings;
use super::setup::Setup;
use crate::archive::manifest::{PromptFacts, PromptSource};
use crate::archive::protocol::ids_sha256;
use crate::model::prompt::{Prompt, PromptMaker};
use crate::util::files;

/// Prompts up to this long are made at the start, in about a second, so that a text that is too
/// short for them is refused before any sample runs.
const MADE_AT_ONCE: usize = 1 << 17;

pub struct Prompts {
    /// `None` if no arm takes a prompt.
    maker: Option<PromptMaker>,
    /// The plan's real prompts.
    pub named: Vec<Prompt>,
    pub facts: Option<PromptFacts>,
}

impl Prompts {
    pub fn new(settings: &Settings, setup: &Setup, lengths: &[usize]) -> Result<Self> {
        let Some(mut maker) = setup.prompt_maker(settings)? else {
            let wanted = settings.prompt_file.is_some() || !settings.prompts.is_empty();
            ensure!(
                !wanted,
                "no arm takes the prompt: give a command {{prompt_file}} or {{token_ids}}"
            );
            return Ok(Self { maker: None, named: Vec::new(), facts: None });
        };
        let longest = lengths.iter().copied().filter(|&tokens| tokens <= MADE_AT_ONCE).max();
        let texts = settings.prompts.iter().map(|prompt| prompt.text.clone()).collect();
        let named = maker.prepare(longest.unwrap_or(1), texts)?;
        let mut sha256 = Vec::new();
        for &tokens in lengths {
            let prompt = (tokens <= MADE_AT_ONCE).then(|| maker.of_length(tokens)).transpose()?;
            sha256.push(prompt.map(|prompt| ids_sha256(&prompt.ids)));
        }
        sha256.extend(named.iter().map(|prompt| Some(ids_sha256(&prompt.ids))));
        let facts = PromptFacts {
            source: match &settings.prompt_file {
                _ if maker.is_seeded() => PromptSource::SeededIds,
                Some(_) => PromptSource::File,
                None => PromptSource::BuiltInText,
            },
            sha256,
            file_sha256: settings
                .prompt_file
                .as_deref()
                .map(files::read_text)
                .transpose()?
                .map(files::sha256),
        };
        Ok(Self { maker: Some(maker), named, facts: Some(facts) })
    }

    pub fn of_length(&mut self, tokens: usize) -> Result<Option<Prompt>> {
        self.maker.as_mut().map(|maker| maker.of_length(tokens)).transpose()
    }
}
