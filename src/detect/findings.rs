//! Scored tokens that tile a text, and the spans that they flag.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use unicode_segmentation::UnicodeSegmentation;
use utoipa::ToSchema;

use super::{Scored, worst_within};

#[derive(Clone, Copy, Debug, Default, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum OffsetUnit {
    #[default]
    Codepoint,
    Utf8,
    Utf16,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Span {
    pub text: String,
    pub start: usize,
    /// Exclusive.
    pub end: usize,
    /// From 0 to 1; higher is worse.
    pub score: f32,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Token {
    #[serde(flatten)]
    pub span: Span,
    pub hallucinated: bool,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Findings {
    pub threshold: f32,
    /// Whether any token reaches the threshold.
    pub hallucinated: bool,
    /// The worst token's score.
    pub score: f32,
    /// Left out of a streamed chat answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Vec<Token>>,
    pub spans: Vec<Span>,
}

impl Span {
    pub fn scored(&self) -> Scored {
        (self.start..self.end, self.score)
    }
}

impl OffsetUnit {
    fn len(self, text: &str) -> usize {
        match self {
            Self::Codepoint => text.chars().count(),
            Self::Utf8 => text.len(),
            Self::Utf16 => text.encode_utf16().count(),
        }
    }

    /// Cuts out ranges of bytes that come in order.
    fn spans(self, text: &str, ranges: impl IntoIterator<Item = Scored>) -> impl Iterator<Item = Span> {
        let (mut byte, mut offset) = (0, 0);
        ranges.into_iter().map(move |(bytes, score)| {
            let start = offset + self.len(&text[byte..bytes.start]);
            (byte, offset) = (bytes.end, start + self.len(&text[bytes.clone()]));
            Span { text: text[bytes].to_owned(), start, end: offset, score }
        })
    }
}

impl Findings {
    /// `token_ends` are the bytes at which a tokenizer cut `text`. `scored` is in order, and may leave gaps.
    pub fn new(text: &str, token_ends: &[usize], scored: &[Scored], threshold: f32, unit: OffsetUnit) -> Self {
        let tokens: Vec<Scored> =
            tile(text, token_ends).map(|bytes| (bytes.clone(), score_of(&bytes, scored))).collect();
        let spans = unit.spans(text, flagged_runs(text, &tokens, threshold)).collect();
        let score = tokens.iter().map(|token| token.1).fold(0.0, f32::max);
        let tokens: Vec<_> =
            unit.spans(text, tokens).map(|span| Token { hallucinated: span.score >= threshold, span }).collect();
        Self {
            threshold,
            hallucinated: tokens.iter().any(|token| token.hallucinated),
            score,
            tokens: Some(tokens),
            spans,
        }
    }
}

/// Cuts where the tokenizer did, but never inside a character as a reader sees it.
fn tile<'a>(text: &'a str, token_ends: &'a [usize]) -> impl Iterator<Item = Range<usize>> + 'a {
    let mut start = 0;
    let ends = text.grapheme_indices(true).map(|(at, grapheme)| at + grapheme.len());
    let cuts = ends.filter(move |end| *end == text.len() || token_ends.binary_search(end).is_ok());
    cuts.map(move |end| std::mem::replace(&mut start, end)..end)
}

/// The worst score that a token touches. Punctuation between scored words is only as bad as the better of the two.
fn score_of(bytes: &Range<usize>, scored: &[Scored]) -> f32 {
    worst_within(bytes, scored, Clone::clone).unwrap_or_else(|| {
        let (before, after) = scored.split_at(scored.partition_point(|(range, _)| range.end <= bytes.start));
        before.last().zip(after.first()).map_or(0.0, |(before, after)| before.1.min(after.1))
    })
}

/// Runs of flagged words, with the blanks and punctuation inside them.
fn flagged_runs(text: &str, tokens: &[Scored], threshold: f32) -> Vec<Scored> {
    let mut runs: Vec<Scored> = Vec::new();
    let mut is_open = false;
    for (start, piece) in text.split_word_bound_indices().filter(|(_, piece)| !piece.trim().is_empty()) {
        let bytes = start..start + piece.len();
        let score = score_of(&bytes, tokens);
        let is_word = piece.contains(char::is_alphanumeric);
        match runs.last_mut() {
            _ if score < threshold => is_open = false,
            Some(_) if is_open && !is_word => {}
            Some((run, worst)) if is_open => (run.end, *worst) = (bytes.end, worst.max(score)),
            _ => {
                runs.push((bytes, score));
                is_open = true;
            }
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn spans_merge_adjacent_flagged_words() {
        let text = "In Paris, France, she met Bob.";
        let scores = [0.1, 0.9, 0.7, 0.1, 0.1, 0.6];
        let words: Vec<_> = text.unicode_word_indices().map(|(at, word)| at..at + word.len()).zip(scores).collect();
        let findings = Findings::new(text, &[2, 6, 8, 9, 16, 17, 21, 25, 29], &words, 0.5, OffsetUnit::Codepoint);
        let spans: Vec<_> = findings.spans.iter().map(|span| (span.text.as_str(), span.score)).collect();
        assert_eq!(spans, [("Paris, France", 0.9), ("Bob", 0.6)]);
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(256))]

        #[test]
        fn offsets_slice_the_text_in_every_unit(
            text in "(a|é|e\u{301}|中|😀|👩‍👩‍👧| |\r\n|,){0,20}",
            cuts in prop::collection::btree_set(0..80usize, 0..40),
            unit in prop::sample::select(vec![OffsetUnit::Codepoint, OffsetUnit::Utf8, OffsetUnit::Utf16]),
        ) {
            let scored: Vec<_> = text.char_indices().map(|(at, c)| (at..at + c.len_utf8(), (at % 7) as f32 / 7.0)).collect();
            let findings = Findings::new(&text, &Vec::from_iter(cuts), &scored, 0.5, unit);
            let tokens: Vec<_> = findings.tokens.unwrap().into_iter().map(|token| token.span).collect();
            prop_assert_eq!(&tokens.iter().map(|token| token.text.as_str()).collect::<String>(), &text);
            for span in tokens.iter().chain(&findings.spans) {
                let slice = match unit {
                    OffsetUnit::Codepoint => text.chars().take(span.end).skip(span.start).collect(),
                    OffsetUnit::Utf8 => text[span.start..span.end].to_owned(),
                    OffsetUnit::Utf16 => String::from_utf16(&Vec::from_iter(text.encode_utf16())[span.start..span.end]).unwrap(),
                };
                prop_assert_eq!(&slice, &span.text);
            }
        }
    }
}
