//! From evidence or a classifier to token scores, and from those to spans.

pub mod calibration;
pub mod classifier;
mod confusion;
pub mod features;
mod findings;
mod support;
mod words;

use std::ops::Range;

pub use confusion::{Confusion, best_threshold};
pub use findings::{Findings, OffsetUnit, Span, Token};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::decode::evidence::Belief;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Grounded,
    ClosedBook,
    Classifier,
}

/// What two streams thought of one token of the text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub bytes: Range<usize>,
    /// The original model, reading the source if there is one.
    pub informed: Belief,
    /// The original without the source or, if there is none, the weak model.
    pub other: Belief,
}

/// A stretch of the text, in bytes, and the probability that it is hallucinated.
pub type Scored = (Range<usize>, f32);

/// The bytes of the words in `text` that say something and are not in `known`.
pub fn novel_words(text: &str, known: &str) -> Vec<Range<usize>> {
    let known = words::split(known);
    let known = support::SourceIndex::new(&known);
    let novel =
        words::split(text).into_iter().filter(|word| word.kind != words::Kind::Function && !known.has_stem(word));
    novel.map(|word| word.bytes).collect()
}

/// The runs of text between blanks, in code points. Labels and their scores count these words.
pub fn blank_separated(text: &str) -> Vec<Range<usize>> {
    let characters: Vec<_> = text.chars().enumerate().collect();
    let runs = characters.split(|(_, character)| character.is_whitespace());
    runs.filter_map(|run| Some(run.first()?.0..run.last()?.0 + 1)).collect()
}

/// The worst score among the `tokens`, which are in order, that touch `word`.
pub fn worst_within<T>(word: &Range<usize>, tokens: &[T], scored: impl Fn(&T) -> Scored) -> Option<f32> {
    let first = tokens.partition_point(|token| scored(token).0.end <= word.start);
    let own = tokens[first..].iter().map(&scored).take_while(|(range, _)| range.start < word.end);
    own.map(|(_, score)| score).reduce(f32::max)
}

/// Turns offsets into `text` from bytes to code points.
pub fn in_code_points(text: &str, bytes: &[Range<usize>]) -> Vec<Range<usize>> {
    let starts: Vec<usize> = text.char_indices().map(|(at, _)| at).collect();
    let code_point = |byte: usize| starts.partition_point(|&start| start < byte);
    bytes.iter().map(|range| code_point(range.start)..code_point(range.end)).collect()
}

pub fn touches(spans: &[Range<usize>], range: &Range<usize>) -> bool {
    spans.iter().any(|span| span.start < range.end && range.start < span.end)
}

/// Covers `0..len` with the fewest even windows of at most `size`, each sharing `overlap` with the one before.
pub fn windows(len: usize, size: usize, overlap: usize) -> Vec<Range<usize>> {
    let fresh = len.saturating_sub(overlap);
    let count = fresh.div_ceil(size - overlap).max(1);
    (0..count).map(|n| n * fresh / count..len.min((n + 1) * fresh / count + overlap)).collect()
}

/// The bytes from the first of these tokens to the last.
pub fn extent(tokens: &[Range<usize>]) -> Range<usize> {
    tokens.first().zip(tokens.last()).map_or(0..0, |(first, last)| first.start..last.end)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(256))]

        #[test]
        fn windows_cover_everything_and_fit(len in 0..500usize, size in 1..100usize, share in 2..9usize) {
            let windows = super::windows(len, size, size / share);
            prop_assert_eq!((windows[0].start, windows[windows.len() - 1].end), (0, len));
            prop_assert!(windows.iter().all(|window| window.len() <= size));
            prop_assert!(windows.windows(2).all(|pair| pair[0].end == pair[1].start + size / share));
        }
    }
}
