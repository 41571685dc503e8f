//! Queues the jobs of a generation request, and follows each to its end.

mod follow;

use std::sync::Arc;

pub use follow::Answer;
use serde::Serialize;
use utoipa::ToSchema;

use super::Service;
use super::detection::{Detection, Query};
use super::options::{Options, checked_salt};
use super::prompt::Prompts;
use crate::decode::Chooser;
use crate::decode::evidence::Evidence;
use crate::decode::grammar::Grammar;
use crate::engine::Admission;
use crate::engine::job::{Generation, Job};
use crate::error::{Error, Result, require};
use crate::text::reply::{Part, ReplyShape};

const MAX_LOGPROBS: usize = 2_000_000;

/// What is wanted for one prompt.
pub(super) struct Order {
    pub prompts: Prompts,
    /// The prompt's text, if the answer repeats it.
    pub echo: Option<String>,
    pub token_cap: Option<usize>,
    pub logprobs: Option<usize>,
    pub grammar: Option<Grammar>,
    /// For a chat reply. Without it, the answer is raw text.
    pub shape: Option<ReplyShape>,
    /// The check to run on the finished answer, less its text.
    pub detect: Option<Query>,
}

/// A piece of an answer. An unstreamed answer is the sum of its pieces.
#[derive(Debug, Default)]
pub struct Update {
    pub parts: Vec<Part>,
    /// Empty unless logprobs were asked for.
    pub tokens: Vec<TokenReport>,
    pub end: Option<End>,
}

#[derive(Debug)]
pub struct TokenReport {
    pub token: u32,
    /// Absent for the first token of an echoed prompt, which nothing predicts.
    pub evidence: Option<Evidence>,
    pub changed: bool,
    /// Where it starts in the answer's text, in code points.
    pub offset: usize,
}

#[derive(Clone, Debug)]
pub struct End {
    pub reason: FinishReason,
    pub usage: TokenCounts,
    pub has_logprobs: bool,
    pub contrast: Option<ContrastReport>,
    pub detection: Option<Detection>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TokenCounts {
    /// Counted for a prompt's first choice only.
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

/// The contrast that was applied.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct ContrastReport {
    pub alpha: f32,
    pub beta: f32,
    /// `messages`, `documents`, or those of `model`, `adapter` and `prompt` that make the server's, joined by `+`.
    pub weak: String,
    /// Tokens at which contrast overruled the original's first choice.
    pub changed_tokens: usize,
}

impl Update {
    pub fn extend(&mut self, later: Self) {
        self.parts.extend(later.parts);
        self.tokens.extend(later.tokens);
        self.end = later.end;
    }

    pub fn content(&self) -> String {
        self.parts.iter().map(|part| if let Part::Content(text) = part { text.as_str() } else { "" }).collect()
    }
}

/// A request that has been checked and tokenized.
pub struct Prepared {
    service: Arc<Service>,
    jobs: Vec<Job>,
    orders: Vec<Order>,
    stops: Vec<String>,
}

impl Prepared {
    /// Queues it, and returns an answer for each choice of each prompt.
    pub async fn start(self, admission: Admission) -> Result<Vec<Answer>> {
        let Self { service, jobs, orders, stops } = self;
        let choices = jobs.len() / orders.len();
        let answer = |(job, events)| Answer::new(&service, events, &orders[job / choices], &stops, job % choices == 0);
        Ok(service.engine.submit(jobs, admission).await?.into_iter().enumerate().map(answer).collect())
    }
}

impl Service {
    pub(super) fn prepare(self: &Arc<Self>, orders: Vec<Order>, options: &Options) -> Result<Prepared> {
        let choices = options.choices()?;
        self.require_capacity(orders.len() * choices, "n")?;
        let sampling = options.sampling(&self.defaults)?;
        let adjustments = options.adjustments(&self.defaults, self.prompter.vocabulary)?;
        let (stops, cache_salt) = (options.stops()?, checked_salt(options.cache_salt.clone())?);
        let seed = options.seed.map_or_else(rand::random, |seed| seed as u64);

        let (mut jobs, mut logprobs) = (Vec::new(), 0);
        for order in &orders {
            let tokens_left = self.room_for_answer(order)?;
            let scored = tokens_left + order.echo.as_ref().map_or(0, |_| order.prompts.original.len());
            logprobs += order.logprobs.map_or(0, |top| choices * scored * (top + 1));
            require!(
                logprobs <= MAX_LOGPROBS,
                "logprobs",
                "the limit is {MAX_LOGPROBS} in one answer; lower `max_tokens` or `n`"
            );
            // A grammar decides where its answer ends: anything that ended it sooner would leave it invalid.
            let ignores_end = options.ignore_eos == Some(true) && order.grammar.is_none();
            for choice in 0..choices as u64 {
                let Prompts { original: mut prompt, weak } = order.prompts.clone();
                let mut weak = weak.map(|(_, stream)| stream);
                let generation = (tokens_left > 0).then(|| Generation {
                    chooser: Chooser::new(
                        sampling,
                        adjustments.clone(),
                        order.grammar.clone(),
                        (seed, choice),
                        &prompt,
                    ),
                    tokens_left,
                    end_tokens: if ignores_end { Vec::new() } else { self.defaults.end_tokens.clone() },
                    wants_evidence: order.logprobs.is_some(),
                });
                let given =
                    if order.echo.is_some() && order.logprobs.is_some() { prompt.split_off(1) } else { Vec::new() };
                weak.iter_mut().for_each(|weak| weak.prompt.truncate(weak.prompt.len() - given.len()));
                let top_logprobs = order.logprobs.unwrap_or_default();
                jobs.push(Job {
                    prompt,
                    weak,
                    given,
                    generation,
                    top_logprobs,
                    cache_salt: cache_salt.clone(),
                    ..Job::default()
                });
            }
        }
        Ok(Prepared { service: self.clone(), jobs, orders, stops })
    }

    /// More sequences than the batch and queue hold could never be admitted, however long the client retried.
    pub(super) fn require_capacity(&self, sequences: usize, param: &str) -> Result<()> {
        let limit = self.engine.limits().capacity();
        require!(
            sequences <= limit,
            param,
            "that makes {sequences} choices; the limit is {limit} (max_running + max_queue)"
        );
        Ok(())
    }

    fn room_for_answer(&self, order: &Order) -> Result<usize> {
        let (limit, prompt) = (self.context(), order.prompts.longest());
        let wanted = order.token_cap.unwrap_or(limit.saturating_sub(prompt).max(1));
        if prompt.saturating_add(wanted) <= limit {
            return Ok(wanted);
        }
        let whose = if prompt > order.prompts.original.len() { "the weak model's prompt" } else { "the prompt" };
        Err(Error::ContextOverflow {
            limit,
            detail: format!("{whose} has {prompt} tokens and the answer needs {wanted}"),
        })
    }
}
