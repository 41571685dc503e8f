//! Guesses an answer's next tokens from what followed its last ones earlier in the same text.
//!
//! A guess never chooses a token. It only lets one pass compute the logits that would follow it.

/// Longer matches are about as telling as this one.
const LONGEST_MATCH: usize = 8;
/// How often a match of each length foretells a token, before an answer shows its own habits.
const USUAL_RATES: [f32; LONGEST_MATCH] = [0.12, 0.3, 0.45, 0.55, 0.65, 0.75, 0.8, 0.88];
/// How far each outcome moves a rate.
const LEARNING_RATE: f32 = 0.1;

pub struct Drafter {
    rates: [f32; LONGEST_MATCH],
    found: Option<Match>,
}

#[derive(Clone, Copy)]
struct Match {
    /// The place of the token that followed it.
    next: usize,
    length: usize,
}

impl Default for Drafter {
    fn default() -> Self {
        Self { rates: USUAL_RATES, found: None }
    }
}

impl Drafter {
    /// Takes in the last of `tokens`. It learns whether or not its guess was used.
    pub fn observe(&mut self, tokens: &[u32]) {
        if let Some(Match { next, length }) = self.found {
            let rate = &mut self.rates[length - 1];
            *rate += LEARNING_RATE * (f32::from(tokens.last() == Some(&tokens[next])) - *rate);
        }
        let ending_at = |next: usize| {
            let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
            Match { next, length: pairs.take_while(|(earlier, own)| earlier == own).count() }
        };
        // Of equals, the latest.
        self.found = (1..tokens.len()).map(ending_at).filter(|it| it.length > 0).max_by_key(|it| it.length);
    }

    /// Each guess, and the chance that it and those before it are right. `tokens` are those last observed.
    pub fn guesses(&self, tokens: &[u32]) -> impl Iterator<Item = (u32, f32)> {
        self.found.into_iter().flat_map(move |Match { next, length }| {
            tokens[next..].iter().cycle().zip(length..).scan(1.0, move |chance, (&token, length)| {
                *chance *= self.rates[length.min(LONGEST_MATCH) - 1];
                Some((token, *chance))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(tokens: &[u32]) -> Vec<(u32, f32)> {
        let mut drafter = Drafter::default();
        (1..=tokens.len()).for_each(|end| drafter.observe(&tokens[..end]));
        drafter.guesses(tokens).take(3).collect()
    }

    #[test]
    fn the_longest_match_is_followed_and_trusted_as_it_has_earned() {
        assert!(after(&[1, 2, 3]).is_empty());
        let guesses = after(&[1, 2, 3, 4, 5, 9, 2, 7, 1, 2]);
        assert_eq!(guesses.iter().map(|guess| guess.0).collect::<Vec<_>>(), [3, 4, 5]);
        assert!(guesses.is_sorted_by(|a, b| a.1 > b.1));
        let [kept, broken] =
            [[1, 5, 1, 5, 2, 6, 2, 6, 3, 7, 3], [1, 5, 1, 8, 2, 6, 2, 9, 3, 7, 3]].map(|text| after(&text)[0]);
        assert!(kept.0 == 7 && broken.0 == 7 && kept.1 > broken.1);
    }
}
