//! `/v1/completions`.

use std::sync::Arc;

use axum::response::Response;
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::State;
use super::body::Body;
use super::error::Result;
use super::generation::{Accepted, Envelope, Format, Frame, spread, text_pieces};
use crate::error::require;
use crate::service::Service;
use crate::service::answer::{End, FinishReason, TokenReport, Update};
use crate::service::completion::Completion;
use crate::service::options::Options;

const CHAT_ONLY: &str = "is only for /v1/chat/completions";
const UNSUPPORTED: [(&str, &str); 5] = [
    ("suffix", "is not supported"),
    ("contrast_messages", CHAT_ONLY),
    ("documents", CHAT_ONLY),
    ("detect", CHAT_ONLY),
    ("response_format", CHAT_ONLY),
];

/// Describes the body for the specification.
#[derive(ToSchema)]
#[expect(dead_code)]
struct CompletionRequest {
    #[serde(flatten)]
    frame: Frame,
    #[serde(flatten)]
    completion: Completion,
    #[serde(flatten)]
    options: Options,
}

/// Continues raw prompts, or scores them.
#[utoipa::path(
    post,
    path = "/v1/completions",
    operation_id = "create_completion",
    request_body(content = CompletionRequest, example = json!({"prompt": "Paris is", "max_tokens": 8})),
    responses((status = 200, description = "The answer, or with `stream` its chunks and then `[DONE]`", content(
        (Envelope<CompletionChoice> = "application/json"),
        (Envelope<CompletionChoice> = "text/event-stream")
    )))
)]
pub async fn create(app: State, body: Body) -> Result<Response> {
    let shared = app.0.clone();
    let accepted = body.prepare(move |fields| {
        Accepted::new(&shared, &fields, &UNSUPPORTED, |options| {
            let best_of = fields.0.get("best_of");
            require!(
                best_of.is_none_or(|count| *count == 1 || *count == options.n.unwrap_or(1)),
                "best_of",
                "must equal `n`"
            );
            shared.service.complete(fields.read()?, options)
        })
    });
    accepted.await?.respond(&app, CompletionFormat(app.service.clone())).await
}

#[derive(Serialize, ToSchema)]
struct CompletionChoice {
    index: usize,
    text: String,
    #[schema(required)]
    logprobs: Option<CompletionLogprobs>,
    #[schema(required)]
    finish_reason: Option<FinishReason>,
}

/// The first token of an echoed prompt has null logprobs.
#[derive(Serialize, ToSchema)]
struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    #[schema(value_type = Vec<Option<std::collections::HashMap<String, f32>>>)]
    top_logprobs: Vec<Option<Map<String, Value>>>,
    /// In code points.
    text_offset: Vec<usize>,
}

struct CompletionFormat(Arc<Service>);

impl CompletionFormat {
    /// Part of a character is spelt as OpenAI does, so that such tokens stay distinct as keys.
    fn spell(&self, token: u32) -> String {
        let bytes = &self.0.tokenizer().piece(token).bytes;
        let escaped = |_| bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}"));
        std::str::from_utf8(bytes).map_or_else(escaped, str::to_owned)
    }

    fn logprobs(&self, tokens: &[TokenReport]) -> CompletionLogprobs {
        let evidence = || tokens.iter().map(|report| report.evidence.as_ref());
        let top = evidence().map(|evidence| {
            let (evidence, mut top) = (evidence?, Map::new());
            for &(token, logprob) in evidence.top.iter().chain([&(evidence.token, evidence.logprob)]) {
                // Harnesses compare these with `token_logprobs`, so they must print alike.
                top.entry(self.spell(token)).or_insert(f64::from(logprob).into());
            }
            Some(top)
        });
        CompletionLogprobs {
            tokens: tokens.iter().map(|report| self.spell(report.token)).collect(),
            token_logprobs: evidence().map(|evidence| Some(evidence?.logprob.into())).collect(),
            top_logprobs: top.collect(),
            text_offset: tokens.iter().map(|report| report.offset).collect(),
        }
    }
}

impl Format for CompletionFormat {
    type Choice = CompletionChoice;
    type Delta = CompletionChoice;
    const ID_PREFIX: &'static str = "cmpl";
    const OBJECTS: [&'static str; 2] = ["text_completion"; 2];

    fn whole(&self, index: usize, answer: Update, end: End) -> CompletionChoice {
        let logprobs = end.has_logprobs.then(|| self.logprobs(&answer.tokens));
        CompletionChoice { index, text: answer.content(), logprobs, finish_reason: Some(end.reason) }
    }

    fn deltas(&mut self, index: usize, update: Update) -> Vec<CompletionChoice> {
        let pieces = spread(text_pieces(&update.content()).collect(), &update.tokens).map(|(text, tokens)| {
            let logprobs = (!tokens.is_empty()).then(|| self.logprobs(tokens));
            CompletionChoice { index, text: text.unwrap_or_default(), logprobs, finish_reason: None }
        });
        let reason = update.end.as_ref().map(|end| end.reason);
        let last =
            reason.map(|_| CompletionChoice { index, text: String::new(), logprobs: None, finish_reason: reason });
        pieces.chain(last).collect()
    }
}
