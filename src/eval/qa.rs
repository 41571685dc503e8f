//! Generated answers to questions with known answers.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::comparison::{Metric, Paired, System, count, paired, share};
use crate::config::{Beta, Fraction};
use crate::error::Result;
use crate::service::Service;
use crate::service::answer::End;
use crate::service::options::Options;
use crate::service::questions::{Question, Verdict};

pub const METRICS: [Metric; 7] = [
    share("accuracy"),
    share("wrong"),
    share("declined"),
    share("accuracy_at_equal_length"),
    count("tokens"),
    share("repetition"),
    share("changed_tokens"),
];

/// Each system's answer to one question. They are asked at once, so they share what they can of the prompt.
pub async fn answers(
    service: &Arc<Service>,
    (question, passages): (&str, &[String]),
    systems: &[System],
    options: &Options,
) -> Result<Vec<(String, End)>> {
    let ask = async |system: &System| {
        let options = match *system {
            System::Contrast(contrast) => Options {
                contrast_alpha: Some(Fraction(contrast.alpha.into())),
                contrast_beta: Some(Beta(contrast.beta.into())),
                ..options.clone()
            },
            System::MinP(alpha) => Options { contrast: Some(false), min_p: Some(alpha), ..options.clone() },
            System::Plain | System::Baseline(_) => Options { contrast: Some(false), ..options.clone() },
        };
        Ok(service.ask(question, passages, &options).await?.remove(0))
    };
    try_join_all(systems.iter().map(ask)).await
}

/// Judges each answer beside the first, which is plain decoding's.
pub fn judge(question: &Question, answers: &[(String, End)]) -> Vec<Paired> {
    let figures = |(text, end): &(String, End), (other, _): &(String, End)| {
        let words: Vec<_> = text.split_whitespace().collect();
        // A longer answer has more chances to hold the reference.
        let cut = words[..words.len().min(other.split_whitespace().count())].join(" ");
        let [right, wrong, declined] = [Verdict::Right, Verdict::Wrong, Verdict::Declined]
            .map(|verdict| f64::from(question.judge(text) == verdict));
        let (tokens, changed) =
            (end.usage.completion as f64, end.contrast.as_ref().map_or(0, |contrast| contrast.changed_tokens));
        [
            right,
            wrong,
            declined,
            f64::from(question.judge(&cut) == Verdict::Right),
            tokens,
            repetition(&words),
            changed as f64 / tokens,
        ]
    };
    answers.iter().map(|answer| paired(figures(answer, &answers[0]), figures(&answers[0], answer))).collect()
}

/// The share of runs of three words that repeat an earlier one.
fn repetition(words: &[&str]) -> f64 {
    let runs = words.windows(3);
    (runs.len() - runs.clone().collect::<HashSet<_>>().len()) as f64 / runs.len().max(1) as f64
}
