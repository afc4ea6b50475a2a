//! Prompts of an exact number of tokens.
//!
//! A large tokenizer takes hundreds of MiB, which would stay in the high-water mark of whichever
//! process loaded it. So it runs in a child, and only token ids come back.

mod text;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use tokenizers::Tokenizer;

use crate::{files, units};

pub const SUBCOMMAND: &str = "__tokenize";
pub const TOKENIZER: &str = "tokenizer.json";

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub folder: PathBuf,
    /// The text to cut, in place of the built-in one.
    pub file: Option<PathBuf>,
    pub lengths: Vec<usize>,
    /// Texts to encode whole.
    pub whole: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Prompt {
    pub ids: Vec<u32>,
    /// Absent where the ids are seeded for lack of a tokenizer.
    pub text: Option<String>,
}

/// One prompt for each of `lengths`, then one for each of `whole`.
pub fn build(request: &Request, vocabulary: Option<usize>) -> Result<Vec<Prompt>> {
    let tokenizer = request.folder.join(TOKENIZER);
    if !tokenizer.exists() {
        let Some(vocabulary) =
            vocabulary.filter(|_| request.file.is_none() && request.whole.is_empty())
        else {
            bail!(
                "{} is missing, and a prompt of text needs it: copy the model's tokenizer there",
                tokenizer.display()
            );
        };
        return Ok(request
            .lengths
            .iter()
            .map(|&len| Prompt { ids: seeded(len, vocabulary), text: None })
            .collect());
    }
    let mut child = Command::new(std::env::current_exe()?)
        .arg(SUBCOMMAND)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot start the tokenizer's process")?;
    child
        .stdin
        .take()
        .context("no pipe to the tokenizer")?
        .write_all(&serde_json::to_vec(request)?)?;
    let output = child.wait_with_output()?;
    let reply: Result<Vec<Prompt>, String> =
        serde_json::from_slice(&output.stdout).map_err(|_| {
            anyhow!(
                "{} could not be used ({}): download it again",
                tokenizer.display(),
                output.status
            )
        })?;
    let prompts = reply.map_err(anyhow::Error::msg)?;
    for (prompt, vocabulary) in
        prompts.iter().zip(std::iter::repeat(vocabulary).map_while(|size| size))
    {
        check_ids(&prompt.ids, vocabulary)
            .with_context(|| format!("{} does not fit this model", tokenizer.display()))?;
    }
    Ok(prompts)
}

pub fn seeded(len: usize, vocabulary: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..len).map(|_| rng.u32(..vocabulary as u32)).collect()
}

pub fn check_ids(ids: &[u32], vocabulary: usize) -> Result<()> {
    match ids.iter().position(|&id| id as usize >= vocabulary) {
        Some(at) => {
            bail!("token id {} (at index {at}) is outside the vocabulary of {vocabulary}", ids[at])
        }
        None => Ok(()),
    }
}

/// The child's side of `build`.
pub fn serve() -> Result<()> {
    let request = serde_json::from_reader(std::io::stdin().lock())?;
    let reply = tokenize(&request).map_err(|error| format!("{error:#}"));
    Ok(std::io::stdout().write_all(&serde_json::to_vec(&reply)?)?)
}

pub fn tokenize(request: &Request) -> Result<Vec<Prompt>> {
    let tokenizer = load(&request.folder.join(TOKENIZER))?;
    let encode = |text: &str| {
        tokenizer.encode(text, true).map_err(|error| anyhow!("cannot tokenize: {error}"))
    };
    let longest = request.lengths.iter().copied().max().unwrap_or(0);
    let own = request.file.as_deref().map(files::read_text).transpose()?;
    // Only as much is encoded as is needed, with some over, since the last token may be cut short.
    let mut bytes = 3 * longest + 256;
    let (text, encoding) = loop {
        let text = match &own {
            Some(own) => own[..own.floor_char_boundary(bytes)].to_owned(),
            None => text::at_least(bytes),
        };
        let encoding = encode(&text)?;
        let exhausted = own.as_ref().map_or(bytes > 100 * longest, |own| bytes >= own.len());
        if encoding.len() >= longest + 32 || exhausted {
            break (text, encoding);
        }
        bytes += bytes / 2;
    };
    ensure!(
        encoding.len() >= longest,
        "{} has {} tokens, but the longest prompt needs {}: use a longer text or shorter --tokens",
        request.file.as_deref().unwrap_or(Path::new("the built-in text")).display(),
        units::count(encoding.len()),
        units::count(longest)
    );
    let cut = request.lengths.iter().map(|&len| {
        let end = encoding.get_offsets()[..len].iter().map(|(_, end)| *end).max().unwrap_or(0);
        Ok(Prompt {
            ids: encoding.get_ids()[..len].to_vec(),
            text: Some(text[..text.floor_char_boundary(end)].into()),
        })
    });
    let whole = request
        .whole
        .iter()
        .map(|text| Ok(Prompt { ids: encode(text)?.get_ids().to_vec(), text: Some(text.clone()) }));
    cut.chain(whole).collect()
}

fn load(path: &Path) -> Result<Tokenizer> {
    let invalid =
        |error| anyhow!("{} is not a tokenizer ({error}): download it again", path.display());
    let mut tokenizer: Tokenizer = files::read_text(path)?.parse().map_err(invalid)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(invalid)?;
    Ok(tokenizer)
}
