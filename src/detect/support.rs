//! How far a source's own words bear out the words of a text.

use std::collections::{HashMap, HashSet};

use super::words::{Kind, Word};

/// A stem that occurs more often than this says little about which sentence is meant, and gets no vote.
const COMMON: usize = 64;
/// How many words apart, in the source, two words still count as near.
const NEAR: usize = 6;

pub struct SourceIndex<'a> {
    words: &'a [Word],
    keys: HashSet<&'a str>,
    pairs: HashSet<[&'a str; 2]>,
    triples: HashSet<[&'a str; 3]>,
    /// Where each stem occurs.
    places: HashMap<&'a str, Vec<usize>>,
}

/// What the source says of one word.
#[derive(Clone, Copy, Default)]
pub struct Support {
    pub has_word: bool,
    pub has_stem: bool,
    /// Of the two pairs that the word is part of, the share that the source has.
    pub pairs: f32,
    pub has_triple: bool,
    /// Whether the source's sentence that best matches the word's own has it.
    pub in_best_sentence: bool,
    /// The share of its sentence's content words that this best match has.
    pub sentence_cover: f32,
    /// The share of its neighbouring content words that stand near it somewhere in the source.
    pub company: f32,
}

impl<'a> SourceIndex<'a> {
    pub fn new(words: &'a [Word]) -> Self {
        let mut places: HashMap<_, Vec<_>> = HashMap::new();
        words.iter().enumerate().for_each(|(place, word)| places.entry(word.stem()).or_default().push(place));
        let keys = words.iter().map(|word| word.key.as_str()).collect();
        Self { words, keys, pairs: grams(words).collect(), triples: grams(words).collect(), places }
    }

    pub fn has_stem(&self, word: &Word) -> bool {
        self.places.contains_key(word.stem())
    }

    pub fn support(&self, text: &[Word]) -> Vec<Support> {
        let pairs: Vec<bool> = grams(text).map(|pair| self.pairs.contains(&pair)).collect();
        let triples: Vec<bool> = grams(text).map(|triple| self.triples.contains(&triple)).collect();
        let mut supports = Vec::with_capacity(text.len());
        for sentence in text.chunk_by(|a, b| a.sentence == b.sentence) {
            let (best, sentence_cover) = self.best_sentence(sentence);
            for (within, word) in sentence.iter().enumerate() {
                let at = supports.len();
                let own_pairs = &pairs[at.saturating_sub(1).min(pairs.len())..pairs.len().min(at + 1)];
                supports.push(Support {
                    has_word: self.keys.contains(word.key.as_str()),
                    has_stem: self.has_stem(word),
                    pairs: share(own_pairs.iter().copied()),
                    has_triple: triples.iter().take(at + 1).skip(at.saturating_sub(2)).any(|&found| found),
                    in_best_sentence: best.is_some_and(|best| self.in_sentence(word, best)),
                    sentence_cover,
                    company: self.company(sentence, within),
                });
            }
        }
        supports
    }

    fn places_of(&self, word: &Word) -> &[usize] {
        self.places.get(word.stem()).map_or(&[], Vec::as_slice)
    }

    fn in_sentence(&self, word: &Word, sentence: usize) -> bool {
        self.places_of(word).binary_search_by_key(&sentence, |&place| self.words[place].sentence).is_ok()
    }

    fn is_near(&self, word: &Word, place: usize) -> bool {
        let places = self.places_of(word);
        places.get(places.partition_point(|&own| own + NEAR < place)).is_some_and(|&own| own <= place + NEAR)
    }

    fn best_sentence(&self, sentence: &[Word]) -> (Option<usize>, f32) {
        let content: Vec<_> = sentence.iter().filter(|word| word.kind != Kind::Function).collect();
        let mut votes: HashMap<usize, usize> = HashMap::new();
        for word in content.iter().filter(|word| self.places_of(word).len() <= COMMON) {
            let sentences: HashSet<_> = self.places_of(word).iter().map(|&place| self.words[place].sentence).collect();
            sentences.into_iter().for_each(|sentence| *votes.entry(sentence).or_default() += 1);
        }
        let best = votes.into_iter().max_by_key(|&(sentence, votes)| (votes, sentence));
        let best = best.map(|(sentence, _)| sentence);
        (best, share(content.iter().map(|word| best.is_some_and(|best| self.in_sentence(word, best)))))
    }

    fn company(&self, sentence: &[Word], at: usize) -> f32 {
        let is_content = |word: &&Word| word.kind != Kind::Function;
        let before = sentence[..at].iter().rev().take(NEAR).filter(is_content).take(2);
        let neighbours: Vec<_> =
            before.chain(sentence[at + 1..].iter().take(NEAR).filter(is_content).take(2)).collect();
        let kept_at = |&place: &usize| share(neighbours.iter().map(|neighbour| self.is_near(neighbour, place)));
        let places = self.places_of(&sentence[at]);
        if places.len() <= COMMON {
            return places.iter().map(kept_at).fold(0.0, f32::max);
        }
        // Trying each place of a common word would be quadratic, so its neighbours look for it instead.
        let meets = |neighbour: &&Word| {
            let own = self.places_of(neighbour);
            own.len() > COMMON || own.iter().any(|&place| self.is_near(&sentence[at], place))
        };
        share(neighbours.iter().map(meets))
    }
}

fn grams<const N: usize>(words: &[Word]) -> impl Iterator<Item = [&str; N]> {
    words.windows(N).map(|run| std::array::from_fn(|at| run[at].stem()))
}

fn share(found: impl ExactSizeIterator<Item = bool>) -> f32 {
    let all = found.len().max(1);
    found.filter(|&found| found).count() as f32 / all as f32
}
