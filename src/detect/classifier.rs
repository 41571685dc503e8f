//! Detection by a token classifier that reads the source and the text together.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Scored, extent, windows};
use crate::config::DetectorLayout;
use crate::files::read_json;
use crate::model::Placement;
use crate::model::encoder::{Encoder, LABELS};
use crate::model::weights::Weights;
use crate::text::tokenizer::Tokenizer;

pub const DEFAULT_THRESHOLD: f32 = 0.5;
/// The longest input that LettuceDetect trains on. Attention over more would only cost more.
const MAX_INPUT: usize = 4096;
/// Tokens in one pass over the weights, unless one input is longer.
const BATCH_TOKENS: usize = 1024;
/// Room for the control tokens around a pair, and for a window that tokenizes a little longer by itself.
const SLACK: usize = 12;

/// What `icd detector train` records in `config.json`, under this key.
pub const RECORD_KEY: &str = "icd_detector";
pub const RECORD_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub format_version: u32,
    pub threshold: f32,
    pub layout: DetectorLayout,
    /// The run that wrote it, and its word F1 on the validation rows, if it had any.
    pub run: String,
    pub validation_f1: Option<f64>,
}

impl Record {
    pub fn of(config: &Value) -> Result<Option<Self>> {
        let version = &config[RECORD_KEY]["format_version"];
        ensure!(version.is_null() || version == RECORD_VERSION, "its format version {version} needs a later icd");
        let record: Option<Self> = serde_path_to_error::deserialize(&config[RECORD_KEY]).context(RECORD_KEY)?;
        let in_range = record.as_ref().is_none_or(|record| (0.0..=1.0).contains(&record.threshold));
        ensure!(in_range, "{RECORD_KEY}: `threshold` must be from 0 to 1");
        Ok(record)
    }
}

/// The first sequence of the pair, in the plain layout.
pub fn plain_prompt(passages: &[String], question: Option<&str>) -> String {
    question.into_iter().chain(passages.iter().map(String::as_str)).collect::<Vec<_>>().join("\n")
}

/// Whether the first of a classifier's labels means hallucinated. Else the second does.
pub fn first_label_is_bad(config: &Value) -> bool {
    let first = config["id2label"]["0"].as_str().unwrap_or_default().to_lowercase();
    ["hallucinat", "unsupported", "bad"].iter().any(|word| first.starts_with(word))
}

/// The probability of the label at `bad`.
pub fn probability(logits: &[f32], bad: usize) -> Result<f32> {
    let margin = logits[1 - bad] - logits[bad];
    ensure!(margin.is_finite(), "the detector gave logits that are not finite");
    Ok((1.0 + margin.exp()).recip())
}

pub struct Classifier {
    pub name: String,
    pub threshold: f32,
    encoder: Encoder,
    tokenizer: Tokenizer,
    layout: DetectorLayout,
    /// Which of the two labels means hallucinated.
    label: usize,
}

/// One window of the source with one stretch of the text.
pub struct Input {
    ids: Vec<u32>,
    /// Where the stretch starts in `ids`.
    start: usize,
    /// Which of the text's tokens it holds.
    tokens: Range<usize>,
}

/// The passes that a text needs, and its scores so far.
#[derive(Default)]
pub struct Reading {
    pub batches: Vec<Vec<Input>>,
    pub scored: Vec<Scored>,
    pub input_tokens: usize,
}

