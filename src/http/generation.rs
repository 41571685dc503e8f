//! What the chat and completion routes share: the request's frame, and the answer's envelope, whole or streamed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, future, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::App;
use super::body::Fields;
use super::error::{ErrorResponse, Result};
use super::models::PLAIN_SUFFIX;
use crate::engine::Admission;
use crate::error::Error;
use crate::service::answer::{Answer, ContrastReport, End, Prepared, TokenCounts, Update};
use crate::service::off_thread;
use crate::service::options::Options;

const CONTRAST_FIELDS: [&str; 4] = ["contrast", "contrast_alpha", "contrast_beta", "contrast_messages"];
/// With these two bounds, an event stays under the 64 KiB that some clients can read.
const EVENT_TEXT_BYTES: usize = 4096;
const EVENT_TOKENS: usize = 2;

#[derive(Deserialize, ToSchema)]
pub struct Frame {
    /// Absent means the served model.
    model: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
}

#[derive(Deserialize, ToSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

impl Usage {
    pub fn add(&mut self, counts: TokenCounts) {
        self.prompt_tokens += counts.prompt;
        self.completion_tokens += counts.completion;
        self.total_tokens += counts.prompt + counts.completion;
        self.prompt_tokens_details.cached_tokens += counts.cached;
    }
}

#[derive(Serialize, ToSchema)]
pub struct Envelope<Choice> {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    choices: Vec<Choice>,
    /// In a stream, only in the chunk that `include_usage` adds.
    #[schema(required)]
    usage: Option<Usage>,
    /// Null when contrast is off. In a stream, only each choice's last chunk has the key.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<ContrastReport>)]
    contrast: Option<Option<ContrastReport>>,
}

/// How a route writes its choices.
pub trait Format: Send + 'static {
    type Choice: Serialize;
    type Delta: Serialize;
    const ID_PREFIX: &'static str;
    /// The `object` of a whole answer, and of a chunk.
    const OBJECTS: [&'static str; 2];

    fn whole(&self, index: usize, answer: Update, end: End) -> Self::Choice;
    fn deltas(&mut self, index: usize, update: Update) -> Vec<Self::Delta>;
}

/// A request that is ready for the engine.
pub struct Accepted {
    prepared: Prepared,
    frame: Frame,
    model: String,
}

fn asks_nothing(value: &Value) -> bool {
    [json!(""), json!(false), json!([]), json!("none"), json!({"type": "text"})].contains(value)
}

impl Accepted {
    /// Reads the shared fields, refuses the `unsupported` ones with their advice, and calls `prepare`.
    pub fn new(
        app: &App,
        fields: &Fields,
        unsupported: &[(&str, &str)],
        prepare: impl FnOnce(&Options) -> Result<Prepared, Error>,
    ) -> Result<Self, Error> {
        for name in fields.0.keys() {
            if name.to_lowercase().starts_with("contrast") && !CONTRAST_FIELDS.contains(&name.as_str()) {
                return Err(Error::invalid(name, format!("is not a field; these are: {}", CONTRAST_FIELDS.join(", "))));
            }
            if let Some((_, advice)) =
                unsupported.iter().find(|(field, _)| field == name && !asks_nothing(&fields.0[name]))
            {
                return Err(Error::invalid(name, advice));
            }
        }
        let (mut frame, mut options): (Frame, Options) = (fields.read()?, fields.read()?);
        let model = app.model_name(frame.model.take())?;
        if model.ends_with(PLAIN_SUFFIX) {
            options.contrast = Some(false);
        }
        Ok(Self { prepared: prepare(&options)?, frame, model })
    }

    pub async fn respond<F: Format>(self, app: &Arc<App>, format: F) -> Result<Response> {
        let Self { prepared, frame, model } = self;
        let answers = prepared.start(Admission::Refuse).await?;
        let streamed = frame.stream == Some(true);
        let id = format!("{}-{}", F::ID_PREFIX, uuid::Uuid::new_v4().simple());
        let head =
            Head { id, object: F::OBJECTS[usize::from(streamed)], created: chrono::Utc::now().timestamp(), model };
        if streamed {
            let include_usage = frame.stream_options.is_some_and(|options| options.include_usage == Some(true));
            let writer = EventWriter { head, format, usage: include_usage.then(Usage::default) };
            let events = Sse::new(writer.stream(answers).map(Ok::<_, Infallible>));
            // Asks nginx not to buffer the stream.
            let unbuffered = [("x-accel-buffering", "no")];
            return Ok(match app.settings.stream_keep_alive.map(|seconds| Duration::from_secs(seconds.get())) {
                Some(interval) => (unbuffered, events.keep_alive(KeepAlive::new().interval(interval))).into_response(),
                None => (unbuffered, events).into_response(),
            });
        }
        let answers = future::try_join_all(answers.into_iter().map(Answer::collect)).await?;
        // Thousands of logprobs take a while to write.
        Ok(off_thread(move || Ok(Json(whole(&head, &format, answers)).into_response())).await?)
    }
}

