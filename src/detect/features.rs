//! Describes each word of a text by numbers that mean much the same for any model.
//!
//! A changed date shows in one word, and an invented claim in many, so some signals are given for the word itself and
//! again as means over its neighbourhood and its sentence.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Reading;
use super::support::{SourceIndex, Support};
use super::words::{self, Kind, Word};

/// Caps on nats, so that one very unlikely token does not drown its neighbours.
const MAX_SURPRISE: f32 = 12.0;
const MAX_GAIN: f32 = 6.0;

/// A name, and the reach in words of a fading mean. With none, the mean is over the sentence.
type Scale = (&'static str, Option<f32>);
const SENTENCE: Scale = ("sentence", None);
const ALL_SCALES: [Scale; 3] = [("near", Some(2.0)), ("wide", Some(10.0)), SENTENCE];

/// Whether a feature speaks of a word's surroundings, and not of the word itself.
pub fn is_of_surroundings(name: &str) -> bool {
    name.contains('.') || name == "place"
}

pub struct Features {
    pub words: Vec<Range<usize>>,
    /// A value for each word, by name. Calibration files refer to these names, so none may change its meaning.
    pub columns: BTreeMap<String, Vec<f32>>,
}

/// The evidence of a word's tokens together.
#[derive(Default)]
struct WordEvidence {
    surprise: f32,
    other_surprise: f32,
    /// How far its worst token fell behind the model's own choice.
    regret: f32,
    /// The same, where the model was sure of that choice.
    contradiction: f32,
    entropy: f32,
    other_entropy: f32,
}

impl WordEvidence {
    fn of(word: &Word, readings: &[Reading]) -> Self {
        let first = readings.partition_point(|reading| reading.bytes.end <= word.bytes.start);
        let mut all = Self::default();
        for Reading { informed, other, .. } in readings[first..].iter().take_while(|r| r.bytes.start < word.bytes.end) {
            let regret = (informed.best_logprob - informed.logprob).min(MAX_SURPRISE);
            all.surprise -= informed.logprob;
            all.other_surprise -= other.logprob;
            all.regret = all.regret.max(regret);
            all.contradiction = all.contradiction.max(regret * informed.best_logprob.exp());
            all.entropy = all.entropy.max(informed.entropy);
            all.other_entropy = all.other_entropy.max(other.entropy);
        }
        all
    }

    /// How much likelier the informed stream found the word.
    fn gain(&self) -> f32 {
        (self.other_surprise - self.surprise).clamp(-MAX_GAIN, MAX_GAIN)
    }
}

struct Builder<'a> {
    words: &'a [Word],
    columns: BTreeMap<String, Vec<f32>>,
}

fn flag(set: bool) -> f32 {
    f32::from(u8::from(set))
}

impl Builder<'_> {
    fn add(&mut self, name: &str, value: impl Fn(usize) -> f32) {
        self.columns.insert(name.to_owned(), (0..self.words.len()).map(value).collect());
    }

    /// Adds a signal's means at these scales. They are over content words, so function words follow their phrase.
    fn add_means(&mut self, name: &str, scales: &[Scale], value: impl Fn(usize) -> f32) {
        let weights: Vec<f32> = self.words.iter().map(|word| flag(word.kind != Kind::Function)).collect();
        let weighted: Vec<f32> = weights.iter().enumerate().map(|(at, weight)| weight * value(at)).collect();
        for &(scale, reach) in scales {
            let [sums, totals] = [&weighted, &weights].map(|values| self.gather(values, reach));
            self.add(&format!("{name}.{scale}"), |at| sums[at] / (totals[at] + 1e-3));
        }
    }

    /// For each word, the sum of `values` fading by a factor of e every `reach` words, or else over its sentence.
    fn gather(&self, values: &[f32], reach: Option<f32>) -> Vec<f32> {
        let kept = |from: usize, to: usize| {
            reach.map_or(flag(self.words[from].sentence == self.words[to].sentence), |reach| (-reach.recip()).exp())
        };
        let (mut before, mut after) = (values.to_vec(), vec![0.0; values.len()]);
        for (at, mirrored) in (1..values.len()).zip((1..values.len()).rev()) {
            before[at] += kept(at - 1, at) * before[at - 1];
            after[mirrored - 1] = kept(mirrored, mirrored - 1) * (values[mirrored] + after[mirrored]);
        }
        before.into_iter().zip(after).map(|(before, after)| before + after).collect()
    }
}

