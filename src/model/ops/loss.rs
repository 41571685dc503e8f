//! The loss that every trainer lowers.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_nn::ops::log_softmax;

use super::{RowOp, from_rows, with_values};
use crate::kernels::{pool, vector};

/// For each row of logits, a weighted cross-entropy plus a weighted divergence from an anchor's row.
#[derive(Clone)]
pub struct TokenLoss {
    /// Each row's token, and its weight.
    pub targets: Arc<[(u32, f32)]>,
    /// Frozen logits, and the weight of the KL divergence from them.
    pub anchor: Option<(Tensor, f32)>,
}

impl TokenLoss {
    /// The sum over the rows.
    pub fn total(&self, logits: &Tensor) -> Result<Tensor> {
        if logits.device().is_cpu() { self.apply(logits)?.sum_all() } else { self.by_plain_operations(logits) }
    }

    fn by_plain_operations(&self, logits: &Tensor) -> Result<Tensor> {
        let (tokens, weights): (Vec<_>, Vec<_>) = self.targets.iter().copied().unzip();
        let own = log_softmax(logits, 1)?;
        let chosen = own.gather(&Tensor::new(tokens, logits.device())?.unsqueeze(1)?, 1)?.squeeze(1)?;
        let loss = (chosen * Tensor::new(weights, logits.device())?)?.sum_all()?.neg()?;
        let Some((anchor, weight)) = &self.anchor else { return Ok(loss) };
        let held = log_softmax(anchor, 1)?;
        loss + ((held.exp()? * (held - own)?)?.sum_all()? * f64::from(*weight))?
    }

    fn anchor_probabilities(&self, row: usize) -> Option<(Vec<f32>, f32)> {
        let (logits, weight) = self.anchor.as_ref()?;
        let mut probabilities = vec![0.0; logits.dims()[1]];
        let width = probabilities.len();
        with_values(logits, |logits| vector::softmax(&logits[row * width..][..width], 1.0, &mut probabilities)).ok()?;
        Some((probabilities, *weight))
    }
}

impl RowOp for TokenLoss {
    const NAME: &'static str = "token-loss";

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let loss = |(row, logits): (usize, &[f32])| {
            let ((token, weight), normalizer) = (self.targets[row], vector::log_sum_exp(logits));
            let divergence = self.anchor_probabilities(row).map_or(0.0, |(anchor, weight)| {
                let terms = anchor
                    .iter()
                    .zip(logits)
                    .filter(|(p, _)| **p > 1e-9)
                    .map(|(p, logit)| p * (p.ln() + normalizer - logit));
                weight * terms.sum::<f32>()
            });
            weight * (normalizer - logits[token as usize]) + divergence
        };
        let width = x.dim(1)?;
        from_rows(with_values(x, |x| pool::map(x.chunks(width).enumerate().collect(), loss))?, 1)
    }

    fn backward(&self, x: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let (width, outer) = (x.dim(1)?, gradient.flatten_all()?.to_vec1::<f32>()?);
        let mut slopes = vec![0.0; x.elem_count()];
        with_values(x, |x| {
            pool::for_each_row(&mut slopes, width, |row, slopes| {
                let ((token, weight), anchor) = (self.targets[row], self.anchor_probabilities(row));
                vector::softmax(&x[row * width..][..width], 1.0, slopes);
                match anchor {
                    None => slopes.iter_mut().for_each(|p| *p *= outer[row] * weight),
                    Some((anchor, pull)) => {
                        slopes
                            .iter_mut()
                            .zip(anchor)
                            .for_each(|(p, held)| *p = outer[row] * (weight * *p + pull * (*p - held)));
                    }
                }
                slopes[token as usize] -= outer[row] * weight;
            });
        })?;
        from_rows(slopes, width)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Var};

    use super::*;

    #[test]
    fn the_loss_and_its_gradient_equal_those_of_plain_operations() -> Result<()> {
        let logits = Var::new(&[[0.5f32, -1.0, 2.0], [0.0, 3.0, 1.0]], &Device::Cpu)?;
        let anchor = Tensor::new(&[[1f32, 0.0, 0.0], [2.0, -2.0, 1.0]], &Device::Cpu)?;
        let loss = TokenLoss { targets: [(1, 0.5), (2, 0.0)].into(), anchor: Some((anchor, 0.3)) };
        let (ours, plain) = (loss.total(&logits)?, loss.by_plain_operations(&logits)?);
        let [our_slopes, plain_slopes] =
            [&ours, &plain].map(|loss| loss.backward().unwrap().get(&logits).unwrap().clone());
        for difference in [(ours - plain)?, (our_slopes - plain_slopes)?] {
            assert!(difference.abs()?.sum_all()?.to_scalar::<f32>()? < 1e-5);
        }
        Ok(())
    }
}
