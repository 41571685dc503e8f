//! What goes into the engine, and what comes out.

use crate::decode::contrast::Contrast;
use crate::decode::evidence::Evidence;
use crate::decode::{Choice, Chooser};
use crate::error::Error;

/// Reads a prompt, scores the `given` tokens that follow it, then generates. The service has validated it.
#[derive(Default)]
pub struct Job {
    pub prompt: Vec<u32>,
    pub weak: Option<WeakStream>,
    pub given: Vec<u32>,
    pub generation: Option<Generation>,
    /// How many of the likeliest tokens each piece of evidence lists.
    pub top_logprobs: usize,
    /// More betas at which to score the given tokens.
    pub betas: Vec<f32>,
    /// Only jobs with the same salt share cached prefixes.
    pub cache_salt: String,
}

#[derive(Clone, Debug)]
pub struct WeakStream {
    pub source: WeakSource,
    pub prompt: Vec<u32>,
    pub contrast: Contrast,
}

/// The network that reads a weak stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeakSource {
    Original,
    /// The original with the weak adapter.
    Adapter,
    Checkpoint,
}

pub struct Generation {
    pub chooser: Chooser,
    /// How many more tokens it may generate; at least 1 at the start.
    pub tokens_left: usize,
    pub end_tokens: Vec<u32>,
    pub wants_evidence: bool,
}

impl Generation {
    /// Counts a chosen token, and sees whether it ends the answer.
    pub(super) fn conclude(&mut self, choice: Choice, evidence: Option<Evidence>) -> Generated {
        self.tokens_left -= 1;
        let ending = match () {
            _ if self.end_tokens.contains(&choice.token) => Some(Ending::EndToken),
            _ if choice.completes_grammar => Some(Ending::Grammar),
            _ => (self.tokens_left == 0).then_some(Ending::Length),
        };
        Generated { token: choice.token, changed: choice.changed, evidence, ending }
    }
}

#[derive(Debug)]
pub enum Event {
    Started { cached_tokens: usize },
    Scored(Evidence),
    Generated(Generated),
    Failed(Error),
}

#[derive(Debug, PartialEq)]
pub struct Generated {
    pub token: u32,
    pub changed: bool,
    pub evidence: Option<Evidence>,
    pub ending: Option<Ending>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    EndToken,
    Grammar,
    Length,
}
