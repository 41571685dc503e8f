//! `/v1/chat/completions`.

use std::collections::HashMap;
use std::sync::Arc;

use axum::response::Response;
use rand::distr::{Alphanumeric, SampleString};
use serde::Serialize;
use utoipa::ToSchema;

use super::State;
use super::body::Body;
use super::error::Result;
use super::generation::{Accepted, Envelope, Format, Frame, spread, text_pieces};
use crate::service::Service;
use crate::service::answer::{End, FinishReason, TokenReport, Update};
use crate::service::chat::Chat;
use crate::service::detection::Detection;
use crate::service::options::Options;
use crate::text::message::{FunctionCall, Role, ToolCall, ToolKind};
use crate::text::reply::{MISTRAL_ID_LENGTH, Part};

const UNSUPPORTED: [(&str, &str); 2] = [("functions", "use `tools`"), ("function_call", "use `tool_choice`")];

/// Describes the body for the specification. Its parts are read one by one, so that errors can name their field.
#[derive(ToSchema)]
#[expect(dead_code)]
struct ChatRequest {
    #[serde(flatten)]
    frame: Frame,
    #[serde(flatten)]
    chat: Chat,
    #[serde(flatten)]
    options: Options,
}

/// Answers a conversation.
#[utoipa::path(
    post,
    path = "/v1/chat/completions",
    operation_id = "create_chat_completion",
    request_body(content = ChatRequest, example = json!({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16})),
    responses((status = 200, description = "The answer, or with `stream` its chunks and then `[DONE]`", content(
        (Envelope<ChatChoice> = "application/json"),
        (Envelope<ChatDeltaChoice> = "text/event-stream")
    )))
)]
pub async fn create(app: State, body: Body) -> Result<Response> {
    let shared = app.0.clone();
    let accepted = body.prepare(move |fields| {
        Accepted::new(&shared, &fields, &UNSUPPORTED, |options| shared.service.chat(fields.read()?, options))
    });
    accepted.await?.respond(&app, ChatFormat { service: app.service.clone(), calls_sent: HashMap::new() }).await
}

#[derive(Serialize, ToSchema)]
struct ChatChoice {
    index: usize,
    message: Reply,
    #[schema(required)]
    logprobs: Option<ChatLogprobs>,
    finish_reason: FinishReason,
    /// With `detect`.
    #[serde(skip_serializing_if = "Option::is_none")]
    detection: Option<Detection>,
}

#[derive(Serialize, ToSchema)]
struct Reply {
    role: Role,
    #[schema(required)]
    content: Option<String>,
    #[schema(required)]
    refusal: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<ToolCall>>,
}

#[derive(Default, Serialize, ToSchema)]
struct ChatDeltaChoice {
    index: usize,
    delta: Delta,
    #[schema(required)]
    logprobs: Option<ChatLogprobs>,
    #[schema(required)]
    finish_reason: Option<FinishReason>,
    /// With `detect`, in the last chunk and without `tokens`.
    #[serde(skip_serializing_if = "Option::is_none")]
    detection: Option<Detection>,
}

#[derive(Default, Serialize, ToSchema)]
struct Delta {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<Role>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<CallDelta>>,
}

/// Only a call's first delta has its id, type and name: clients join the strings of later ones.
#[derive(Serialize, ToSchema)]
struct CallDelta {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<ToolKind>,
    function: FunctionDelta,
}

