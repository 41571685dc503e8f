//! What the models thought of a token, whether it was drawn or given.

use anyhow::{Result, ensure};

use super::contrast::{Contrast, Plausible, Scores};
use super::sampling::best_first;
use crate::kernels::vector;

/// OpenAI's log probability for a token that cannot be drawn.
pub const IMPOSSIBLE: f32 = -9999.0;

/// One model's view of a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Belief {
    pub logprob: f32,
    pub best_logprob: f32,
    pub entropy: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    pub token: u32,
    /// Under the contrasted distribution, before temperature.
    pub logprob: f32,
    /// The same at each of the job's other betas.
    pub by_beta: Vec<f32>,
    pub original: Belief,
    pub weak: Option<Belief>,
    /// The likeliest tokens under the contrasted distribution, best first.
    pub top: Vec<(u32, f32)>,
}

/// A step's full rows of logits, padding included.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub original: &'a [f32],
    pub weak: Option<&'a [f32]>,
    /// How many of their entries are tokens.
    pub vocabulary: usize,
}

impl Belief {
    fn new(logits: &[f32], token: u32) -> Result<Self> {
        ensure!(vector::all_finite(logits), "it gave logits that are not finite");
        let normalizer = vector::log_sum_exp(logits);
        Ok(Self {
            logprob: logits[token as usize] - normalizer,
            best_logprob: vector::max(logits) - normalizer,
            entropy: vector::entropy(logits, normalizer),
        })
    }
}

impl Evidence {
    /// For a token drawn from `scores`, with the `top` likeliest beside it.
    pub fn of_drawn(token: u32, rows: Rows, scores: &Scores, top: usize) -> Result<Self> {
        let (original, weak) = (Belief::new(rows.original, token)?, rows.weak.map(|weak| Belief::new(weak, token)));
        let normalizer = vector::log_sum_exp(&scores.values);
        let logprob_of = |token: u32| match scores.tokens.binary_search(&token) {
            Ok(place) => (scores.values[place] - normalizer).max(IMPOSSIBLE),
            Err(_) => IMPOSSIBLE,
        };
        let mut best: Vec<u32> = highest(&scores.values, top).map(|place| scores.tokens[place as usize]).collect();
        if best.len() < top {
            // Clients expect as many as they asked for. The nearest misses fill the list.
            let missed =
                highest(&rows.original[..rows.vocabulary], top).filter(|t| scores.tokens.binary_search(t).is_err());
            best.extend(missed.take(top - scores.tokens.len()));
        }
        let top = best.into_iter().map(|token| (token, logprob_of(token))).collect();
        Ok(Self { token, logprob: logprob_of(token), by_beta: Vec::new(), original, weak: weak.transpose()?, top })
    }

    /// For a given token, which is scored with no cut and no adjustment.
    pub fn of_given(token: u32, rows: Rows, contrast: Option<Contrast>, top: usize, betas: &[f32]) -> Result<Self> {
        ensure!(vector::all_finite(rows.original), "it gave logits that are not finite");
        let at = |contrast: Option<Contrast>| {
            Plausible::cut(&rows.original[..rows.vocabulary], None, 0.0).score(contrast.zip(rows.weak))
        };
        let evidence = Self::of_drawn(token, rows, &at(contrast), top)?;
        let by_beta = betas.iter().map(|&beta| at(Some(Contrast::new(0.0, beta))).values);
        let by_beta = by_beta.map(|scores| (scores[token as usize] - vector::log_sum_exp(&scores)).max(IMPOSSIBLE));
        Ok(Self { by_beta: by_beta.collect(), ..evidence })
    }
}

fn highest(values: &[f32], count: usize) -> impl Iterator<Item = u32> {
    let places = if count == 0 { Vec::new() } else { (0..values.len() as u32).collect() };
    best_first(values, places, count).into_iter()
}