pub fn describe(text: &str, source: Option<&str>, question: Option<&str>, readings: &[Reading]) -> Features {
    let words = words::split(text);
    let mut evidence: Vec<_> = words.iter().map(|word| WordEvidence::of(word, readings)).collect();
    if source.is_none() && question.is_none() {
        // Nothing could have predicted the name that the text opens with.
        let start = words.iter().take_while(|word| word.kind == Kind::Function).count();
        let subject = words[start..].iter().take_while(|word| matches!(word.kind, Kind::Name | Kind::Opener)).count();
        evidence[start..start + subject].fill_with(WordEvidence::default);
    }
    let question_words = words::split(question.unwrap_or_default());
    let asked = SourceIndex::new(&question_words);
    let is = |at: usize, kind: Kind| flag(words[at].kind == kind);
    let is_fact = |at| is(at, Kind::Name) + is(at, Kind::Number);

    let mut builder = Builder { words: &words, columns: BTreeMap::new() };
    builder.add("name", |at| is(at, Kind::Name));
    builder.add("number", |at| is(at, Kind::Number));
    builder.add("function_word", |at| is(at, Kind::Function));
    builder.add("in_question", |at| flag(asked.has_stem(&words[at])));
    builder.add("place", |at| (at as f32).ln_1p());
    builder.add("length", |_| (words.len().min(300) as f32).ln());
    builder.add("regret", |at| evidence[at].regret);
    builder.add("contradiction", |at| evidence[at].contradiction);
    builder.add("fact_regret", |at| is_fact(at) * evidence[at].regret);
    builder.add("fact_gain", |at| is_fact(at) * evidence[at].gain());
    builder.add("fact_entropy", |at| is_fact(at) * evidence[at].entropy);
    builder.add("surprise", |at| evidence[at].surprise.min(MAX_SURPRISE));
    builder.add("gain", |at| evidence[at].gain());
    builder.add("entropy", |at| evidence[at].entropy);
    builder.add_means("gain", &[SENTENCE], |at| evidence[at].gain());
    builder.add_means("entropy_drop", &ALL_SCALES, |at| evidence[at].other_entropy - evidence[at].entropy);
    if let Some(source) = source {
        let source_words = words::split(source);
        let mut support = SourceIndex::new(&source_words).support(&words);
        for (support, _) in support.iter_mut().zip(&words).filter(|(_, word)| asked.has_stem(word)) {
            (support.has_word, support.has_stem) = (true, true);
        }
        add_support(&mut builder, &support, &evidence);
    }
    Features { columns: builder.columns, words: words.iter().map(|word| word.bytes.clone()).collect() }
}

fn add_support(builder: &mut Builder, support: &[Support], evidence: &[WordEvidence]) {
    let words = builder.words;
    let is = |at: usize, kind: Kind| flag(words[at].kind == kind);
    let is_fact = |at| is(at, Kind::Name) + is(at, Kind::Number);
    let missing = |at: usize| flag(!support[at].has_word);
    let novel = |at: usize| flag(!support[at].has_stem) * (1.0 - is(at, Kind::Function));
    builder.add("missing", missing);
    builder.add("missing_name", |at| missing(at) * is(at, Kind::Name));
    builder.add("novel_name", |at| novel(at) * is(at, Kind::Name));
    builder.add("missing_number", |at| missing(at) * is(at, Kind::Number));
    builder.add("novel_opener", |at| novel(at) * is(at, Kind::Opener));
    builder.add("novel_opener_surprise", |at| {
        novel(at) * is(at, Kind::Opener) * evidence[at].other_surprise.min(2.0 * MAX_SURPRISE)
    });
    builder.add("novel_contradiction", |at| novel(at) * evidence[at].contradiction);
    builder.add("displaced_fact", |at| is_fact(at) * (1.0 - missing(at)) * flag(!support[at].in_best_sentence));
    builder.add("fact_company", |at| is_fact(at) * support[at].company);
    builder.add("fact_pairs", |at| is_fact(at) * support[at].pairs);
    builder.add("sentence_cover", |at| support[at].sentence_cover);
    builder.add("novel", novel);
    builder.add("novel_surprise", |at| novel(at) * evidence[at].surprise.min(MAX_SURPRISE));
    builder.add("missing_fact", |at| missing(at) * is_fact(at));
    builder.add("pairs", |at| support[at].pairs);
    builder.add("triple", |at| flag(support[at].has_triple));
    builder.add("company", |at| support[at].company);
    builder.add_means("missing", &ALL_SCALES, missing);
    builder.add_means("company", &ALL_SCALES, |at| support[at].company);
}
