//! How far flags agree with labels.

/// Weighted counts, by whether a thing was flagged and whether it should have been.
#[derive(Clone, Copy, Default)]
pub struct Confusion([[f64; 2]; 2]);

impl Confusion {
    pub fn add(&mut self, flagged: bool, positive: bool, weight: f64) {
        self.0[usize::from(flagged)][usize::from(positive)] += weight;
    }

    pub fn precision(self) -> f64 {
        self.0[1][1] / (self.0[1][1] + self.0[1][0])
    }

    pub fn recall(self) -> f64 {
        self.0[1][1] / (self.0[1][1] + self.0[0][1])
    }

    pub fn f1(self) -> f64 {
        2.0 * self.0[1][1] / (2.0 * self.0[1][1] + self.0[1][0] + self.0[0][1])
    }

    /// The same counts, with the negative class as the one of interest.
    pub fn flipped(self) -> Self {
        let [[right_pass, miss], [false_alarm, hit]] = self.0;
        Self([[hit, false_alarm], [miss, right_pass]])
    }

    pub fn flagging_everything(self) -> Self {
        Self([[0.0; 2], [0, 1].map(|positive| self.0[0][positive] + self.0[1][positive])])
    }
}

/// The threshold with the best F1 over each `(score, positive)`, and that F1.
pub fn best_threshold(scored: &[(f32, bool)]) -> (f32, f64) {
    let judged = |threshold: f32| {
        let mut counts = Confusion::default();
        scored.iter().for_each(|&(score, positive)| counts.add(score >= threshold, positive, 1.0));
        (threshold, counts.f1().max(0.0))
    };
    let mut all: Vec<_> = (1..100).map(|step| judged(step as f32 / 100.0)).collect();
    let best = all.iter().map(|(_, f1)| *f1).fold(0.0, f64::max);
    all.retain(|(_, f1)| *f1 == best);
    // Of equally good ones, the middle leaves the widest margin.
    all[all.len() / 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scores_match_worked_examples() {
        let counts = Confusion([[5.0, 1.0], [3.0, 1.0]]);
        assert_eq!([counts.precision(), counts.recall(), counts.f1()], [0.25, 0.5, 1.0 / 3.0]);
        assert_eq!([counts.flipped().f1(), counts.flagging_everything().f1()], [10.0 / 14.0, 4.0 / 12.0]);
        assert_eq!(best_threshold(&[(0.1, false), (0.3, true), (0.4, false), (0.9, true)]), (0.21, 0.8));
    }
}
