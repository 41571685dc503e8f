//! Turns one job's events into the pieces of an answer.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::task::JoinSet;

use super::{ContrastReport, End, FinishReason, Order, TokenCounts, TokenReport, Update};
use crate::decode::evidence::Evidence;
use crate::engine::Admission;
use crate::engine::Events;
use crate::engine::job::{Ending, Event, Generated};
use crate::error::{Error, Result};
use crate::service::Service;
use crate::service::detection::Query;
use crate::text::reply::{Part, ReplyParser};
use crate::text::stream::TextStream;

/// One choice of a request. Dropping it cancels the job.
pub struct Answer {
    service: Arc<Service>,
    events: Events,
    text: TextStream,
    parser: ReplyParser,
    is_chat: bool,
    has_logprobs: bool,
    /// Where the generated text starts, in code points.
    echoed: usize,
    /// Tokens whose text is held back, since it may yet turn out to be a stop string.
    held: VecDeque<TokenReport>,
    echo: Option<Echo>,
    /// Gathers the answer's text.
    detect: Option<Query>,
    usage: TokenCounts,
    contrast: Option<ContrastReport>,
    /// For the metrics, once it has ended.
    outcome: Option<&'static str>,
}

/// A prompt that goes out before its answer, once it has been scored.
struct Echo {
    update: Update,
    text: TextStream,
    unscored: usize,
    is_all: bool,
}

impl Echo {
    fn new(service: &Service, text: &str, order: &Order) -> Self {
        let (prompt, scored) = (&order.prompts.original, order.logprobs.is_some());
        let mut echo = Self {
            update: Update { parts: vec![Part::Content(text.to_owned())], ..Update::default() },
            text: TextStream::new([].into(), service.tokenizer().adds_leading_space),
            unscored: if scored { prompt.len() } else { 0 },
            is_all: order.token_cap == Some(0),
        };
        if scored {
            let piece = service.tokenizer().piece(prompt[0]);
            // A BOS that the tokenizer added is not part of the text.
            let added = piece.is_control && !text.as_bytes().starts_with(&piece.bytes);
            echo.add(prompt[0], if added { &[] } else { &piece.bytes }, None);
        }
        echo
    }

    fn add(&mut self, token: u32, bytes: &[u8], evidence: Option<Evidence>) {
        self.update.tokens.push(TokenReport { token, evidence, changed: false, offset: self.text.decoded() });
        self.text.push(bytes, false);
        self.unscored -= 1;
    }
}

impl Answer {
    pub(super) fn new(service: &Arc<Service>, events: Events, order: &Order, stops: &[String], first: bool) -> Self {
        let is_chat = order.shape.is_some();
        let template = &service.prompter.original.template;
        let turn_end = template.stop.filter(|_| is_chat).map(str::to_owned);
        let stops = stops.iter().cloned().chain(turn_end).filter(|_| order.grammar.is_none()).collect();
        let contrast = order.prompts.weak.as_ref().map(|(kind, weak)| ContrastReport {
            alpha: weak.contrast.alpha,
            beta: weak.contrast.beta,
            weak: service.prompter.recipe.label(*kind).to_owned(),
            changed_tokens: 0,
        });
        Self {
            service: service.clone(),
            events,
            text: TextStream::new(stops, is_chat && (service.tokenizer().adds_leading_space || template.is_stand_in())),
            parser: ReplyParser::new(order.shape.clone().unwrap_or_default()),
            is_chat,
            has_logprobs: order.logprobs.is_some(),
            echoed: order.echo.as_ref().map_or(0, |text| text.chars().count()),
            held: VecDeque::new(),
            detect: order.detect.clone(),
            echo: order.echo.as_ref().map(|text| Echo::new(service, text, order)),
            usage: TokenCounts {
                prompt: if first { order.prompts.original.len() } else { 0 },
                ..TokenCounts::default()
            },
            contrast,
            outcome: None,
        }
    }

