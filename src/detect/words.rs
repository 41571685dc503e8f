//! Splits text into words and sentences.

use std::ops::Range;

use unicode_segmentation::UnicodeSegmentation;

const NUMBER_WORDS: [&str; 21] = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
    "seventeen",
    "eighteen",
    "nineteen",
    "twenty",
];
const TENS_WORDS: [&str; 7] = ["thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"];
const ORDINAL_WORDS: [&str; 10] =
    ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"];
/// English words that state nothing by themselves. In other languages, a word's length has to stand in.
const FUNCTION_WORDS: &str = "a about according after all also an and any are as at based be because been before being \
    both but by can could did do does each for from given had has have he her here him his how however i if in into is it \
    its may me more most my of on one only or other our out over passage passages provided she should so some such than \
    that the their them then there therefore these they this those through to up us was we were what when where whether \
    which while who will with would yes you your";
/// Words that agree this far count as forms of one word.
const STEM_CHARS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Function,
    Plain,
    /// Capitalised, but only because it opens a sentence, perhaps.
    Opener,
    Name,
    Number,
}

pub struct Word {
    pub bytes: Range<usize>,
    /// In lower case, with numbers in digits.
    pub key: String,
    pub kind: Kind,
    pub sentence: usize,
}

impl Word {
    pub fn stem(&self) -> &str {
        let cut = self.key.char_indices().nth(STEM_CHARS).filter(|_| self.kind != Kind::Number);
        cut.map_or(&self.key, |(at, _)| &self.key[..at])
    }
}

pub fn split(text: &str) -> Vec<Word> {
    let mut words: Vec<Word> = Vec::new();
    let mut sentence = 0;
    for (start, spelling) in text.unicode_word_indices() {
        let previous = words.last();
        let gap = &text[previous.map_or(0, |word| word.bytes.end)..start];
        let is_initial = previous.is_some_and(|word| word.bytes.len() <= 2 && word.kind == Kind::Name);
        let opens = gap.contains(['\n', '!', '?', '。']) || (gap.contains('.') && !is_initial);
        sentence += usize::from(opens && previous.is_some());
        let lower = spelling.to_lowercase().replace('’', "'");
        let lower = lower.strip_suffix("'s").unwrap_or(&lower);
        let number = number(lower);
        let is_list_marker = (opens || previous.is_none())
            && spelling.len() <= 2
            && text[start + spelling.len()..].starts_with(['.', ')']);
        let is_capitalised = spelling.starts_with(char::is_uppercase);
        let starts_clause = opens || previous.is_none() || gap.contains([':', '"', '“']);
        let is_function = FUNCTION_WORDS.split(' ').any(|word| word == lower);
        let kind = match () {
            _ if is_list_marker || previous.is_some_and(|word| word.key.starts_with("passage") && number.is_some()) => {
                Kind::Function
            }
            _ if is_capitalised
                && !starts_clause
                && spelling.len() > 1
                && !(is_function && lower.starts_with("passage")) =>
            {
                Kind::Name
            }
            _ if is_function => Kind::Function,
            _ if number.is_some() => Kind::Number,
            _ if is_capitalised => Kind::Opener,
            _ => Kind::Plain,
        };
        words.push(Word {
            bytes: start..start + spelling.len(),
            key: number.unwrap_or_else(|| lower.to_owned()),
            kind,
            sentence,
        });
    }
    words
}

/// One spelling for `1,500`, `1500th` and `1500m`, and for `three`, `third` and `03`.
fn number(word: &str) -> Option<String> {
    let place = |words: &[&str]| words.iter().position(|known| *known == word);
    let named =
        place(&NUMBER_WORDS).or(place(&TENS_WORDS).map(|n| 30 + 10 * n)).or(place(&ORDINAL_WORDS).map(|n| n + 1));
    if !word.starts_with(|c: char| c.is_ascii_digit()) {
        return named
            .map(|value| value.to_string())
            .or_else(|| word.contains(char::is_numeric).then(|| word.to_owned()));
    }
    let digits = word.trim_end_matches(char::is_alphabetic).replace(',', "");
    Some(digits.parse::<f64>().map_or(digits, |value| value.to_string()))
}

#[cfg(test)]
mod tests {
    use super::Kind::*;

    #[test]
    fn words_have_kinds_keys_and_sentences() {
        let words = super::split("1. Sales at Acme’s rose 1,500.0 in May.\nThe third fell");
        let seen: Vec<_> = words.iter().map(|word| (word.key.as_str(), word.kind, word.sentence)).collect();
        let expected =
            [("sales", Opener, 1), ("at", Function, 1), ("acme", Name, 1), ("rose", Plain, 1), ("1500", Number, 1)];
        assert_eq!((seen[0].1, &seen[1..6]), (Function, &expected[..]));
        assert_eq!(seen[7..10], [("may", Name, 1), ("the", Function, 2), ("3", Number, 2)]);
    }
}
