//! Chat requests.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::Service;
use super::answer::{Order, Prepared};
use super::constraint::{self, ResponseFormat, ToolChoice};
use super::detection::Query;
use super::options::{MAX_TOP_LOGPROBS, Options, Strings, within};
use crate::error::{Error, Result, require};
use crate::text::conversation::Conversation;
use crate::text::message::{Document, Message, Role, Tool};
use crate::text::reply::{ReplyShape, Section, THINK_CLOSER, THINK_OPENER};

/// How much of the last user message detection reads as the question. Any detector has room for this.
const QUESTION_BYTES: usize = 320;
const MAX_TOOLS: usize = 128;
const MAX_TOOL_NAME_BYTES: usize = 128;

#[derive(Clone, Debug, Default, Deserialize, ToSchema)]
pub struct Chat {
    #[schema(min_items = 1)]
    pub messages: Vec<Message>,
    /// The weak stream is the original model reading these messages instead.
    pub contrast_messages: Option<Vec<Message>>,
    /// Passages to answer from. The weak stream is the original model without them.
    pub documents: Option<Vec<Document>>,
    /// Adds a `detection` to each choice. Its source is `documents`, else the conversation's tool results, else none.
    pub detect: Option<bool>,
    pub logprobs: Option<bool>,
    #[schema(maximum = 20)]
    pub top_logprobs: Option<usize>,
    pub response_format: Option<ResponseFormat>,
    pub tools: Option<Vec<Tool>>,
    pub tool_choice: Option<ToolChoice>,
    pub parallel_tool_calls: Option<bool>,
    /// More variables for the chat template, such as `enable_thinking`.
    #[schema(value_type = Option<Object>)]
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

impl Chat {
    fn detection_query(&self, options: &Options, question_bytes: usize) -> Query {
        let ending =
            |text: String| text[text.ceil_char_boundary(text.len().saturating_sub(question_bytes))..].to_owned();
        let of_role = |role| self.messages.iter().filter(move |message| message.role == role).map(Message::text);
        let has_text = |passage: &String| !passage.trim().is_empty();
        let documents: Vec<_> = self.documents.iter().flatten().map(Document::passage).filter(has_text).collect();
        let passages = if documents.is_empty() { of_role(Role::Tool).filter(has_text).collect() } else { documents };
        Query {
            source: (!passages.is_empty()).then_some(Strings::Many(passages)),
            question: of_role(Role::User).next_back().map(ending),
            cache_salt: options.cache_salt.clone(),
            ..Query::default()
        }
    }
}

impl Service {
    /// Checks and tokenizes a chat request, which may block for a while.
    pub fn chat(self: &Arc<Self>, chat: Chat, options: &Options) -> Result<Prepared> {
        let detect =
            (chat.detect == Some(true)).then(|| chat.detection_query(options, QUESTION_BYTES.min(self.context() / 4)));
        detect.iter().try_for_each(|query| self.examine(query.clone()).map(drop))?;
        let is_empty =
            |message: &Message| message.content.is_none() && !matches!(message.role, Role::Assistant | Role::Tool);
        require!(!chat.messages.iter().any(is_empty), "messages", "a system or user message needs `content`");
        let tools = chat.tools.unwrap_or_default();
        require!(tools.len() <= MAX_TOOLS, "tools", "the limit is {MAX_TOOLS} tools");
        let named_well = |tool: &Tool| (1..=MAX_TOOL_NAME_BYTES).contains(&tool.function.name.len());
        require!(tools.iter().all(named_well), "tools", "a name must have 1 to {MAX_TOOL_NAME_BYTES} bytes");
        if let Some((param, cap)) = options.token_cap() {
            require!(cap > 0, param, "must be at least 1");
        }
        let top_logprobs = within("top_logprobs", chat.top_logprobs.unwrap_or_default(), 0..=MAX_TOP_LOGPROBS)?;
        require!(top_logprobs == 0 || chat.logprobs == Some(true), "top_logprobs", "needs `logprobs` to be true");
        let (callable, forced) = constraint::callable(&tools, chat.tool_choice.as_ref())?;
        let grammar = self.grammar(chat.response_format, &callable, forced)?;
        let callable = callable.iter().map(|tool| tool.function.name.clone()).collect();

        let conversation = Conversation {
            messages: chat.messages,
            tools,
            documents: chat.documents.unwrap_or_default(),
            variables: chat.chat_template_kwargs.unwrap_or_default(),
        };
        let mut prompts = self.prompter.chat(conversation, chat.contrast_messages, options)?;
        let template = &self.prompter.original.template;
        let first = match (template.abilities.reasons && self.opens_reasoning(&prompts.original), &grammar) {
            (true, None) => Section::Reasoning,
            (true, Some(_)) => {
                // A grammar holds from the first token, which leaves no room to think.
                let closer = self.tokenizer().encode(&format!("{THINK_CLOSER}\n\n")).map_err(Error::internal)?;
                prompts.weak.iter_mut().for_each(|(_, weak)| weak.prompt.extend(&closer));
                prompts.original.extend(closer);
                Section::Content
            }
            (false, None) if template.abilities.reasons => Section::Start,
            (false, _) => Section::Content,
        };
        let single_call = chat.parallel_tool_calls == Some(false);
        let order = Order {
            prompts,
            echo: None,
            token_cap: options.token_cap().map(|(_, cap)| cap),
            logprobs: (chat.logprobs == Some(true)).then_some(top_logprobs),
            grammar,
            detect,
            shape: Some(ReplyShape {
                first,
                format: template.abilities.call_format,
                tools: callable,
                single_call,
                forced,
            }),
        };
        self.prepare(vec![order], options)
    }

    /// Whether the template ended the prompt inside a thought.
    fn opens_reasoning(&self, prompt: &[u32]) -> bool {
        let ending = &prompt[prompt.len().saturating_sub(THINK_OPENER.len() + 2)..];
        self.tokenizer().spell(ending).trim_end().ends_with(THINK_OPENER)
    }
}
