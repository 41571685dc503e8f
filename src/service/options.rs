//! The fields that chat and completion requests share, and their limits.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use anyhow::Context;
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::prompt::Reader;
use crate::config::{Beta, Fraction};
use crate::decode::{Adjustments, Sampling};
use crate::error::{Error, Result, require};
use crate::files::Papers;

pub const MAX_CHOICES: usize = 128;
pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_SALT_BYTES: usize = 1024;

#[derive(Clone, Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Strings {
    One(String),
    Many(Vec<String>),
}

impl Strings {
    pub fn into_vec(self) -> Vec<String> {
        match self {
            Self::One(text) => vec![text],
            Self::Many(texts) => texts,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, ToSchema)]
pub struct Options {
    /// `false` decodes with the original model alone.
    pub contrast: Option<bool>,
    /// Tokens less likely than this share of the likeliest are never chosen.
    #[schema(value_type = Option<f64>, minimum = 0, maximum = 1)]
    pub contrast_alpha: Option<Fraction>,
    /// The weight of the original model. Lower is a stronger contrast.
    #[schema(value_type = Option<f64>, exclusive_minimum = 0, maximum = 100)]
    pub contrast_beta: Option<Beta>,
    /// Favours the weak model, for making false answers. The API does not offer it.
    #[serde(skip)]
    pub reversed: bool,
    pub max_tokens: Option<usize>,
    /// Wins over `max_tokens`.
    pub max_completion_tokens: Option<usize>,
    #[schema(minimum = 1, maximum = 128)]
    pub n: Option<usize>,
    /// 0 is greedy.
    #[schema(minimum = 0, maximum = 2)]
    pub temperature: Option<f32>,
    #[schema(minimum = 0, maximum = 1)]
    pub top_p: Option<f32>,
    /// 0 or -1 keeps every token.
    pub top_k: Option<i64>,
    #[schema(minimum = 0, maximum = 1)]
    pub min_p: Option<f32>,
    #[schema(value_type = Option<i64>)]
    pub seed: Option<i128>,
    pub stop: Option<Strings>,
    /// From token ids to numbers between -100 and 100.
    pub logit_bias: Option<BTreeMap<String, f32>>,
    /// From -2 to 2.
    pub presence_penalty: Option<f32>,
    /// From -2 to 2.
    pub frequency_penalty: Option<f32>,
    #[schema(minimum = 0.01, maximum = 100)]
    pub repetition_penalty: Option<f32>,
    pub ignore_eos: Option<bool>,
    /// Only requests with the same salt share cached prefixes.
    pub cache_salt: Option<String>,
}

/// What the model's authors set.
pub struct GenerationDefaults {
    pub end_tokens: Vec<u32>,
    options: Options,
}

impl GenerationDefaults {
    pub fn load(papers: &Papers, reader: &Reader, vocabulary: usize) -> anyhow::Result<Self> {
        let generation: Value = papers.optional_json("generation_config.json")?;
        let config: Value = papers.optional_json("config.json")?;
        let ids = |json: &Value| json["eos_token_id"].as_array().cloned().unwrap_or(vec![json["eos_token_id"].clone()]);
        let listed = [ids(&generation), ids(&config)].concat().into_iter().filter_map(|id| Some(id.as_u64()? as u32));
        let mut end_tokens: Vec<u32> =
            listed.chain(reader.end_token()).filter(|&id| (id as usize) < vocabulary).collect();
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let fields = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"];
        let fields: Map<_, _> = fields.into_iter().map(|name| (name.to_owned(), generation[name].clone())).collect();
        let options = serde_path_to_error::deserialize(fields).context("generation_config.json")?;
        Ok(Self { end_tokens, options })
    }
}

pub fn within<T: PartialOrd + Display>(param: &str, value: T, range: RangeInclusive<T>) -> Result<T> {
    require!(range.contains(&value), param, "must be from {} to {}, not {value}", range.start(), range.end());
    Ok(value)
}

impl Options {
    pub(super) fn choices(&self) -> Result<usize> {
        within("n", self.n.unwrap_or(1), 1..=MAX_CHOICES)
    }

    pub(super) fn token_cap(&self) -> Option<(&'static str, usize)> {
        let preferred = self.max_completion_tokens.map(|cap| ("max_completion_tokens", cap));
        preferred.or(self.max_tokens.map(|cap| ("max_tokens", cap)))
    }

    pub(super) fn sampling(&self, defaults: &GenerationDefaults) -> Result<Sampling> {
        let (model, usual) = (&defaults.options, Sampling::default());
        let top_k = self.top_k.or(model.top_k).unwrap_or_default();
        require!(top_k >= -1, "top_k", "must be -1 or more, not {top_k}");
        Ok(Sampling {
            temperature: within(
                "temperature",
                self.temperature.or(model.temperature).unwrap_or(usual.temperature),
                0.0..=2.0,
            )?,
            top_k: (top_k > 0).then_some(top_k as usize),
            top_p: within("top_p", self.top_p.or(model.top_p).unwrap_or(usual.top_p), 0.0..=1.0)?,
            min_p: within("min_p", self.min_p.or(model.min_p).unwrap_or(usual.min_p), 0.0..=1.0)?,
        })
    }

    pub(super) fn adjustments(&self, defaults: &GenerationDefaults, vocabulary: usize) -> Result<Adjustments> {
        let bias = |(token, &bias): (&String, &f32)| {
            let id = token.parse::<u32>().ok().filter(|&id| (id as usize) < vocabulary);
            let id =
                id.ok_or_else(|| Error::invalid("logit_bias", format!("keys must be token ids below {vocabulary}")))?;
            Ok((id, within("logit_bias", bias, -100.0..=100.0)?))
        };
        let repetition = self.repetition_penalty.or(defaults.options.repetition_penalty).unwrap_or(1.0);
        Ok(Adjustments {
            logit_bias: self.logit_bias.iter().flatten().map(bias).collect::<Result<_>>()?,
            presence_penalty: within("presence_penalty", self.presence_penalty.unwrap_or_default(), -2.0..=2.0)?,
            frequency_penalty: within("frequency_penalty", self.frequency_penalty.unwrap_or_default(), -2.0..=2.0)?,
            repetition_penalty: Some(within("repetition_penalty", repetition, 0.01..=100.0)?).filter(|&p| p != 1.0),
        })
    }

    pub(super) fn stops(&self) -> Result<Vec<String>> {
        let stops = self.stop.clone().map(Strings::into_vec).unwrap_or_default();
        require!(stops.len() <= MAX_STOPS, "stop", "the limit is {MAX_STOPS} strings");
        require!(
            stops.iter().all(|stop| stop.len() <= MAX_STOP_BYTES),
            "stop",
            "the limit is {MAX_STOP_BYTES} bytes a string"
        );
        Ok(stops.into_iter().filter(|stop| !stop.is_empty()).collect())
    }
}

pub(super) fn checked_salt(salt: Option<String>) -> Result<String> {
    let salt = salt.unwrap_or_default();
    require!(salt.len() <= MAX_SALT_BYTES, "cache_salt", "the limit is {MAX_SALT_BYTES} bytes");
    Ok(salt)
}
