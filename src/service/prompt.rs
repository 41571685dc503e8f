//! Builds the token streams that the original and the weak model read.

use super::options::Options;
use super::weak::{WeakKind, WeakRecipe};
use crate::decode::contrast::Contrast;
use crate::engine::job::{WeakSource, WeakStream};
use crate::error::{Error, Result, require};
use crate::files::Papers;
use crate::text::conversation::Conversation;
use crate::text::message::Message;
use crate::text::template::ChatTemplate;
use crate::text::tokenizer::Tokenizer;

/// How one checkpoint reads text.
pub struct Reader {
    pub tokenizer: Tokenizer,
    pub template: ChatTemplate,
}

impl Reader {
    pub fn load(papers: &Papers) -> anyhow::Result<Self> {
        Ok(Self { tokenizer: Tokenizer::read(papers)?, template: ChatTemplate::load(papers)? })
    }

    /// The end token that the tokenizer's own settings name.
    pub fn end_token(&self) -> Option<u32> {
        self.tokenizer.id_of(self.template.named_token("eos_token")?)
    }
}

pub struct Prompter {
    pub original: Reader,
    /// The weak checkpoint's, if it has a chat template of its own.
    pub checkpoint: Option<Reader>,
    pub recipe: WeakRecipe,
    pub context: usize,
    pub vocabulary: usize,
}

/// What a request's streams read first.
#[derive(Clone)]
pub struct Prompts {
    pub original: Vec<u32>,
    pub weak: Option<(WeakKind, WeakStream)>,
}

impl Prompts {
    pub fn longest(&self) -> usize {
        self.original.len().max(self.weak.as_ref().map_or(0, |(_, weak)| weak.prompt.len()))
    }
}

impl Prompter {
    pub fn chat(&self, conversation: Conversation, others: Option<Vec<Message>>, options: &Options) -> Result<Prompts> {
        let original = self.render(&self.original, conversation.clone(), "messages")?;
        if options.contrast == Some(false) {
            return Ok(Prompts { original, weak: None });
        }
        let had_documents = !conversation.documents.is_empty();
        let mut weak = Conversation { documents: Vec::new(), ..conversation };
        let (kind, prompt) = match others {
            Some(messages) => (
                WeakKind::Messages,
                self.render(&self.original, Conversation { messages, ..weak }, "contrast_messages")?,
            ),
            None if had_documents => (WeakKind::Documents, self.render(&self.original, weak, "messages")?),
            None if self.recipe.prompt.is_none() && self.checkpoint.is_none() => (WeakKind::Served, original.clone()),
            None => {
                self.recipe.prompt.iter().for_each(|prompt| weak.instruct(prompt));
                (WeakKind::Served, self.render(self.checkpoint.as_ref().unwrap_or(&self.original), weak, "messages")?)
            }
        };
        Ok(Prompts { original, weak: Some(self.weak_stream(kind, prompt, options)) })
    }

    /// For a prompt with no template. A weak prompt goes before it, but after its BOS.
    pub fn raw(&self, original: Vec<u32>, options: &Options) -> Result<Prompts> {
        require!(!original.is_empty(), "prompt", "must not be empty");
        self.require_known(&original, "prompt")?;
        if options.contrast == Some(false) {
            return Ok(Prompts { original, weak: None });
        }
        let tokenizer = &self.original.tokenizer;
        let mut prompt = original.clone();
        if let Some(instruction) = &self.recipe.prompt {
            let framing = tokenizer.encode_raw("").map_err(Error::internal)?;
            let at = usize::from(framing.first() == original.first());
            prompt.splice(at..at, tokenizer.encode_text(&format!("{instruction}\n\n")).map_err(Error::internal)?.0);
        }
        Ok(Prompts { original, weak: Some(self.weak_stream(WeakKind::Served, prompt, options)) })
    }

    pub fn render(&self, reader: &Reader, conversation: Conversation, param: &str) -> Result<Vec<u32>> {
        require!(!conversation.messages.is_empty(), param, "must hold at least one message");
        self.require_room(conversation.messages.len())?;
        let text = conversation.render(&reader.template, &reader.tokenizer).map_err(|error| {
            Error::invalid(
                param,
                format!("the model's chat template refused them: {}", error.detail().unwrap_or("no reason given")),
            )
        })?;
        self.require_room(reader.tokenizer.fewest_tokens(&text))?;
        let tokens = reader.tokenizer.encode(&text).map_err(Error::internal)?;
        require!(!tokens.is_empty(), param, "the model's chat template made an empty prompt of them");
        Ok(tokens)
    }

    /// Refuses a prompt of at least `tokens` that cannot fit, before any time is spent on it.
    pub fn require_room(&self, tokens: usize) -> Result<()> {
        match tokens > self.context {
            true => {
                Err(Error::ContextOverflow { limit: self.context, detail: format!("the prompt has at least {tokens}") })
            }
            false => Ok(()),
        }
    }

    pub fn require_known(&self, tokens: &[u32], param: &str) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            Some(token) => Err(Error::invalid(param, format!("the token id {token} is not below {}", self.vocabulary))),
            None => Ok(()),
        }
    }

    fn weak_stream(&self, kind: WeakKind, prompt: Vec<u32>, options: &Options) -> (WeakKind, WeakStream) {
        let source = if kind == WeakKind::Served { self.recipe.source } else { WeakSource::Original };
        let contrast = self.recipe.contrast(kind, options.contrast_alpha, options.contrast_beta);
        (kind, WeakStream { source, prompt, contrast: Contrast { reversed: options.reversed, ..contrast } })
    }
}