    /// The next piece. After one with an `end`, or an error, there are no more.
    pub async fn next(&mut self) -> Option<Result<Update>> {
        while self.outcome.is_none() {
            if let Some(Echo { mut update, is_all, .. }) = self.echo.take_if(|echo| echo.unscored == 0) {
                update.end = is_all.then(|| self.end(FinishReason::Length));
                return Some(Ok(update));
            }
            match self.events.next().await {
                Event::Started { cached_tokens } => self.usage.cached = cached_tokens.min(self.usage.prompt),
                Event::Scored(evidence) => {
                    let (token, echo) = (evidence.token, self.echo.as_mut().expect("only an echo is scored"));
                    echo.add(token, &self.service.tokenizer().piece(token).bytes, Some(evidence));
                }
                Event::Generated(generated) => {
                    let update = self.take(generated);
                    if update.end.is_some() || !update.parts.is_empty() || !update.tokens.is_empty() {
                        return Some(self.with_detection(update).await);
                    }
                }
                Event::Failed(error) => {
                    self.finish("error");
                    return Some(Err(error));
                }
            }
        }
        None
    }

    /// The whole answer, and how it ended.
    pub async fn collect(mut self) -> Result<(Update, End)> {
        let mut whole = Update::default();
        while let Some(update) = self.next().await {
            whole.extend(update?);
        }
        let end = whole.end.take().expect("an answer ends or fails");
        Ok((whole, end))
    }

    async fn with_detection(&mut self, mut update: Update) -> Result<Update> {
        self.detect.iter_mut().for_each(|query| query.text += &update.content());
        if let Some(end) = &mut update.end
            && let Some(query) = self.detect.take()
        {
            // The request was admitted once, and its answer is not thrown away for a full queue now.
            let service = self.service.clone();
            // As a task, so that a stalled reader holds no place in a queue. Dropping the set cancels it.
            let mut task = JoinSet::from_iter([async move { service.detect(query, Admission::Wait).await }]);
            end.detection = task.join_next().await.transpose().map_err(Error::internal)?.transpose()?;
        }
        Ok(update)
    }

    fn take(&mut self, Generated { token, changed, evidence, ending }: Generated) -> Update {
        self.usage.completion += 1;
        self.contrast.iter_mut().for_each(|contrast| contrast.changed_tokens += usize::from(changed));
        let is_end_token = ending == Some(Ending::EndToken);
        let offset = self.echoed + self.text.decoded();
        // Evaluation harnesses count on one entry for each token of a completion, the end token too.
        if evidence.is_some() && !(is_end_token && self.is_chat) {
            self.held.push_back(TokenReport { token, evidence, changed, offset });
        }
        let piece = self.service.tokenizer().piece(token);
        let hidden = is_end_token || (piece.is_control && !self.parser.reads(&piece.bytes));
        let text = self.text.push(if hidden { &[] } else { &piece.bytes }, ending.is_some());
        let met_stop = self.text.met_stop();
        let parts = self.parser.push(&text, ending.is_some() || met_stop);
        let released = match ending {
            Some(_) if !met_stop => self.held.len(),
            _ => self.held.partition_point(|report| report.offset < self.echoed + self.text.released()),
        };
        let reason = match ending {
            None if !met_stop => None,
            Some(Ending::Length) if !met_stop => Some(FinishReason::Length),
            _ if self.parser.has_call() => Some(FinishReason::ToolCalls),
            _ => Some(FinishReason::Stop),
        };
        Update { parts, tokens: self.held.drain(..released).collect(), end: reason.map(|reason| self.end(reason)) }
    }

    fn end(&mut self, reason: FinishReason) -> End {
        self.finish(match reason {
            FinishReason::Stop => "stop",
            FinishReason::Length => "length",
            FinishReason::ToolCalls => "tool_calls",
        });
        End {
            reason,
            usage: self.usage,
            has_logprobs: self.has_logprobs,
            contrast: self.contrast.take(),
            detection: None,
        }
    }

    fn finish(&mut self, outcome: &'static str) {
        self.events.cancel();
        if self.outcome.replace(outcome).is_none() {
            self.service.metrics.finished.with_label_values(&[outcome]).inc();
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.finish("abort");
    }
}
