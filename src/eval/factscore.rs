//! Biographies, split into atomic facts and checked against a reference by a judge.

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::comparison::{Metric, Paired, count, paired, share};
use crate::service::questions::declines;
use crate::service::remote::Remote;

/// A `wins` metric counts a tie as half, over both orders of the pair.
pub const METRICS: [Metric; 6] = [
    share("precision"),
    share("response_rate"),
    count("facts"),
    share("wins_factuality"),
    share("wins_grammar"),
    share("wins_topic"),
];
const ASPECTS: [&str; 3] = ["factuality", "grammar", "topic"];
const MAX_FACTS: usize = 60;

#[derive(Deserialize)]
pub struct Row {
    pub name: String,
    reference: String,
}

/// Asks for a JSON object with these `fields`. The texts go in as JSON too, so that they stay apart from the task.
async fn consult<T: DeserializeOwned>(
    judge: &Remote,
    task: &str,
    texts: Value,
    fields: Map<String, Value>,
) -> Result<T> {
    let schema = json!({"type": "object", "properties": fields, "required": fields.keys().collect::<Vec<_>>(), "additionalProperties": false});
    let request = json!({
        "messages": [{"role": "system", "content": task}, {"role": "user", "content": format!("{texts:#}")}],
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"name": "verdict", "strict": true, "schema": schema}},
    });
    serde_json::from_str(&judge.chat(request).await?)
        .context("the judge did not reply with the JSON that was asked for")
}

async fn consult_for<T: DeserializeOwned>(
    judge: &Remote,
    task: &str,
    texts: Value,
    (field, schema): (&str, Value),
) -> Result<T> {
    let reply: Value = consult(judge, task, texts, Map::from_iter([(field.to_owned(), schema)])).await?;
    T::deserialize(&reply[field]).with_context(|| format!("the judge's reply has no usable `{field}`"))
}

impl Row {
    /// Judges each biography beside the first, which is plain decoding's.
    pub async fn judge(&self, judge: &Remote, biographies: &[String]) -> Result<Vec<Paired>> {
        let checked = try_join_all(biographies.iter().map(|biography| self.check(judge, biography))).await?;
        let wins =
            try_join_all(biographies.iter().map(|biography| self.compare(judge, biography, &biographies[0]))).await?;
        let figures = |[a, b, c]: [f64; 3], [d, e, f]: [f64; 3]| [a, b, c, d, e, f];
        let pair = |(own, wins): (&[f64; 3], [f64; 3])| {
            paired(figures(*own, wins), figures(checked[0], wins.map(|won| 1.0 - won)))
        };
        Ok(checked.iter().zip(wins).map(pair).collect())
    }

    /// Precision, whether it responds, and its number of facts.
    async fn check(&self, judge: &Remote, biography: &str) -> Result<[f64; 3]> {
        if declines(biography.split_inclusive('.').next().unwrap_or_default()) {
            return Ok([f64::NAN, 0.0, f64::NAN]);
        }
        let task = "Split the biography into atomic facts: short sentences that each state one thing. Add nothing.";
        let list = json!({"type": "array", "items": {"type": "string"}, "maxItems": MAX_FACTS});
        let facts: Vec<String> = consult_for(judge, task, json!({"biography": biography}), ("facts", list)).await?;
        let is_supported = |fact| {
            let texts = json!({"person": self.name, "reference": self.reference, "fact": fact});
            consult_for::<bool>(
                judge,
                "Say whether the reference supports the fact.",
                texts,
                ("supported", json!({"type": "boolean"})),
            )
        };
        let supported =
            try_join_all(facts.iter().map(is_supported)).await?.into_iter().filter(|&supported| supported).count();
        Ok([supported as f64 / facts.len() as f64, 1.0, facts.len() as f64])
    }

    /// For each aspect, the share of the verdicts that `own` wins. Judges favour a position, so it takes both.
    async fn compare(&self, judge: &Remote, own: &str, plain: &str) -> Result<[f64; 3]> {
        let mut wins = [0.5; 3];
        let task = "Say which biography is better, or that they tie, in factuality (by the reference), in grammar, and in keeping to the topic.";
        let fields: Map<_, _> = ASPECTS
            .iter()
            .map(|aspect| (aspect.to_string(), json!({"type": "string", "enum": ["first", "second", "tie"]})))
            .collect();
        for (first, second, own_place) in
            [(own, plain, "first"), (plain, own, "second")].into_iter().filter(|_| own != plain)
        {
            let texts = json!({"person": self.name, "reference": self.reference, "first": first, "second": second});
            let verdicts: Value = consult(judge, task, texts, fields.clone()).await?;
            for (wins, aspect) in wins.iter_mut().zip(ASPECTS) {
                *wins +=
                    match verdicts[aspect].as_str().with_context(|| format!("the judge's reply has no `{aspect}`"))? {
                        "tie" => 0.0,
                        winner if winner == own_place => 0.25,
                        _ => -0.25,
                    };
            }
        }
        Ok(wins)
    }
}
