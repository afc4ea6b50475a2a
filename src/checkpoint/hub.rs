//! Downloading a model into the standard Hugging Face cache.

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::api::sync::{ApiBuilder, ApiError};
use hf_hub::{Cache, Repo, RepoType};

use super::shards::{self, INDEX, PICKLE_ADVICE, SINGLE};
use super::source::{self, Need};

const TOKENIZER_FILES: [&str; 5] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
];

pub struct Repository {
    repo: Repo,
    name: String,
}

impl Repository {
    /// `org/name` or `org/name@revision`.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        let word = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let valid =
            id.split('/').count() == 2 && id.split('/').chain(revision.split('/')).all(word);
        valid.then(|| Self {
            repo: Repo::with_revision(id.into(), RepoType::Model, revision.into()),
            name: text.into(),
        })
    }

    /// Returns the snapshot's folder, which is named after its commit.
    pub fn download(&self, need: Need) -> Result<PathBuf> {
        let config = self.fetch("config.json")?.with_context(|| {
            format!(
                "{} has no config.json: GGUF and other single-file repositories are not supported",
                self.name
            )
        })?;
        let snapshot = config.parent().context("the hub cache has no snapshot folder")?;
        let get = |name: &str| self.get(snapshot, name);
        if need == Need::Runnable {
            source::check_runnable(&config)?;
        }
        if need != Need::Config {
            for name in TOKENIZER_FILES {
                get(name)?;
            }
        }
        if matches!(need, Need::Weights | Need::Runnable) {
            if get(INDEX)? {
                for name in shards::indexed_names(&snapshot.join(INDEX))? {
                    ensure!(
                        get(&name)?,
                        "{} lacks the shard {name}{}",
                        self.name,
                        offline_advice()
                    );
                }
            } else if !get(SINGLE)? {
                bail!(
                    "{} has no {SINGLE}{}. If it has pytorch_model.bin, {PICKLE_ADVICE}",
                    self.name,
                    offline_advice()
                );
            }
        }
        Ok(snapshot.to_owned())
    }

    /// Whether the snapshot has `name`, downloading it if need be.
    fn get(&self, snapshot: &Path, name: &str) -> Result<bool> {
        // huggingface_hub's own record of a file that a commit lacks.
        let absent = self.folder().join(".no_exist").join(snapshot.file_name().unwrap_or_default());
        if snapshot.join(name).exists() || absent.join(name).exists() || offline() {
            return Ok(snapshot.join(name).exists());
        }
        let Some(path) = self.request(name)? else {
            let _ = std::fs::create_dir_all(&absent).and_then(|()| File::create(absent.join(name)));
            return Ok(false);
        };
        ensure!(
            path.starts_with(snapshot),
            "{} has a new commit on the hub: run the command again",
            self.name
        );
        Ok(true)
    }

    fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let pinned = self.folder().join("snapshots").join(self.repo.revision()).join(name);
        let cached =
            cache().repo(self.repo.clone()).get(name).or(pinned.exists().then_some(pinned));
        match cached {
            Some(path) => Ok(Some(path)),
            None if offline() => bail!("{} is not a folder{}", self.name, offline_advice()),
            None => self.request(name),
        }
    }

    fn request(&self, name: &str) -> Result<Option<PathBuf>> {
        let mut builder = ApiBuilder::from_cache(cache()).with_retries(3);
        if let Some(endpoint) = variable("HF_ENDPOINT") {
            builder = builder.with_endpoint(endpoint.trim_end_matches('/').into());
        }
        if let Some(token) = variable("HF_TOKEN") {
            builder = builder.with_token(Some(token));
        }
        builder
            .build()?
            .repo(self.repo.clone())
            .download(name)
            .map(Some)
            .or_else(|error| self.explain(error))
    }

    /// `Ok(None)` where the repository exists but lacks the file.
    fn explain(&self, error: ApiError) -> Result<Option<PathBuf>> {
        let name = &self.name;
        let ApiError::RequestError(request) = &error else {
            return Err(anyhow!(error).context(format!("cannot download {name}")));
        };
        let ureq::Error::Status(status, response) = request.as_ref() else {
            bail!(
                "{name} is not a folder, and the hub is unreachable ({request}): check the network and HF_ENDPOINT"
            );
        };
        match (status, response.header("x-error-code")) {
            (_, Some("GatedRepo")) | (403, None) => bail!(
                "{name} is gated (HTTP {status}): accept its terms on the hub and set HF_TOKEN to a token that may read it"
            ),
            (_, Some("RevisionNotFound")) => {
                bail!("{name}: that revision was not found on the hub: check its spelling")
            }
            (_, Some("RepoNotFound")) | (401, _) => bail!(
                "{name} is not a folder, and was not found on the hub: check its spelling, or set HF_TOKEN if it is private"
            ),
            (404, code) if code.is_some() || !response.get_url().ends_with("/config.json") => {
                Ok(None)
            }
            (404, _) => {
                bail!("{name} is not a folder, and was not found on the hub: check its spelling")
            }
            _ => bail!("the hub answered HTTP {status} for {name}: try again later"),
        }
    }

    fn folder(&self) -> PathBuf {
        cache().path().join(self.repo.folder_name())
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn cache() -> Cache {
    let user_cache = variable("XDG_CACHE_HOME").map(PathBuf::from);
    let user_cache =
        user_cache.unwrap_or_else(|| dirs::home_dir().unwrap_or_default().join(".cache"));
    let home = variable("HF_HOME").map_or(user_cache.join("huggingface"), PathBuf::from);
    let hub = variable("HF_HUB_CACHE").map_or(home.join("hub"), PathBuf::from);
    Cache::new(std::path::absolute(&hub).unwrap_or(hub))
}

fn offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

fn offline_advice() -> &'static str {
    if offline() {
        ", or it is not cached while HF_HUB_OFFLINE is set: unset that to download it"
    } else {
        ""
    }
}
