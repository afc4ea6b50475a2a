//! The two requests that a download takes.
//!
//! The hf-hub crate reads a file's commit and hash from a ranged GET, where mirrors and caches may
//! leave them out. This asks with HEAD, as Python's huggingface_hub does.

use std::fs::File;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::{RedirectAuthHeaders, Request, Response};

const REDIRECTS: u32 = 5;

pub struct Client {
    pub endpoint: String,
    pub token: Option<String>,
    /// The model as the user named it.
    pub model: String,
}

pub struct Metadata {
    pub commit: String,
    /// The file's name among the cache's blobs: the SHA-256 of a large one.
    pub etag: String,
    pub bytes: Option<u64>,
}

impl Client {
    fn request(&self, method: &str, path: &str, redirects: u32) -> Request {
        let local = ["//127.0.0.1", "//localhost", "//[::1]"]
            .iter()
            .any(|host| self.endpoint.contains(host));
        let agent = ureq::builder()
            .try_proxy_from_env(!local)
            .redirects(redirects)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Duration::from_secs(20))
            .timeout_read(Duration::from_secs(300))
            .user_agent(concat!("ssd-bench/", env!("CARGO_PKG_VERSION")))
            .build();
        let request = agent
            .request(method, &format!("{}{path}", self.endpoint))
            .set("Accept-Encoding", "identity");
        self.token.iter().fold(request, |request, token| {
            request.set("Authorization", &format!("Bearer {token}"))
        })
    }

    /// `None` where the repository exists but lacks the file.
    fn send(&self, request: Request) -> Result<Option<Response>> {
        let model = &self.model;
        let (status, response) = match request.call() {
            Ok(response) => return Ok(Some(response)),
            Err(ureq::Error::Status(status, response)) => (status, response),
            Err(ureq::Error::Transport(error)) => bail!(
                "{model} is not a folder, and the hub is unreachable ({}): check the network and HF_ENDPOINT",
                error.kind()
            ),
        };
        match (status, response.header("x-error-code")) {
            (_, Some("GatedRepo")) | (403, _) => bail!(
                "{model} is gated (HTTP {status}): accept its terms on the hub and set HF_TOKEN to a token that may read it"
            ),
            (_, Some("RevisionNotFound")) => {
                bail!("{model}: that revision was not found on the hub: check its spelling")
            }
            (404, Some("EntryNotFound")) => Ok(None),
            // A mirror may not say what it lacks, but every model has a config.
            (404, None) if !response.get_url().ends_with("/config.json") => Ok(None),
            (401 | 404, _) => bail!(
                "{model} is not a folder, and was not found on the hub: check its spelling, or set HF_TOKEN if it is private"
            ),
            _ => bail!("the hub answered HTTP {status} for {model}: try again later"),
        }
    }

    pub fn metadata(&self, path: &str) -> Result<Option<Metadata>> {
        let mut path = path.to_owned();
        for _ in 0..REDIRECTS {
            let Some(response) = self.send(self.request("HEAD", &path, 0))? else {
                return Ok(None);
            };
            // A redirect within the hub is a renamed model. One that leaves it has the headers.
            if let Some(next) = response.header("location").filter(|next| next.starts_with('/')) {
                path = next.into();
                continue;
            }
            // Both become file names.
            let name = |headers: &[&str]| {
                let value =
                    headers.iter().find_map(|header| response.header(header)).unwrap_or_default();
                let value = value.trim_start_matches("W/").trim_matches('"');
                let plain = !value.is_empty()
                    && value.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
                ensure!(
                    plain,
                    "the answer for {} has no usable {}: is HF_ENDPOINT a hub?",
                    self.model,
                    headers[0]
                );
                Ok(value.to_owned())
            };
            let length = response.header("content-length").filter(|_| response.status() == 200);
            let bytes =
                response.header("x-linked-size").or(length).and_then(|size| size.parse().ok());
            return Ok(Some(Metadata {
                commit: name(&["x-repo-commit"])?,
                etag: name(&["x-linked-etag", "etag"])?,
                bytes,
            }));
        }
        bail!("the hub redirects {} in a circle", self.model)
    }

    /// Continues from whatever `file` already holds.
    pub fn append(&self, path: &str, bytes: Option<u64>, file: &File) -> Result<()> {
        let held = Some(file.metadata()?.len()).filter(|&held| held > 0 && Some(held) < bytes);
        let request = held.iter().fold(self.request("GET", path, REDIRECTS), |request, held| {
            request.set("Range", &format!("bytes={held}-"))
        });
        let response =
            self.send(request)?.with_context(|| format!("{path} has gone from the hub"))?;
        let kept = held.filter(|_| response.status() == 206).unwrap_or(0);
        file.set_len(kept)?;
        let style = ProgressStyle::with_template(
            "{bar:24} {bytes}/{total_bytes} {bytes_per_sec} {wide_msg}",
        )?;
        let name = path.rsplit('/').next().unwrap_or(path).to_owned();
        let progress = ProgressBar::new(bytes.unwrap_or(0))
            .with_style(style)
            .with_position(kept)
            .with_message(name);
        let copied = io::copy(&mut response.into_reader(), &mut progress.wrap_write(file));
        progress.finish_and_clear();
        let whole =
            bytes.is_none_or(|bytes| copied.as_ref().is_ok_and(|copied| kept + copied == bytes));
        let advice = || {
            format!("the download of {path} stopped early: run the command again to continue it")
        };
        copied.with_context(advice)?;
        ensure!(whole, advice());
        Ok(())
    }
}
