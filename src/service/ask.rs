//! Puts a single question to the model, for the commands that measure and train.

use std::sync::Arc;

use super::Service;
use super::answer::End;
use super::chat::Chat;
use super::options::Options;
use super::weak::WeakKind;
use crate::decode::contrast::Contrast;
use crate::decode::evidence::Evidence;
use crate::engine::Admission;
use crate::engine::job::Job;
use crate::error::{Error, Result};
use crate::text::conversation::Conversation;
use crate::text::message::{Document, Message, Role};

impl Service {
    /// The contrast that a request gets by default, with or without documents.
    pub fn default_contrast(&self, has_documents: bool) -> Contrast {
        let kind = if has_documents { WeakKind::Documents } else { WeakKind::Served };
        self.prompter.recipe.contrast(kind, None, None)
    }

    /// The text and ending of each choice for one question.
    pub async fn ask(
        self: &Arc<Self>,
        question: &str,
        passages: &[String],
        options: &Options,
    ) -> Result<Vec<(String, End)>> {
        let documents = Some(passages.iter().cloned().map(Document::Text).collect());
        let chat = Chat { messages: vec![Message::new(Role::User, question)], documents, ..Chat::default() };
        let mut texts = Vec::new();
        for answer in self.chat(chat, options)?.start(Admission::Wait).await? {
            let (whole, end) = answer.collect().await?;
            texts.push((whole.content(), end));
        }
        Ok(texts)
    }

    /// The evidence for each of `answers` as the reply to `question`, with no end token, at each of `betas`.
    pub async fn weigh(&self, question: &str, answers: &[String], betas: &[f32]) -> Result<Vec<Vec<Evidence>>> {
        let prompts = self.prompter.chat(Conversation::of_question(question), None, &Options::default())?;
        let job = |answer: &String| {
            let given = self.tokenizer().encode_text(answer).map_err(Error::internal)?.0;
            self.prompter.require_room(prompts.longest() + given.len())?;
            let weak = prompts.weak.clone().map(|(_, stream)| stream);
            Ok(Job { prompt: prompts.original.clone(), weak, given, betas: betas.to_vec(), ..Job::default() })
        };
        Ok(self.score(answers.iter().map(job).collect::<Result<_>>()?, Admission::Wait).await?.0)
    }
}