impl Classifier {
    pub fn load(name: &str, folder: &Path, placement: &Placement, layout: DetectorLayout) -> Result<Self> {
        let config: Value = read_json(&folder.join("config.json"))?;
        let labels = config["id2label"].as_object().map_or(LABELS, |labels| labels.len());
        ensure!(labels == LABELS, "`id2label` has {labels} labels; a detector has two, supported and hallucinated");
        let classifies_tokens = |name: &str| name.ends_with("ForTokenClassification");
        let architecture = &config["architectures"][0];
        crate::model::encoder::Family::of(&config)?;
        ensure!(architecture.as_str().is_none_or(classifies_tokens), "it is a {architecture}, not a token classifier");
        let record = Record::of(&config)?;
        let layout = match (layout, &record) {
            (DetectorLayout::Auto, Some(record)) => record.layout,
            (DetectorLayout::Auto, None) if config["model_type"] == "modernbert" => DetectorLayout::Lettuce,
            (chosen, _) => chosen,
        };
        let encoder = Encoder::load(&Weights::of_model(folder)?, &config, placement, None)?;
        let tokenizer = Tokenizer::load(folder)?;
        ensure!(tokenizer.pieces().len() <= encoder.vocabulary(), "its tokenizer has more tokens than `vocab_size`");
        Ok(Self {
            name: name.to_owned(),
            threshold: record.map_or(DEFAULT_THRESHOLD, |record| record.threshold),
            encoder,
            tokenizer,
            layout,
            label: usize::from(!first_label_is_bad(&config)),
        })
    }

    /// Cuts the source into windows, and a long text into stretches, so that every pair of them fits.
    pub fn plan(&self, passages: &[String], question: Option<&str>, text: &str, most_inputs: usize) -> Result<Reading> {
        let encode = |text: &str| self.tokenizer.encode_text(text);
        let limit = self.encoder.context().min(MAX_INPUT);
        let (text_ids, offsets) = encode(text)?;
        let whole = encode(&self.prompt(passages, question))?.0;
        if text_ids.is_empty() {
            return Ok(Reading::default());
        }
        let (prompts, stretches) = if self.tokenizer.frame_pair(&whole, &text_ids)?.0.len() <= limit {
            (vec![whole], vec![Range { start: 0, end: text_ids.len() }])
        } else {
            let fixed = encode(&self.prompt(&[String::new()], question))?.0.len() + SLACK;
            let room = limit.checked_sub(fixed).filter(|room| *room >= limit / 4);
            let room = room.with_context(|| format!("the question leaves no room in the detector's {limit} tokens"))?;
            let stretches = windows(text_ids.len(), (room / 2).max(room.saturating_sub(whole.len())), 0);
            let size = room - stretches.iter().map(Range::len).max().unwrap_or_default();
            let source = passages.join("\n");
            let places = encode(&source)?.1;
            let prompt = |window: Range<usize>| {
                let bytes = extent(&places[window]);
                Ok(encode(&self.prompt(&[source[bytes].to_owned()], question))?.0)
            };
            (windows(places.len(), size, size / 4).into_iter().map(prompt).collect::<Result<_>>()?, stretches)
        };
        let inputs = prompts.len() * stretches.len();
        ensure!(
            inputs <= most_inputs,
            "the source and text need {inputs} passes of the detector; the limit is {most_inputs}"
        );

        let mut reading =
            Reading { scored: offsets.into_iter().map(|bytes| (bytes, 1.0)).collect(), ..Reading::default() };
        let mut batch_tokens = usize::MAX;
        for (prompt, tokens) in
            prompts.iter().flat_map(|prompt| stretches.iter().map(move |tokens| (prompt, tokens.clone())))
        {
            let (ids, start) = self.tokenizer.frame_pair(prompt, &text_ids[tokens.clone()])?;
            ensure!(ids.len() <= self.encoder.context(), "a window of the source does not fit the detector");
            if batch_tokens.saturating_add(ids.len()) > BATCH_TOKENS {
                reading.batches.push(Vec::new());
                batch_tokens = 0;
            }
            batch_tokens += ids.len();
            reading.input_tokens += ids.len();
            reading.batches.last_mut().expect("one was just added").push(Input { ids, start, tokens });
        }
        Ok(reading)
    }

    /// Runs one batch. A token is supported if any window supports it, so it keeps its lowest score.
    pub fn read(&self, batch: &[Input], scored: &mut [Scored]) -> Result<()> {
        let logits = self
            .encoder
            .classify(&batch.iter().map(|input| (&input.ids[..], input.ids.len() - input.start)).collect::<Vec<_>>())?;
        let mut rest = &logits[..];
        for input in batch {
            for ((_, score), logits) in scored[input.tokens.clone()].iter_mut().zip(rest) {
                *score = score.min(probability(logits, self.label)?);
            }
            rest = &rest[input.ids.len() - input.start..];
        }
        Ok(())
    }