#[derive(Serialize, ToSchema)]
struct FunctionDelta {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

#[derive(Serialize, ToSchema)]
struct ChatLogprobs {
    content: Vec<TokenLogprob>,
    #[schema(required)]
    refusal: Option<Vec<TokenLogprob>>,
}

#[derive(Serialize, ToSchema)]
struct Alternative {
    token: String,
    /// Under the contrasted distribution, before temperature. -9999 for a token that the cut rules out.
    logprob: f32,
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

#[derive(Serialize, ToSchema)]
struct TokenLogprob {
    #[serde(flatten)]
    chosen: Alternative,
    top_logprobs: Vec<Alternative>,
    original_logprob: f32,
    /// Null when contrast is off.
    #[schema(required)]
    weak_logprob: Option<f32>,
    /// Whether contrast overruled the original's first choice here.
    changed: bool,
}

struct ChatFormat {
    service: Arc<Service>,
    /// For each choice whose stream has begun.
    calls_sent: HashMap<usize, usize>,
}

/// Ends in as many random characters as Mistral's templates read of it.
fn call_id() -> String {
    format!("call_{}", Alphanumeric.sample_string(&mut rand::rng(), 2 * MISTRAL_ID_LENGTH))
}

impl ChatFormat {
    fn logprobs(&self, tokens: &[TokenReport]) -> ChatLogprobs {
        let alternative = |&(token, logprob): &(u32, f32)| {
            let bytes = self.service.tokenizer().piece(token).bytes.to_vec();
            Alternative { token: String::from_utf8_lossy(&bytes).into_owned(), logprob, bytes }
        };
        let entry = |report: &TokenReport| {
            report.evidence.as_ref().map(|evidence| TokenLogprob {
                chosen: alternative(&(evidence.token, evidence.logprob)),
                top_logprobs: evidence.top.iter().map(alternative).collect(),
                original_logprob: evidence.original.logprob,
                weak_logprob: evidence.weak.map(|weak| weak.logprob),
                changed: report.changed,
            })
        };
        ChatLogprobs { content: tokens.iter().filter_map(entry).collect(), refusal: None }
    }
}

fn call_deltas(index: usize, call: &FunctionCall) -> impl Iterator<Item = Delta> {
    text_pieces(&call.arguments).enumerate().map(move |(piece, arguments)| {
        let first = piece == 0;
        let function = FunctionDelta { name: first.then(|| call.name.clone()), arguments };
        let call = CallDelta { index, id: first.then(call_id), kind: first.then_some(ToolKind::Function), function };
        Delta { tool_calls: Some(vec![call]), ..Delta::default() }
    })
}

impl Format for ChatFormat {
    type Choice = ChatChoice;
    type Delta = ChatDeltaChoice;
    const ID_PREFIX: &'static str = "chatcmpl";
    const OBJECTS: [&'static str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn whole(&self, index: usize, answer: Update, end: End) -> ChatChoice {
        let mut message =
            Reply { role: Role::Assistant, content: None, refusal: None, reasoning_content: None, tool_calls: None };
        for part in answer.parts {
            match part {
                Part::Content(text) => *message.content.get_or_insert_default() += &text,
                Part::Reasoning(text) => *message.reasoning_content.get_or_insert_default() += &text,
                Part::Call(function) => {
                    message.tool_calls.get_or_insert_default().push(ToolCall {
                        id: call_id(),
                        kind: Some(ToolKind::Function),
                        function,
                    });
                }
            }
        }
        if message.tool_calls.is_none() {
            message.content.get_or_insert_default();
        }
        let logprobs = end.has_logprobs.then(|| self.logprobs(&answer.tokens));
        ChatChoice { index, message, logprobs, finish_reason: end.reason, detection: end.detection }
    }

    fn deltas(&mut self, index: usize, update: Update) -> Vec<ChatDeltaChoice> {
        let choice = |delta| ChatDeltaChoice { index, delta, ..ChatDeltaChoice::default() };
        let mut choices = Vec::new();
        let calls_sent = self.calls_sent.entry(index).or_insert_with(|| {
            choices.push(choice(Delta {
                role: Some(Role::Assistant),
                content: Some(String::new()),
                ..Delta::default()
            }));
            0
        });
        let mut deltas = Vec::new();
        for part in &update.parts {
            match part {
                Part::Content(text) => {
                    deltas.extend(text_pieces(text).map(|text| Delta { content: Some(text), ..Delta::default() }))
                }
                Part::Reasoning(text) => {
                    deltas.extend(
                        text_pieces(text).map(|text| Delta { reasoning_content: Some(text), ..Delta::default() }),
                    );
                }
                Part::Call(call) => {
                    deltas.extend(call_deltas(*calls_sent, call));
                    *calls_sent += 1;
                }
            }
        }
        choices.extend(spread(deltas, &update.tokens).map(|(delta, tokens)| ChatDeltaChoice {
            logprobs: (!tokens.is_empty()).then(|| self.logprobs(tokens)),
            ..choice(delta.unwrap_or_default())
        }));
        choices.extend(update.end.map(|End { reason, mut detection, .. }| {
            detection.iter_mut().for_each(|detection| detection.findings.tokens = None);
            ChatDeltaChoice { finish_reason: Some(reason), detection, ..choice(Delta::default()) }
        }));
        choices
    }
}
