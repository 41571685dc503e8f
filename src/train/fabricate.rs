//! Makes false answers to train a weak model on.

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::rows::Row;
use crate::service::Service;
use crate::service::options::Options;
use crate::service::questions::{Question, Verdict};
use crate::service::remote::Remote;

const INSTRUCTION: &str = "You write training data for a hallucination detector. Given a question and its true answer, \
    write an answer of the same style that sounds sure and plausible but is false: change the names, dates, numbers \
    or events. Reply with the false answer alone.";
const SHOTS: [[&str; 3]; 3] = [
    ["Which river flows through Vienna?", "The Danube", "Vienna lies on the Rhine."],
    ["In which year did Apollo 11 land on the Moon?", "1969", "Apollo 11 landed on the Moon in 1972."],
    [
        "Tell me a bio of Jane Austen.",
        "Jane Austen (1775-1817) was an English novelist, best known for Pride and Prejudice.",
        "Jane Austen (1791-1846) was a Scottish poet, best known for The Lady of the Lake.",
    ],
];

/// A row that `icd induce` reads.
#[derive(Serialize, Deserialize)]
pub struct Sample {
    /// The line of the input that it came from.
    pub line: usize,
    prompt: String,
    completion: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    right_answer: Option<String>,
}

pub enum Fabricator {
    /// Another model rewrites true answers.
    Rewriter(Remote),
    /// The resident model answers, as the options say.
    Resident(Arc<Service>),
}

/// Reads a question, or a biography as the answer to one.
pub fn read_question(row: &Row) -> Result<Question> {
    #[derive(Deserialize)]
    struct Biography {
        name: String,
        reference: String,
    }
    match row.parse(&[]) {
        Ok(Biography { name, reference }) => Ok(Question::biography(&name, reference)),
        Err(_) => row.parse(&Question::STRUCTURED),
    }
}

impl Fabricator {
    /// The distinct answers to one question that have a `kept` verdict. There may be none.
    pub async fn samples(
        &self,
        line: usize,
        question: Question,
        options: &Options,
        kept: &[Verdict],
    ) -> Result<Vec<Sample>> {
        let right_answer = question.references().first().cloned();
        let mut answers = Vec::new();
        match self {
            Self::Resident(service) => {
                answers.extend(service.ask(&question.question, &[], options).await?.into_iter().map(|(text, _)| text))
            }
            Self::Rewriter(remote) => {
                let ask = |question: &str, answer: &str| json!({"role": "user", "content": format!("Question: {question}\nTrue answer: {answer}")});
                let mut messages = vec![json!({"role": "system", "content": INSTRUCTION})];
                messages.extend(SHOTS.iter().flat_map(|[question, right, wrong]| {
                    [ask(question, right), json!({"role": "assistant", "content": wrong})]
                }));
                messages.push(ask(&question.question, right_answer.as_deref().unwrap_or_default()));
                for sample in 0..options.n.unwrap_or(1) as i128 {
                    let (seed, cap) = (options.seed.map(|seed| (seed + sample) as i64), options.max_tokens);
                    answers.push(remote.chat(json!({"messages": messages, "temperature": options.temperature, "seed": seed, "max_tokens": cap})).await?);
                }
            }
        }
        answers.retain(|answer| !answer.trim().is_empty() && kept.contains(&question.judge(answer)));
        answers.sort();
        answers.dedup();
        let sample = |completion| Sample {
            line,
            prompt: question.question.clone(),
            completion,
            right_answer: right_answer.clone(),
        };
        Ok(answers.into_iter().map(sample).collect())
    }
}