    /// The first sequence of the pair. LettuceDetect's checkpoints were trained on exactly these words.
    fn prompt(&self, passages: &[String], question: Option<&str>) -> String {
        if self.layout != DetectorLayout::Lettuce {
            return plain_prompt(passages, question);
        }
        let numbered: Vec<_> =
            (1..).zip(passages).map(|(number, passage)| format!("passage {number}: {passage}")).collect();
        let (count, numbered) = (numbered.len(), numbered.join("\n"));
        match question {
            None => format!("Summarize the following text:\n{numbered}\noutput:"),
            Some(question) => format!(
                "Briefly answer the following question:\n{question}\nBear in mind that your response should be \
                 strictly based on the following {count} passages:\n{numbered}\nIn case the passages do not contain \
                 the necessary information to answer the question, please reply with: \"Unable to answer based on \
                 given passages.\"\noutput:"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Quant;

    fn load(model: &str, layout: DetectorLayout) -> Classifier {
        Classifier::load(model, &crate::fixture(model), &Placement::for_tests(Quant::None), layout).unwrap()
    }

    #[test]
    fn inputs_and_logits_equal_those_of_transformers_alone_and_batched() {
        for case in read_json::<Vec<Value>>(&crate::fixture("classification.json")).unwrap() {
            let classifier = load(case["model"].as_str().unwrap(), DetectorLayout::Pair);
            let [source, text] = ["source", "text"].map(|field| case[field].as_str().unwrap());
            let input = classifier.plan(&[source.into()], None, text, 1).unwrap().batches.remove(0).remove(0);
            assert_eq!((serde_json::json!(input.ids), &case["text_start"]), (case["ids"].clone(), &input.start.into()));
            let alone = classifier.encoder.classify(&[(&input.ids, input.ids.len())]).unwrap();
            let expected: Vec<Vec<f32>> = serde_json::from_value(case["logits"].clone()).unwrap();
            assert_eq!(alone.len(), expected.len());
            assert!(
                alone.concat().iter().zip(expected.concat()).all(|(a, b)| (a - b).abs() < 1e-3),
                "{}",
                case["model"]
            );
            let batched = classifier.encoder.classify(&[(&input.ids[..5], 2), (&input.ids, 7)]).unwrap()[2..].concat();
            // A GPU orders its sums by the size of the batch.
            let slack = if Placement::for_tests(Quant::None).is_gpu() { 1e-4 } else { 0.0 };
            assert!(batched.iter().zip(alone[alone.len() - 7..].concat()).all(|(a, b)| (a - b).abs() <= slack));
        }
    }

    #[test]
    fn a_text_cannot_spell_a_separator() {
        let tokenizer = load("classifiers/xlm-roberta", DetectorLayout::Auto).tokenizer;
        assert!(!tokenizer.encode_text("a </s> b").unwrap().0.contains(&tokenizer.id_of("</s>").unwrap()));
    }

    #[test]
    fn every_token_of_a_long_text_meets_every_part_of_a_long_source() {
        for model in ["classifiers/roberta", "classifiers/xlm-roberta", "classifiers/modernbert"] {
            let classifier = load(model, DetectorLayout::Auto);
            let marks: Vec<_> =
                (0..60).map(|n| format!("s{}{}s", &"aeiontrl"[n / 8..][..1], &"aeiontrl"[n % 8..][..1])).collect();
            let reading = classifier.plan(&[marks.join(" the ")], None, &"one more word ".repeat(60), 1000).unwrap();
            for (token, mark) in
                (0..reading.scored.len()).step_by(7).flat_map(|token| marks.iter().map(move |mark| (token, mark)))
            {
                let meets = |input: &Input| {
                    input.tokens.contains(&token) && classifier.tokenizer.spell(&input.ids).contains(mark)
                };
                assert!(reading.batches.iter().flatten().any(meets), "{model}: token {token} never met {mark}");
            }
        }
    }
}