struct Head {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
}

impl Head {
    fn wrap<C>(&self, choices: Vec<C>, usage: Option<Usage>, contrast: Option<Option<ContrastReport>>) -> Envelope<C> {
        let (id, model) = (self.id.clone(), self.model.clone());
        Envelope { id, object: self.object, created: self.created, model, choices, usage, contrast }
    }
}

fn whole<F: Format>(head: &Head, format: &F, answers: Vec<(Update, End)>) -> Envelope<F::Choice> {
    let mut usage = Usage::default();
    answers.iter().for_each(|(_, end)| usage.add(end.usage));
    let reports = answers.iter().filter_map(|(_, end)| end.contrast.clone());
    let contrast =
        reports.reduce(|all, one| ContrastReport { changed_tokens: all.changed_tokens + one.changed_tokens, ..all });
    let choices = answers.into_iter().enumerate().map(|(index, (answer, end))| format.whole(index, answer, end));
    head.wrap(choices.collect(), Some(usage), Some(contrast))
}

fn event(data: &impl Serialize) -> Event {
    Event::default().json_data(data).expect("our types serialise")
}

/// Writes the events of a stream.
struct EventWriter<F> {
    head: Head,
    format: F,
    /// The running total, if the client asked for it.
    usage: Option<Usage>,
}

impl<F: Format> EventWriter<F> {
    fn stream(self, answers: Vec<Answer>) -> impl stream::Stream<Item = Event> {
        let updates = stream::select_all(answers.into_iter().enumerate().map(|(index, answer)| {
            stream::unfold(answer, move |mut answer| async move { Some(((index, answer.next().await?), answer)) })
                .boxed()
        }));
        let batches = stream::unfold(Some((self, updates)), |state| async move {
            let (mut writer, mut updates) = state?;
            Some(match updates.next().await {
                Some((index, Ok(update))) => (writer.chunks(index, update), Some((writer, updates))),
                Some((_, Err(error))) => (vec![event(&ErrorResponse::from(error))], None),
                None => (writer.ending(), None),
            })
        });
        batches.flat_map(stream::iter)
    }

    fn chunks(&mut self, index: usize, update: Update) -> Vec<Event> {
        let mut contrast = update.end.as_ref().map(|end| end.contrast.clone());
        self.usage.iter_mut().zip(&update.end).for_each(|(usage, end)| usage.add(end.usage));
        let deltas = self.format.deltas(index, update);
        let last = deltas.len();
        let chunk = |(n, delta)| event(&self.head.wrap(vec![delta], None, contrast.take_if(|_| n == last)));
        (1..).zip(deltas).map(chunk).collect()
    }

    fn ending(&self) -> Vec<Event> {
        let totals = self.usage.map(|usage| event(&self.head.wrap(Vec::<()>::new(), Some(usage), None)));
        totals.into_iter().chain([Event::default().data("[DONE]")]).collect()
    }
}

/// Cuts text into pieces that each fit an event.
pub fn text_pieces(mut text: &str) -> impl Iterator<Item = String> {
    std::iter::from_fn(move || {
        let (piece, rest) = text.split_at(text.floor_char_boundary(EVENT_TEXT_BYTES));
        text = rest;
        (!piece.is_empty()).then(|| piece.to_owned())
    })
}

/// Pairs an update's pieces with groups of its tokens, one pair an event.
pub fn spread<P, T>(pieces: Vec<P>, tokens: &[T]) -> impl Iterator<Item = (Option<P>, &[T])> {
    let count = pieces.len().max(tokens.len().div_ceil(EVENT_TOKENS));
    let (mut pieces, mut groups) = (pieces.into_iter(), tokens.chunks(EVENT_TOKENS));
    (0..count).map(move |_| (pieces.next(), groups.next().unwrap_or_default()))
}
