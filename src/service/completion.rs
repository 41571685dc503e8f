//! Requests that continue a raw prompt.

use std::sync::Arc;

use serde::Deserialize;
use utoipa::ToSchema;

use super::Service;
use super::answer::{Order, Prepared};
use super::options::{MAX_TOP_LOGPROBS, Options, within};
use crate::error::{Error, Result, require};

/// OpenAI's default on this route.
const DEFAULT_TOKEN_CAP: usize = 16;

#[derive(Clone, Debug, Deserialize, ToSchema)]
pub struct Completion {
    pub prompt: Prompt,
    /// Repeats the prompt before the answer, and scores it if `logprobs` is set.
    pub echo: Option<bool>,
    /// How many of the likeliest tokens to list beside each one.
    #[schema(maximum = 20)]
    pub logprobs: Option<usize>,
}

#[derive(Clone, Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
pub enum Prompt {
    One(SinglePrompt),
    Batch(Vec<SinglePrompt>),
}

#[derive(Clone, Debug, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum SinglePrompt {
    Text(String),
    Tokens(Vec<u32>),
}

impl Service {
    /// Checks and tokenizes a completion request, which may block for a while.
    pub fn complete(self: &Arc<Self>, completion: Completion, options: &Options) -> Result<Prepared> {
        let prompts = match completion.prompt {
            Prompt::One(prompt) => vec![prompt],
            Prompt::Batch(prompts) => prompts,
        };
        self.require_capacity(prompts.len(), "prompt")?;
        let echoes = completion.echo == Some(true);
        let (param, token_cap) = options.token_cap().unwrap_or(("max_tokens", DEFAULT_TOKEN_CAP));
        require!(token_cap > 0 || echoes, param, "must be at least 1, unless `echo` is true");
        let logprobs = completion.logprobs.map(|count| within("logprobs", count, 0..=MAX_TOP_LOGPROBS)).transpose()?;
        let order = |prompt| {
            let (tokens, text) = match prompt {
                SinglePrompt::Tokens(tokens) => (tokens, None),
                SinglePrompt::Text(text) => {
                    self.prompter.require_room(self.tokenizer().fewest_tokens(&text))?;
                    (self.tokenizer().encode_raw(&text).map_err(Error::internal)?, Some(text))
                }
            };
            let prompts = self.prompter.raw(tokens, options)?;
            let echo = echoes.then(|| text.unwrap_or_else(|| self.tokenizer().spell(&prompts.original)));
            Ok(Order { prompts, echo, token_cap: Some(token_cap), logprobs, grammar: None, shape: None, detect: None })
        };
        self.prepare(prompts.into_iter().map(order).collect::<Result<_>>()?, options)
    }
}
