//! The fitted models that turn a word's features into a probability, and the file that holds them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Scored;
use super::features::{self, Features};
use crate::files::read_text;

pub const FORMAT_VERSION: u32 = 1;
const BUNDLED: &str = include_str!("../../assets/calibration.json");

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Calibration {
    pub version: u32,
    pub grounded: Scorer,
    pub closed_book: Scorer,
}

/// A word is hallucinated if any of several causes holds, and each cause is a logistic model of its features.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scorer {
    pub fitted_to: Provenance,
    pub threshold: f32,
    pub causes: Vec<Cause>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Provenance {
    pub model: String,
    /// The weak model, which only `closed_book` reads.
    pub weak: Option<String>,
    pub rows: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cause {
    pub bias: f32,
    pub weights: BTreeMap<String, f32>,
}

impl Calibration {
    /// Reads a calibration file, or the bundled one.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Self::parse(BUNDLED) };
        Self::parse(&read_text(path)?).with_context(|| format!("cannot load the calibration {}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let json: Value = serde_json::from_str(text)?;
        ensure!(
            json["version"] == FORMAT_VERSION,
            "its `version` is {}; this release reads {FORMAT_VERSION}",
            json["version"]
        );
        let calibration: Self = serde_path_to_error::deserialize(json)?;
        for (scorer, source) in [(&calibration.grounded, Some("")), (&calibration.closed_book, None)] {
            ensure!((0.0..=1.0).contains(&scorer.threshold), "`threshold` must be from 0 to 1");
            ensure!(!scorer.causes.is_empty(), "`causes` must not be empty");
            let known = features::describe("", source, None, &[]).columns;
            for name in scorer.causes.iter().flat_map(|cause| cause.weights.keys()) {
                ensure!(known.contains_key(name), "the feature `{name}` is unknown");
            }
        }
        Ok(calibration)
    }
}

impl Scorer {
    pub fn score(&self, features: &Features) -> Vec<Scored> {
        let mut clean = vec![1.0; features.words.len()];
        for cause in &self.causes {
            let mut logits = vec![cause.bias; clean.len()];
            for (name, weight) in &cause.weights {
                logits.iter_mut().zip(&features.columns[name]).for_each(|(logit, value)| *logit += weight * value);
            }
            clean.iter_mut().zip(logits).for_each(|(clean, logit)| *clean /= 1.0 + logit.exp());
        }
        features.words.iter().cloned().zip(clean.into_iter().map(|clean: f32| 1.0 - clean)).collect()
    }
}
