//! Damages a target, so that its rewrite has to invent.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const POOL_WORDS: usize = 1 << 16;

/// A uniform sample of the words in the targets, which replacements come from.
pub struct WordPool {
    words: Vec<String>,
    seen: usize,
    rng: ChaCha8Rng,
}

impl WordPool {
    pub fn new(seed: u64) -> Self {
        Self { words: Vec::new(), seen: 0, rng: ChaCha8Rng::seed_from_u64(seed) }
    }

    pub fn add(&mut self, text: &str) {
        for word in text.split_whitespace() {
            self.seen += 1;
            if self.words.len() < POOL_WORDS {
                self.words.push(word.into());
            } else if let Some(evicted) = self.words.get_mut(self.rng.random_range(0..self.seen)) {
                *evicted = word.into();
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Noise {
    /// The upper bounds of the two shares that each copy draws.
    pub mask: f64,
    pub replace: f64,
    pub insert: f64,
}

impl Noise {
    /// The words of `target`, with `None` for a mask. BART reads one mask as any number of words, so runs are merged.
    pub fn apply<'a>(self, target: &'a str, pool: &'a WordPool, rng: &mut impl Rng) -> Vec<Option<&'a str>> {
        let [masked, replaced] = [self.mask, self.replace].map(|most| most * rng.random::<f64>());
        let mut words = Vec::new();
        for word in target.split_whitespace() {
            words.push(match rng.random::<f64>() {
                drawn if drawn < masked => None,
                drawn if drawn < masked + replaced => pool.words.choose(rng).map(String::as_str),
                _ => Some(word),
            });
            words.extend(rng.random_bool(self.insert).then_some(None));
        }
        words.dedup_by(|a, b| a.is_none() && b.is_none());
        words
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_noise_comes_at_its_rate() {
        let (mut pool, mut rng, target) = (WordPool::new(0), ChaCha8Rng::seed_from_u64(0), "own ".repeat(100));
        pool.add("other");
        let mut share = |noise: Noise, wanted: Option<&str>| {
            let words = (0..400).flat_map(|_| noise.apply(&target, &pool, &mut rng));
            words.filter(|word| *word == wanted).count() as f64 / 40_000.0
        };
        let paper = Noise { mask: 0.6, replace: 0.3, insert: 0.2 };
        assert!((share(paper, Some("own")) - 0.55).abs() < 0.03 && (share(paper, Some("other")) - 0.15).abs() < 0.02);
        assert!((share(Noise { mask: 0.0, ..paper }, None) - 0.2).abs() < 0.01);
    }
}
