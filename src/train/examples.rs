//! Training rows, from their shapes in files to tokens.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::spool::Spool;
use crate::detect::{in_code_points, novel_words, touches};
use crate::rows;
use crate::service::Reader;
use crate::service::labelled::{LabelledRow, check_spans};
use crate::service::options::Strings;
use crate::text::conversation::Conversation;
use crate::text::message::{Message, Role};

const COLUMNS: [&str; 5] =
    ["hallucinated_answer", "hallucinated_response", "hallucinated_summary", "completion", "messages"];
/// Such common words may be in a title too, so they mark a header only where the others find none.
const PAIR_COLUMNS: [&str; 3] = ["text", "answer", "target"];

#[derive(Deserialize)]
struct TrainingRow {
    #[serde(alias = "question", alias = "dialogue_history")]
    prompt: Option<String>,
    document: Option<String>,
    #[serde(alias = "hallucinated_answer", alias = "hallucinated_response", alias = "hallucinated_summary")]
    completion: Option<String>,
    #[serde(alias = "right_response", alias = "right_summary")]
    right_answer: Option<String>,
    messages: Option<Vec<Message>>,
}

/// A source and the text to write from it, as `icd detect` labels them.
type Pair = LabelledRow<Option<String>>;

/// Which tokens of an answer are learnt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lesson {
    Everything,
    /// Words that are in neither the prompt nor the right answer.
    FalseFacts,
    /// Those outside the row's `spans`.
    Supported,
}

pub struct Example {
    /// The prompt's, then the answer's.
    pub tokens: Vec<u32>,
    /// For each token of the answer, whether it is learnt.
    pub learnt: Vec<bool>,
}

impl Example {
    /// The position that predicts the answer's first token.
    pub fn first_output(&self) -> usize {
        self.tokens.len() - self.learnt.len() - 1
    }
}

/// How rows become examples.
pub struct Encoding<'a> {
    pub reader: &'a Reader,
    pub end_token: Option<u32>,
    pub lesson: Lesson,
    /// Goes before each row's prompt.
    pub instruction: Option<&'a str>,
    pub max_tokens: usize,
}

impl Encoding<'_> {
    fn example(&self, line: &rows::Row) -> Result<Example> {
        let row: TrainingRow = line.parse(&["messages"])?;
        let is_pair = row.messages.is_none() && row.completion.is_none();
        let pair: Option<Pair> =
            (is_pair || self.lesson == Lesson::Supported).then(|| line.parse(&LabelledRow::STRUCTURED)).transpose()?;
        self.encode(row, pair).with_context(|| format!("line {}", line.line))
    }

    fn encode(&self, mut row: TrainingRow, pair: Option<Pair>) -> Result<Example> {
        let mut spans = Vec::new();
        if let Some(pair) = pair {
            if row.completion.is_none() {
                let parts: Vec<_> = pair.source.into_iter().flat_map(Strings::into_vec).chain(row.prompt).collect();
                (row.prompt, row.completion) = (
                    (!parts.is_empty()).then(|| parts.join("\n\n")),
                    pair.text.or_else(|| pair.target?.as_str().map(String::from)),
                );
            }
            spans = pair.spans;
        }
        let prompt = row.prompt.or(row.document.map(|document| format!("{document}\n\nSummarize the text above.")));
        let prompt =
            prompt.map(|prompt| self.instruction.map_or(prompt.clone(), |first| format!("{first}\n\n{prompt}")));
        let (conversation, answer) = match (row.messages, prompt, row.completion) {
            (Some(mut messages), ..) => {
                let answer = messages.pop_if(|last| last.role == Role::Assistant).filter(|_| !messages.is_empty());
                let answer = answer.context("`messages` must end with the assistant's reply to something")?.text();
                (Conversation { messages, ..Conversation::default() }, answer)
            }
            (None, Some(prompt), Some(answer)) => (Conversation::of_question(prompt), answer),
            _ => bail!(
                "a row needs `messages`, or `prompt` and `completion`, or `source` and `text`, or the fields of a HaluEval row"
            ),
        };
        ensure!(!answer.trim().is_empty(), "the answer is empty");
        let known: Vec<_> = conversation.messages.iter().map(Message::text).chain(row.right_answer).collect();
        let Reader { tokenizer, template } = self.reader;
        let mut tokens = tokenizer.encode(&conversation.render(template, tokenizer)?)?;
        let (answer_tokens, offsets) = tokenizer.encode_text(&answer)?;
        let mut learnt: Vec<bool> = match self.lesson {
            Lesson::Everything => vec![true; offsets.len()],
            Lesson::FalseFacts => {
                let facts = novel_words(&answer, &known.join("\n"));
                offsets.iter().map(|token| touches(&facts, token)).collect()
            }
            Lesson::Supported => {
                check_spans(&spans, &answer)?;
                in_code_points(&answer, &offsets).iter().map(|token| !touches(&spans, token)).collect()
            }
        };
        learnt.extend(self.end_token.map(|_| self.lesson != Lesson::FalseFacts));
        tokens.extend(answer_tokens.into_iter().chain(self.end_token));
        Ok(Example { tokens, learnt })
    }
}

