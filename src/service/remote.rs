//! A client for another model, at any OpenAI-compatible endpoint.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

const ATTEMPTS: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const TIMEOUT: Duration = Duration::from_secs(600);

pub struct Remote {
    agent: ureq::Agent,
    url: String,
    model: Option<String>,
    key: Option<String>,
    slots: Semaphore,
}

/// A failed attempt, and whether another could go better.
enum Failure {
    Passing(anyhow::Error, Option<Duration>),
    Final(anyhow::Error),
}

impl Remote {
    /// `base` ends where OpenAI's does, as in `http://localhost:8000/v1`.
    pub fn new(base: &str, model: Option<String>, key: Option<String>, concurrency: usize) -> Self {
        let agent = ureq::builder().timeout(TIMEOUT).redirects(0).build();
        let url = format!("{}/chat/completions", base.trim_end_matches('/'));
        Self { agent, url, model, key, slots: Semaphore::new(concurrency) }
    }

    /// The reply to a chat request, which is tried again after overload or a broken connection.
    pub async fn chat(&self, mut request: Value) -> Result<String> {
        self.model.iter().for_each(|model| request["model"] = json!(model));
        let _slot = self.slots.acquire().await?;
        let mut attempt = 0;
        loop {
            let post = self
                .key
                .iter()
                .fold(self.agent.post(&self.url), |post, key| post.set("Authorization", &format!("Bearer {key}")));
            let body = request.clone();
            attempt += 1;
            match tokio::task::spawn_blocking(move || send(post, &body)).await? {
                Ok(reply) => return Ok(reply),
                Err(Failure::Passing(_, pause)) if attempt < ATTEMPTS => {
                    tokio::time::sleep(pause.unwrap_or(FIRST_PAUSE * (1 << attempt)).min(LONGEST_PAUSE)).await;
                }
                Err(Failure::Passing(error, _) | Failure::Final(error)) => {
                    return Err(error).context("the endpoint failed");
                }
            }
        }
    }
}

fn send(post: ureq::Request, body: &Value) -> Result<String, Failure> {
    match post.send_json(body) {
        Ok(response) => {
            let reply: Value = response.into_json().map_err(|error| Failure::Passing(error.into(), None))?;
            let message =
                reply["choices"][0].get("message").ok_or(Failure::Final(anyhow!("its reply has no message")))?;
            Ok(message["content"].as_str().unwrap_or_default().trim().to_owned())
        }
        Err(ureq::Error::Status(status, response)) => {
            let pause =
                response.header("retry-after").and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
            let reply: Value = response.into_json().unwrap_or_default();
            let error = anyhow!("status {status}: {}", reply["error"]["message"]);
            Err(if matches!(status, 408 | 429 | 500..) {
                Failure::Passing(error, pause)
            } else {
                Failure::Final(error)
            })
        }
        Err(error) if matches!(error.kind(), ureq::ErrorKind::InvalidUrl | ureq::ErrorKind::UnknownScheme) => {
            Err(Failure::Final(error.into()))
        }
        Err(error) => Err(Failure::Passing(error.into(), None)),
    }
}
