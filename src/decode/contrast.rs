//! The contrast rule. With `p` the original, `q` the weak model and `a` the request's adjustments:
//!
//! - a token is plausible if `log p + a ≥ log alpha + max(log p + a)`;
//! - a plausible token scores `beta · log p − log q + a`.
//!
//! Both normalisers shift every score alike, so logits stand in for log probabilities, and `q` is needed only on the
//! plausible set.

use super::sampling::first_best;
use crate::kernels::vector;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Contrast {
    pub alpha: f32,
    pub beta: f32,
    /// Swaps the two models in the score, but not in the cut, so that text stays fluent and turns false.
    pub reversed: bool,
}

impl Contrast {
    pub const fn new(alpha: f32, beta: f32) -> Self {
        Self { alpha, beta, reversed: false }
    }

    /// Of the original's logit, and of the weak model's.
    pub fn weights(self) -> [f32; 2] {
        if self.reversed { [-1.0, self.beta] } else { [self.beta, -1.0] }
    }

    pub fn score(self, original: f32, weak: f32) -> f32 {
        self.weights()[0] * original + self.weights()[1] * weak
    }
}

/// The tokens that pass the cut, in rising order. It is never empty.
pub struct Plausible {
    tokens: Vec<u32>,
    /// Less the favourite's, so that a large beta does not cost precision.
    logits: Vec<f32>,
    adjustments: Option<Vec<f32>>,
    favourite: u32,
}

/// The plausible tokens' scores: log probabilities up to a constant.
pub struct Scores {
    pub tokens: Vec<u32>,
    pub values: Vec<f32>,
}

impl Plausible {
    pub fn cut(logits: &[f32], adjustments: Option<&[f32]>, alpha: f32) -> Self {
        let adjusted: Option<Vec<f32>> =
            adjustments.map(|added| logits.iter().zip(added).map(|(x, a)| x + a).collect());
        let adjusted = adjusted.as_deref().unwrap_or(logits);
        // The floor stays finite at alpha 0, so forbidden tokens stay out.
        let tokens = vector::at_least(adjusted, (vector::max(adjusted) + alpha.ln()).max(f32::MIN));
        let favourite = first_best(adjusted);
        Self {
            logits: tokens.iter().map(|&token| logits[token as usize] - logits[favourite]).collect(),
            adjustments: adjustments.map(|added| gather(added, &tokens)),
            tokens,
            favourite: favourite as u32,
        }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// What the original alone would pick.
    pub fn favourite(&self) -> u32 {
        self.favourite
    }

    /// `weak` has a logit for each plausible token. Without it, the scores are the original's own.
    pub fn score(self, weak: Option<(Contrast, &[f32])>) -> Scores {
        let mut values = self.logits;
        if let Some((contrast, weak)) = weak {
            values.iter_mut().zip(weak).for_each(|(value, &weak)| *value = contrast.score(*value, weak));
        }
        if let Some(adjustments) = self.adjustments {
            values.iter_mut().zip(adjustments).for_each(|(value, added)| *value += added);
        }
        Scores { tokens: self.tokens, values }
    }
}

pub fn gather(row: &[f32], tokens: &[u32]) -> Vec<f32> {
    tokens.iter().map(|&token| row[token as usize]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn log_softmax(x: &[f64]) -> Vec<f64> {
        let normalizer = x.iter().map(|x| x.exp()).sum::<f64>().ln();
        x.iter().map(|x| x - normalizer).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(128))]

        #[test]
        fn logits_give_what_the_equations_give(
            mut rows in prop::collection::vec(
                (-8.0..8.0f32, -8.0..8.0f32, prop::sample::select(vec![0.0, 0.0, 2.5, f32::NEG_INFINITY])),
                1..40,
            ),
            alpha in prop::sample::select(vec![0.0, 0.01, 0.1, 1.0f32]),
            beta in 0.1..5.0f32,
        ) {
            rows[0].2 = 0.0;
            let column = |pick: fn(&(f32, f32, f32)) -> f32| rows.iter().map(pick).collect::<Vec<_>>();
            let (original, weak, added) = (column(|row| row.0), column(|row| row.1), column(|row| row.2));
            let widen = |x: &[f32]| x.iter().map(|&x| f64::from(x)).collect::<Vec<_>>();
            let (p, q, a) = (log_softmax(&widen(&original)), log_softmax(&widen(&weak)), widen(&added));
            let best = (0..p.len()).map(|x| p[x] + a[x]).fold(f64::MIN, f64::max);
            let set: Vec<_> = (0..p.len()).filter(|&x| a[x].is_finite() && p[x] + a[x] >= f64::from(alpha).ln() + best).collect();
            let expected = log_softmax(&set.iter().map(|&x| f64::from(beta) * p[x] - q[x] + a[x]).collect::<Vec<_>>());

            let plausible = Plausible::cut(&original, Some(&added), alpha);
            let weak = gather(&weak, plausible.tokens());
            let scores = plausible.score(Some((Contrast::new(alpha, beta), &weak)));
            prop_assert_eq!(scores.tokens.iter().map(|&x| x as usize).collect::<Vec<_>>(), set);
            prop_assert!(log_softmax(&widen(&scores.values)).iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3));
        }
    }
}
