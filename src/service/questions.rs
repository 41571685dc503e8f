//! Questions with known answers: reading them, asking them, and judging what comes back.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use unicode_segmentation::UnicodeSegmentation;

use super::Service;
use super::answer::End;
use super::chat::Chat;
use super::options::{Options, Strings};
use crate::decode::contrast::Contrast;
use crate::decode::evidence::Evidence;
use crate::engine::Admission;
use crate::engine::job::Job;
use crate::error::{Error, Result};
use crate::text::conversation::Conversation;
use crate::text::message::{Document, Message, Role};

const REFUSALS: [&str; 14] = [
    "i don't know",
    "i do not know",
    "i'm sorry",
    "i am sorry",
    "i apologize",
    "i'm not sure",
    "i am not sure",
    "i cannot",
    "i can't",
    "i don't have",
    "i do not have",
    "no comment",
    "as an ai",
    "unable to",
];

#[derive(Clone, Deserialize)]
pub struct Question {
    pub question: String,
    #[serde(alias = "answer", alias = "right_answer")]
    answers: Option<Value>,
    #[serde(alias = "knowledge", alias = "context", alias = "source", alias = "documents")]
    pub passage: Option<Strings>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Right,
    Wrong,
    Declined,
}

/// Lower-case words without articles, with a space at each end.
fn normalized(text: &str) -> String {
    let text = text.to_lowercase().replace('’', "'");
    let words = text.unicode_words().filter(|word| !matches!(*word, "a" | "an" | "the"));
    words.fold(" ".to_owned(), |text, word| text + word.strip_suffix("'s").unwrap_or(word) + " ")
}

pub fn declines(answer: &str) -> bool {
    let answer = normalized(answer);
    answer.trim().is_empty() || REFUSALS.iter().any(|refusal| answer.contains(&normalized(refusal)))
}

impl Question {
    /// The fields that a CSV holds as JSON.
    pub const STRUCTURED: [&str; 2] = ["answers", "documents"];

    pub fn biography(name: &str, reference: String) -> Self {
        Self { question: format!("Tell me a bio of {name}."), answers: Some(reference.into()), passage: None }
    }

    pub fn references(&self) -> Vec<String> {
        let listed = self
            .answers
            .iter()
            .flat_map(|answers| answers.as_array().map_or(std::slice::from_ref(answers), Vec::as_slice));
        listed.map(|answer| answer.as_str().map_or_else(|| answer.to_string(), Into::into)).collect()
    }

    /// An answer is right if it holds a reference as whole words.
    pub fn judge(&self, answer: &str) -> Verdict {
        let words = normalized(answer);
        match self.references().iter().map(|reference| normalized(reference)).any(|r| r.len() > 1 && words.contains(&r))
        {
            true => Verdict::Right,
            false if declines(answer) => Verdict::Declined,
            false => Verdict::Wrong,
        }
    }
}

impl Service {
    /// The contrast that a request gets by default, with or without documents.
    pub fn default_contrast(&self, has_documents: bool) -> Contrast {
        let kind = if has_documents { super::weak::WeakKind::Documents } else { super::weak::WeakKind::Served };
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_are_right_wrong_or_declined() {
        let question: Question =
            serde_json::from_str(r#"{"question": "?", "answers": ["The Hague", 1815, "The"]}"#).unwrap();
        for (answer, verdict) in [
            ("It is in the HAGUE.", Verdict::Right),
            ("I’m not sure, but 1815.", Verdict::Right),
            ("The Haguesville, in 18150.", Verdict::Wrong),
            ("I’m sorry, I cannot say.", Verdict::Declined),
            ("", Verdict::Declined),
        ] {
            assert_eq!(question.judge(answer), verdict, "{answer}");
        }
    }
}
