//! From logits to a token: adjustments, the contrast rule, and the draw.

pub mod contrast;
pub mod draft;
pub mod evidence;
pub mod grammar;
mod sampling;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
pub use sampling::Sampling;

use self::contrast::{Contrast, Plausible, Scores};
use self::grammar::Grammar;
use crate::kernels::cuda::{Pick, Rule};
use crate::kernels::vector;

/// What a request adds to the original's logits.
#[derive(Clone, Debug, Default)]
pub struct Adjustments {
    pub logit_bias: Vec<(u32, f32)>,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Shrinks the logits of tokens in the prompt or the answer by this factor.
    pub repetition_penalty: Option<f32>,
}

/// Chooses the tokens of one answer.
pub struct Chooser {
    sampling: Sampling,
    adjustments: Adjustments,
    grammar: Option<Grammar>,
    rng: ChaCha8Rng,
    counts: BTreeMap<u32, u32>,
    seen: BTreeSet<u32>,
}

pub struct Choice {
    pub token: u32,
    /// Contrast preferred another token than the original did, and the original's was not drawn.
    pub changed: bool,
    pub completes_grammar: bool,
}

impl Chooser {
    /// Each `stream` of one `seed` draws its own numbers.
    pub fn new(
        sampling: Sampling,
        adjustments: Adjustments,
        grammar: Option<Grammar>,
        (seed, stream): (u64, u64),
        prompt: &[u32],
    ) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        rng.set_stream(stream);
        let seen = adjustments.repetition_penalty.map_or_else(BTreeSet::new, |_| prompt.iter().copied().collect());
        Self { sampling, adjustments, grammar, rng, counts: BTreeMap::new(), seen }
    }

    /// Where the cut is. With no contrast, it drops only what can be neither drawn nor reported.
    pub fn alpha(&self, contrast: Option<Contrast>, wants_evidence: bool) -> f32 {
        let only_the_best = self.sampling.is_greedy() && !wants_evidence;
        contrast.map_or(if only_the_best { 1.0 } else { 0.0 }, |contrast| contrast.alpha)
    }

    /// The tokens that pass the cut at `alpha`, once the request has had its say.
    pub fn plausible(&mut self, logits: &[f32], alpha: f32) -> Result<Plausible> {
        ensure!(vector::all_finite(logits), "it gave logits that are not finite");
        Ok(Plausible::cut(logits, self.adjust(logits)?.as_deref(), alpha))
    }

    /// Scores the plausible set against the weak model's logits for it, if any, and draws.
    pub fn choose(&mut self, plausible: Plausible, weak: Option<(Contrast, &[f32])>) -> Result<(Choice, Scores)> {
        ensure!(weak.is_none_or(|(_, logits)| vector::all_finite(logits)), "the weak model's logits are not finite");
        let favourite = plausible.favourite();
        let scores = plausible.score(weak);
        // One number a step, needed or not, so that a step's draw does not depend on earlier sets.
        let token = scores.tokens[self.sampling.draw(&scores.values, self.rng.random())];
        let best = if token == favourite { token } else { scores.tokens[sampling::first_best(&scores.values)] };
        Ok((self.commit(token, favourite, best)?, scores))
    }

    /// This step's cut and draw, for a GPU to follow. Asking again gives the same rule, until [`Self::accept`].
    pub fn rule(&mut self, contrast: Option<Contrast>, vocabulary: usize) -> Result<Rule> {
        let Sampling { temperature, top_k, top_p, min_p } = self.sampling;
        Ok(Rule {
            added: self.additions(vocabulary)?,
            repeated: self.adjustments.repetition_penalty.map(|penalty| (self.seen.iter().copied().collect(), penalty)),
            alpha: self.alpha(contrast, false),
            weights: contrast.map_or([1.0, 0.0], Contrast::weights),
            temperature: if self.sampling.is_greedy() { 0.0 } else { temperature },
            top_k,
            top_p,
            min_p,
            uniform: self.rng.clone().random(),
        })
    }

    /// Takes the token that a GPU chose by [`Self::rule`].
    pub fn accept(&mut self, pick: Pick) -> Result<Choice> {
        ensure!(pick.is_finite != 0, "it gave logits that are not finite");
        self.rng.random::<f64>();
        self.commit(pick.token, pick.favourite, pick.best)
    }

    fn commit(&mut self, token: u32, favourite: u32, best: u32) -> Result<Choice> {
        *self.counts.entry(token).or_default() += 1;
        self.seen.insert(token);
        let completes_grammar = self.grammar.as_mut().map_or(Ok(false), |grammar| grammar.accept(token))?;
        Ok(Choice { token, changed: token != favourite && best != favourite, completes_grammar })
    }

    /// Each token's adjustment, or `None` if the request makes none.
    fn adjust(&mut self, logits: &[f32]) -> Result<Option<Vec<f32>>> {
        let mut added = self.additions(logits.len())?;
        if let Some((added, penalty)) = added.as_mut().zip(self.adjustments.repetition_penalty) {
            for &token in &self.seen {
                let logit = logits[token as usize];
                added[token as usize] += if logit > 0.0 { logit / penalty } else { logit * penalty } - logit;
            }
        }
        Ok(added)
    }

    /// The adjustments that do not depend on the logits.
    fn additions(&mut self, vocabulary: usize) -> Result<Option<Vec<f32>>> {
        let Adjustments { ref logit_bias, presence_penalty, frequency_penalty, repetition_penalty } = self.adjustments;
        let penalised = presence_penalty != 0.0 || frequency_penalty != 0.0 || repetition_penalty.is_some();
        if !penalised && logit_bias.is_empty() && self.grammar.is_none() {
            return Ok(None);
        }
        let mut added = match &mut self.grammar {
            Some(grammar) => grammar.mask(vocabulary)?,
            None => vec![0.0; vocabulary],
        };
        logit_bias.iter().for_each(|&(token, bias)| added[token as usize] += bias);
        for (&token, &count) in &self.counts {
            added[token as usize] -= presence_penalty + frequency_penalty * count as f32;
        }
        Ok(Some(added))
    }
}