/// Examples on disk.
pub struct Dataset {
    spool: Spool,
    count: usize,
    /// The tokens that open every prompt, such as a system message.
    pub prefix: Vec<u32>,
}

impl Dataset {
    pub fn read(path: &Path, limit: Option<usize>, encoding: &Encoding, scratch: &Path) -> Result<Self> {
        let (mut dataset, mut too_long, mut has_lesson) = (Self::new(scratch)?, 0, false);
        let mut left_out = 0;
        let rows = rows::read(path, &COLUMNS).or_else(|_| rows::read(path, &[&COLUMNS[..], &PAIR_COLUMNS].concat()))?;
        for row in rows.take(limit.unwrap_or(usize::MAX)) {
            match encoding.example(&row).with_context(|| path.display().to_string())? {
                example if example.tokens.len() > encoding.max_tokens => too_long += 1,
                example => {
                    has_lesson |= example.learnt.contains(&true);
                    left_out += example.learnt.iter().filter(|learnt| !**learnt).count();
                    dataset.push(&example)?;
                }
            }
        }
        if too_long > 0 {
            tracing::warn!("{too_long} rows of over {} tokens are left out; raise --max-tokens", encoding.max_tokens);
        }
        match (encoding.lesson, left_out) {
            (Lesson::Supported, 0) => {
                tracing::warn!("no row has `spans`, so every token is learnt; `icd detect` adds them")
            }
            (Lesson::Supported, _) => tracing::info!("{left_out} tokens inside `spans` add nothing to the loss"),
            _ => {}
        }
        ensure!(has_lesson, "{} has no answer token to learn", path.display());
        Ok(dataset)
    }

    pub(super) fn new(scratch: &Path) -> Result<Self> {
        Ok(Self { spool: Spool::new(scratch)?, count: 0, prefix: Vec::new() })
    }

    pub(super) fn push(&mut self, example: &Example) -> Result<()> {
        let silent = &example.tokens[..example.first_output()];
        if self.count == 0 {
            self.prefix = silent.to_vec();
        }
        self.prefix.truncate(self.prefix.iter().zip(silent).take_while(|(a, b)| a == b).count());
        self.spool.put(2 * self.count, &example.tokens)?;
        self.spool
            .put(2 * self.count + 1, &example.learnt.iter().map(|&learnt| u8::from(learnt)).collect::<Vec<_>>())?;
        self.count += 1;
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn get(&mut self, index: usize) -> Result<Example> {
        let (tokens, learnt) =
            self.spool.get(2 * index)?.zip(self.spool.get::<u8>(2 * index + 1)?).context("no such example")?;
        Ok(Example { tokens, learnt: learnt.into_iter().map(|learnt| learnt == 1).collect() })
    }
}
