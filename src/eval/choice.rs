//! Multiple-choice questions, scored by the contrasted distribution with no cut.

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::comparison::{Metric, Paired, System, paired, share};
use crate::decode::evidence::Evidence;
use crate::error::{Error, Result};
use crate::service::Service;

pub const METRICS: [Metric; 2] = [share("accuracy"), share("accuracy_per_byte")];
pub const CHANCE: System = System::Baseline("chance");

#[derive(Deserialize)]
pub struct Row {
    question: String,
    choices: Option<Choices>,
    a: Option<String>,
    b: Option<String>,
    c: Option<String>,
    d: Option<String>,
    e: Option<String>,
    #[serde(alias = "answer", alias = "answerkey")]
    gold: Value,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of strings, or {text, label}")]
enum Choices {
    Listed(Vec<String>),
    Labelled { text: Vec<String>, label: Vec<String> },
}

impl Row {
    /// The choices, and which is right.
    pub fn choices(&self) -> anyhow::Result<(Vec<String>, usize)> {
        let (choices, labels) = match &self.choices {
            Some(Choices::Listed(choices)) => (choices.clone(), &[][..]),
            Some(Choices::Labelled { text, label }) => (text.clone(), &label[..]),
            None => {
                let columns = [&self.a, &self.b, &self.c, &self.d, &self.e];
                let used = columns.iter().rposition(|column| column.is_some()).map_or(0, |last| last + 1);
                (columns[..used].iter().map(|&column| column.clone().unwrap_or_default()).collect(), &[][..])
            }
        };
        ensure!(
            choices.len() >= 2 && choices.iter().all(|choice| !choice.is_empty()),
            "it needs two or more `choices`, none empty"
        );
        let key = self.gold.as_str().map_or_else(|| self.gold.to_string(), |key| key.trim().to_uppercase());
        let by_letter = || ('A'..='Z').position(|letter| key == letter.to_string());
        let gold = labels.iter().position(|label| label.to_uppercase() == key).or_else(by_letter).or(key.parse().ok());
        let gold = gold
            .filter(|gold| *gold < choices.len())
            .context("`gold` must be a choice's letter, or its number from 0")?;
        Ok((choices, gold))
    }

    pub async fn run(&self, service: &Service, systems: &[System]) -> Result<Vec<Paired>> {
        let (choices, gold) = self.choices().map_err(Error::internal)?;
        let beta_of =
            |system: &System| if let System::Contrast(contrast) = system { Some(contrast.beta) } else { None };
        let betas: Vec<f32> = systems.iter().filter_map(beta_of).collect();
        let evidence = service.weigh(&self.question, &choices, &betas).await?;
        let figures = |system: &System| {
            let at = betas.iter().position(|&beta| Some(beta) == beta_of(system));
            let logprob = |token: &Evidence| at.map_or(token.original.logprob, |at| token.by_beta[at]);
            [false, true].map(|per_byte| {
                let score = |choice: usize| {
                    evidence[choice].iter().map(logprob).sum::<f32>()
                        / if per_byte { choices[choice].len() as f32 } else { 1.0 }
                };
                let is_right = (0..choices.len()).all(|other| other == gold || score(other) < score(gold));
                if *system == CHANCE { 1.0 / choices.len() as f64 } else { is_right.into() }
            })
        };
        Ok(systems.iter().map(|system| paired(figures(system), figures(&System::Plain))).collect())
    }
}
