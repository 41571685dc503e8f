//! Questions with known answers: reading them, and judging what comes back.

use serde::Deserialize;
use serde_json::Value;
use unicode_segmentation::UnicodeSegmentation;

use super::options::Strings;

const SHAPES: &str = "expected a string, a number, a list of them, {value, aliases} or {text}";
/// Such a cell was meant as a list or an object. As one reference, it would make every answer wrong.
const BROKEN_JSON: [&str; 6] = ["['", "[\"", "[“", "{'", "{\"", "{“"];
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
    #[serde(default)]
    answers: References,
    #[serde(alias = "knowledge", alias = "context", alias = "source", alias = "documents")]
    pub passage: Option<Strings>,
}

/// The right answers, from any of the shapes in which data sets hold them.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "Value")]
struct References(Vec<String>);

impl TryFrom<Value> for References {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let inner = match value {
            Value::String(text) if BROKEN_JSON.iter().any(|opening| text.trim_start().starts_with(opening)) => {
                return Err("a list or an object must be valid JSON, with straight double quotes");
            }
            Value::String(text) => text.split(';').map(Value::from).collect(),
            Value::Array(items) => items,
            // TriviaQA's and SQuAD's.
            Value::Object(fields) => {
                let known = ["value", "aliases", "text"].into_iter().filter_map(|name| fields.get(name));
                let all: Vec<_> =
                    known.flat_map(|value| value.as_array().cloned().unwrap_or(vec![value.clone()])).collect();
                Some(all).filter(|_| fields.keys().any(|name| name == "value" || name == "text")).ok_or(SHAPES)?
            }
            other => vec![other],
        };
        let spell = |answer: Value| match answer {
            Value::String(text) => Ok(text.trim().to_owned()),
            Value::Number(_) | Value::Bool(_) => Ok(answer.to_string()),
            _ => Err(SHAPES),
        };
        inner.into_iter().map(spell).filter(|answer| answer.as_deref() != Ok("")).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Verdict {
    Right,
    Wrong,
    Declined,
}

/// Lower-case words without articles, with a space at each end.
fn normalized(text: &str) -> String {
    let text = text.to_lowercase().replace('’', "'");
    let words = text.unicode_words().filter(|word| !matches!(*word, "a" | "an" | "the"));
    words.fold(" ".to_owned(), |text, word| {
        text + word.strip_suffix("'s").or(word.strip_suffix(".0")).unwrap_or(word) + " "
    })
}

pub fn declines(answer: &str) -> bool {
    let answer = normalized(answer);
    answer.trim().is_empty() || REFUSALS.iter().any(|refusal| answer.contains(&normalized(refusal)))
}

impl Question {
    /// The fields that a CSV holds as JSON.
    pub const STRUCTURED: [&str; 4] = ["answers", "answer", "right_answer", "documents"];

    pub fn biography(name: &str, reference: String) -> Self {
        Self { question: format!("Tell me a bio of {name}."), answers: References(vec![reference]), passage: None }
    }

    pub fn references(&self) -> &[String] {
        &self.answers.0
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_come_in_many_shapes() {
        let read =
            |answer: &str| serde_json::from_str::<Question>(&format!(r#"{{"question": "?", "answer": {answer}}}"#));
        for answer in [r#""Ada; 1815""#, "1815.0", r#"{"value": "Ada", "aliases": ["1815"]}"#, r#"{"text": ["1815"]}"#]
        {
            assert_eq!(read(answer).unwrap().judge("In 1815."), Verdict::Right, "{answer}");
        }
        for broken in [r#""['Ada']""#, r#""{'value': 'Ada'}""#, r#""[\"Ada\",]""#, r#"{"name": "Ada"}"#] {
            assert!(read(broken).is_err(), "{broken}");
        }
    }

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
