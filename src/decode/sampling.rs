//! The draw: temperature, top-k, top-p, then min-p.

use crate::kernels::vector;

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
    pub min_p: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 1.0, top_k: None, top_p: 1.0, min_p: 0.0 }
    }
}

pub(super) fn first_best(scores: &[f32]) -> usize {
    vector::at_least(scores, vector::max(scores))[0] as usize
}

/// The places of the `count` highest scores, best first.
pub(super) fn best_first(scores: &[f32], mut places: Vec<u32>, count: usize) -> Vec<u32> {
    let order = |a: &u32, b: &u32| scores[*b as usize].total_cmp(&scores[*a as usize]).then(a.cmp(b));
    if count < places.len() {
        places.select_nth_unstable_by(count, order);
        places.truncate(count);
    }
    places.sort_unstable_by(order);
    places
}

impl Sampling {
    pub fn is_greedy(&self) -> bool {
        self.temperature < 1e-6
    }

    /// Picks a place in `scores`, by a `uniform` number from 0 up to 1.
    pub(super) fn draw(&self, scores: &[f32], uniform: f64) -> usize {
        if self.is_greedy() || scores.len() == 1 {
            return first_best(scores);
        }
        let mut weights = scores.to_vec();
        let mut total = vector::exponentiate(&mut weights, self.temperature.recip());
        let weight = |place: &u32| weights[*place as usize];
        let above = |floor: f32| vector::at_least(&weights, floor.clamp(f32::MIN_POSITIVE, 1.0));
        let mut kept = match self.top_k {
            Some(count) => {
                let kept = best_first(&weights, above(0.0), count);
                total = kept.iter().map(weight).sum();
                kept
            }
            // Tokens below this floor cannot fill the tail even together, so they need no sorting.
            None if self.top_p < 1.0 => {
                best_first(&weights, above((1.0 - self.top_p) * total / weights.len() as f32), usize::MAX)
            }
            None => above(self.min_p),
        };
        if self.top_p < 1.0 {
            kept.truncate(reaching(kept.iter().map(weight), f64::from(self.top_p * total)) + 1);
        }
        kept.retain(|place| weight(place) >= self.min_p);
        let total: f64 = kept.iter().map(weight).map(f64::from).sum();
        kept[reaching(kept.iter().map(weight), uniform * total)] as usize
    }
}

/// The place at which the running sum of `weights` reaches `target`, or the last.
fn reaching(mut weights: impl ExactSizeIterator<Item = f32>, target: f64) -> usize {
    let (last, mut sum) = (weights.len() - 1, 0.0);
    let reaches = |weight| {
        sum += f64::from(weight);
        sum >= target
    };
    weights.position(reaches).unwrap_or(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let scores = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let all = Sampling::default();
        for (sampling, weights) in [
            (all, [1.0, 4.0, 2.0, 3.0]),
            (Sampling { temperature: 0.5, ..all }, [1.0, 16.0, 4.0, 9.0]),
            (Sampling { temperature: 0.0, ..all }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { top_k: Some(3), ..all }, [0.0, 4.0, 2.0, 3.0]),
            (Sampling { top_p: 0.75, ..all }, [0.0, 4.0, 2.0, 3.0]),
            (Sampling { top_p: 0.75, top_k: Some(3), ..all }, [0.0, 4.0, 0.0, 3.0]),
            (Sampling { top_p: 0.0, ..all }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { min_p: 0.6, ..all }, [0.0, 4.0, 0.0, 3.0]),
            (Sampling { min_p: 1.0, ..all }, [0.0, 1.0, 0.0, 0.0]),
        ] {
            let mut shares = [0.0; 4];
            (0..1000).for_each(|step| shares[sampling.draw(&scores, f64::from(step) / 1000.0)] += 0.001);
            let total: f64 = weights.iter().sum();
            assert!(shares.iter().zip(weights).all(|(s, w)| (s - w / total).abs() < 0.003), "{sampling:?}: {shares:?}");
        }
    }
}
