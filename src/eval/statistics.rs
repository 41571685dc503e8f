//! Intervals, and scores of a classifier.

use rand::{Rng, SeedableRng};
use serde::Serialize;

use crate::kernels::pool;

const RESAMPLES: u64 = 1000;

/// A figure and its 95% interval.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    pub fn scaled(self, scale: f64) -> String {
        format!("{:.1} [{:.1}, {:.1}]", scale * self.value, scale * self.low, scale * self.high)
    }
}

/// A percentile bootstrap over `units` that are independent of each other. `measure` is given how many times each
/// unit was drawn, and may return NaN where a figure is undefined.
pub fn bootstrap<const N: usize>(units: usize, measure: impl Fn(&[f64]) -> [f64; N] + Sync) -> [Estimate; N] {
    let resampled = pool::map((0..RESAMPLES).collect(), |seed| {
        let (mut rng, mut draws) = (rand_chacha::ChaCha8Rng::seed_from_u64(seed), vec![0.0; units]);
        (0..units).for_each(|_| draws[rng.random_range(0..units)] += 1.0);
        measure(&draws)
    });
    let values = measure(&vec![1.0; units]);
    std::array::from_fn(|figure| {
        let mut sorted: Vec<f64> =
            resampled.iter().map(|figures| figures[figure]).filter(|value| !value.is_nan()).collect();
        sorted.sort_by(f64::total_cmp);
        let at = |share: f64| sorted.get((share * sorted.len() as f64) as usize).copied().unwrap_or(f64::NAN);
        Estimate { value: values[figure], low: at(0.025), high: at(0.975) }
    })
}

/// The chance that a positive outscores a negative, for `(score, positive, weight)` in rising order of score.
pub fn auroc(sorted: &[(f32, bool, f64)]) -> f64 {
    let (mut wins, mut positives, mut negatives) = (0.0, 0.0, 0.0);
    for tied in sorted.chunk_by(|a, b| a.0 == b.0) {
        let weight_of = |class: bool| tied.iter().filter(|item| item.1 == class).map(|item| item.2).sum::<f64>();
        let (tied_positives, tied_negatives) = (weight_of(true), weight_of(false));
        wins += tied_positives * (negatives + tied_negatives / 2.0);
        (positives, negatives) = (positives + tied_positives, negatives + tied_negatives);
    }
    wins / (positives * negatives)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scores_match_worked_examples() {
        assert_eq!(auroc(&[(0.1, false, 1.0), (0.4, true, 1.0), (0.4, false, 1.0), (0.8, true, 1.0)]), 0.875);
    }

    #[test]
    fn the_interval_of_a_share_matches_the_normal_one() {
        let [share] = bootstrap(400, |draws| [draws[..200].iter().sum::<f64>() / 400.0]);
        assert!(
            share.value == 0.5 && (share.low - 0.451).abs() < 0.01 && (share.high - 0.549).abs() < 0.01,
            "{share:?}"
        );
    }
}
