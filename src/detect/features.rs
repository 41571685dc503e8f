//! Describes each word of a text by numbers that mean much the same for any model.
//!
//! A changed date shows in one word, and an invented claim in many, so most signals are given for the word itself and
//! again as means over its neighbours, its sentence and the whole text.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Reading;
use super::support::{SourceIndex, Support};
use super::words::{self, Kind, Word};

/// Caps on nats, so that one very unlikely token does not drown its neighbours.
const MAX_SURPRISE: f32 = 12.0;
const MAX_GAIN: f32 = 6.0;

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

    /// Adds a signal, and its means at each scale.
    fn add_at_all_scales(&mut self, name: &str, value: impl Fn(usize) -> f32) {
        let (words, mut total) = (self.words, 0.0);
        let running = (0..words.len()).map(|at| {
            total += f64::from(value(at));
            total
        });
        let sums: Vec<f64> = [0.0].into_iter().chain(running).collect();
        let mean = |run: Range<usize>| ((sums[run.end] - sums[run.start]) / run.len() as f64) as f32;
        let around = |at: usize, reach: usize| mean(at.saturating_sub(reach)..words.len().min(at + reach + 1));
        let sentence_start = |sentence: usize| words.partition_point(|word| word.sentence < sentence);
        self.add(name, &value);
        self.add(&format!("{name}.near"), |at| around(at, 3));
        self.add(&format!("{name}.sentence"), |at| {
            mean(sentence_start(words[at].sentence)..sentence_start(words[at].sentence + 1))
        });
        self.add(&format!("{name}.passage"), |at| around(at, 24));
    }
}

pub fn describe(text: &str, source: Option<&str>, question: Option<&str>, readings: &[Reading]) -> Features {
    let words = words::split(text);
    let evidence: Vec<_> = words.iter().map(|word| WordEvidence::of(word, readings)).collect();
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
    builder.add_at_all_scales("surprise", |at| evidence[at].surprise.min(MAX_SURPRISE));
    builder.add_at_all_scales("gain", |at| evidence[at].gain());
    builder.add_at_all_scales("entropy", |at| evidence[at].entropy);
    builder.add_at_all_scales("entropy_drop", |at| evidence[at].other_entropy - evidence[at].entropy);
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
    builder.add_at_all_scales("novel", novel);
    builder.add_at_all_scales("novel_surprise", |at| novel(at) * evidence[at].surprise.min(MAX_SURPRISE));
    builder.add_at_all_scales("missing_fact", |at| missing(at) * is_fact(at));
    builder.add_at_all_scales("pairs", |at| support[at].pairs);
    builder.add_at_all_scales("triple", |at| flag(support[at].has_triple));
    builder.add_at_all_scales("company", |at| support[at].company);
}
