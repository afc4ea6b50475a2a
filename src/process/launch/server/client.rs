//! Talking to an OpenAI-compatible server on the loopback interface.

use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::reply;
use crate::archive::plan::Api;
use crate::archive::serving::Reply;

/// Room for the log-probabilities of the longest decode that a plan may ask for.
const REPLY_BYTES: u64 = 64 << 20;
/// More than two tokens can be tied. Five is the most that OpenAI's completions allow.
const RANKED_TOKENS: usize = 5;
const LISTING_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Client {
    pub port: u16,
    pub ready_path: Option<String>,
    pub api: Api,
    pub api_key: Option<String>,
    pub model: Option<String>,
    pub log_probabilities: LogProbabilities,
    /// The plan's own fields, which outrank all others.
    pub extra: Map<String, Value>,
}

/// The ways to ask for the likeliest tokens, in the order in which they are tried.
#[derive(Clone, Copy, PartialEq)]
pub enum LogProbabilities {
    /// As OpenAI's completions have it.
    Count,
    /// As its chat has it, and mlx-lm's completions too.
    Flag,
    NotAsked,
}

pub fn free_port() -> Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("no free loopback port")?;
    Ok(listener.local_addr()?.port())
}

/// No proxy and no redirect can lead it off this machine.
pub fn loopback(port: u16, method: &str, path: &str) -> ureq::Request {
    let agent = ureq::builder().try_proxy_from_env(false).redirects(0).build();
    agent.request(method, &format!("http://127.0.0.1:{port}{path}"))
}

impl LogProbabilities {
    pub fn first_for(api: Api) -> Self {
        if api == Api::Chat { Self::Flag } else { Self::Count }
    }

    pub fn next(self) -> Option<Self> {
        match self {
            Self::Count => Some(Self::Flag),
            Self::Flag => Some(Self::NotAsked),
            Self::NotAsked => None,
        }
    }
}

impl Client {
    fn to(&self, method: &str, path: &str) -> ureq::Request {
        let request = loopback(self.port, method, path);
        match &self.api_key {
            Some(key) => request.set("Authorization", &format!("Bearer {key}")),
            None => request,
        }
    }

    pub fn is_ready(&self) -> bool {
        let status = |path| match self.to("GET", path).timeout(Duration::from_secs(5)).call() {
            Ok(response) | Err(ureq::Error::Status(_, response)) => response.status(),
            Err(ureq::Error::Transport(_)) => 0,
        };
        let status =
            match (status(self.ready_path.as_deref().unwrap_or("/health")), &self.ready_path) {
                (404, None) => status("/v1/models"),
                (status, _) => status,
            };
        // A server that wants another key is up, and its answer to the request will say so.
        (200..300).contains(&status) || status == 401
    }

    /// The model that the server lists under one of `known_names`, or the only one that it lists.
    pub fn listed_model(&self, known_names: &[String]) -> Option<String> {
        let listing: Value =
            self.to("GET", "/v1/models").timeout(LISTING_TIMEOUT).call().ok()?.into_json().ok()?;
        let ids: Vec<_> =
            listing["data"].as_array()?.iter().filter_map(|model| model["id"].as_str()).collect();
        let known = ids.iter().find(|id| known_names.iter().any(|name| name == *id));
        known.or(ids.first().filter(|_| ids.len() == 1)).map(|id| (*id).to_owned())
    }

    pub fn send(&self, prompt: &Value, generate: usize) -> Reply {
        let mut body = json!({"max_tokens": generate, "temperature": 0, "stream": false});
        let path = match self.api {
            Api::Completion | Api::LlamaServer => {
                body["prompt"] = json!(prompt);
                "/v1/completions"
            }
            Api::Chat => {
                body["messages"] = json!([{"role": "user", "content": prompt}]);
                "/v1/chat/completions"
            }
        };
        if let Some(model) = &self.model {
            body["model"] = json!(model);
        }
        match self.log_probabilities {
            _ if self.extra.contains_key("logprobs") => {}
            LogProbabilities::Count => body["logprobs"] = json!(RANKED_TOKENS),
            LogProbabilities::Flag => {
                (body["logprobs"], body["top_logprobs"]) = (json!(true), json!(RANKED_TOKENS))
            }
            LogProbabilities::NotAsked => {}
        }
        self.extra.iter().for_each(|(key, value)| body[key] = value.clone());

        let response = match self.to("POST", path).send_json(body) {
            Ok(response) | Err(ureq::Error::Status(_, response)) => response,
            Err(ureq::Error::Transport(error)) => {
                return Reply::Broken {
                    message: format!("the request got no answer ({})", error.kind()),
                };
            }
        };
        let (status, mut bytes) = (response.status(), Vec::new());
        if let Err(error) = response.into_reader().take(REPLY_BYTES).read_to_end(&mut bytes) {
            return Reply::Broken { message: format!("the answer was cut off ({error})") };
        }
        reply::read(status, &String::from_utf8_lossy(&bytes))
    }
}
