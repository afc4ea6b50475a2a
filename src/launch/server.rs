//! Talking to an OpenAI-compatible server on the loopback interface.

use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::archive::log::Reply;
use crate::archive::plan::Api;
use crate::files;

const REPLY_BYTES: u64 = 4 << 20;
const MESSAGE_CHARACTERS: usize = 2000;

#[derive(Clone)]
pub struct Request {
    pub port: u16,
    pub ready_path: Option<String>,
    pub api: Api,
    pub prompt: String,
    pub generate: usize,
    pub extra: serde_json::Map<String, Value>,
}

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
        .context("no free loopback port")?
        .local_addr()?
        .port())
}

impl Request {
    /// No proxy and no redirect can lead it off this machine.
    fn to(&self, method: &str, path: &str) -> ureq::Request {
        let agent = ureq::builder().try_proxy_from_env(false).redirects(0).build();
        agent.request(method, &format!("http://127.0.0.1:{}{path}", self.port))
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
        (200..300).contains(&status)
    }

    pub fn send(&self) -> Reply {
        let mut body = json!({"max_tokens": self.generate, "temperature": 0, "stream": false});
        let path = match self.api {
            Api::Completion => {
                body["prompt"] = json!(self.prompt);
                "/v1/completions"
            }
            Api::Chat => {
                body["messages"] = json!([{"role": "user", "content": self.prompt}]);
                "/v1/chat/completions"
            }
        };
        self.extra.iter().for_each(|(key, value)| body[key] = value.clone());
        let response = match self.to("POST", path).send_json(body) {
            Ok(response) | Err(ureq::Error::Status(_, response)) => response,
            Err(ureq::Error::Transport(error)) => {
                return broken(format!("the request got no answer ({})", error.kind()));
            }
        };
        let (status, mut bytes) = (response.status(), Vec::new());
        if let Err(error) = response.into_reader().take(REPLY_BYTES).read_to_end(&mut bytes) {
            return broken(format!("the answer was cut off ({error})"));
        }
        read_reply(status, &String::from_utf8_lossy(&bytes))
    }
}

fn broken(message: String) -> Reply {
    Reply::Broken { message }
}

fn read_reply(status: u16, body: &str) -> Reply {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    let text_at = |pointer| json.pointer(pointer).and_then(Value::as_str);
    let count_at =
        |pointer| json.pointer(pointer).and_then(Value::as_u64).map(|count| count as usize);
    let short = |text: &str| text.chars().take(MESSAGE_CHARACTERS).collect::<String>();
    if !(200..300).contains(&status) {
        let message =
            ["/error/message", "/error", "/message", "/detail"].into_iter().find_map(text_at);
        return Reply::Refused { status, message: short(message.unwrap_or(body).trim()) };
    }
    let places = [
        "/choices/0/text",
        "/choices/0/message/reasoning_content",
        "/choices/0/message/reasoning",
        "/choices/0/message/content",
    ];
    let parts: Vec<_> = places.into_iter().filter_map(text_at).collect();
    if parts.is_empty() {
        return broken(format!("the answer holds no completion: {}", short(body)));
    }
    let text = parts.concat();
    Reply::Completed {
        text_sha256: files::sha256(&text),
        text: short(&text),
        prompt_tokens: count_at("/usage/prompt_tokens"),
        cached_tokens: count_at("/usage/prompt_tokens_details/cached_tokens")
            .or(count_at("/timings/cache_n")),
        prefill_seconds: json
            .pointer("/timings/prompt_ms")
            .and_then(Value::as_f64)
            .map(|ms| ms / 1000.0),
    }
}
