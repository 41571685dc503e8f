//! Detection by a token classifier that reads the source and the text together.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Scored, extent, windows};
use crate::config::{DetectorLayout, Quant};
use crate::files::read_json;
use crate::model::encoder::Encoder;
use crate::text::tokenizer::Tokenizer;

const DEFAULT_THRESHOLD: f32 = 0.5;
/// The longest input that LettuceDetect trains on. Attention over more would only cost more.
const MAX_INPUT: usize = 4096;
/// Tokens in one pass over the weights, unless one input is longer.
const BATCH_TOKENS: usize = 1024;
/// Room for the control tokens around a pair, and for a window that tokenizes a little longer by itself.
const SLACK: usize = 12;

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
    pub fn load(name: &str, folder: &Path, quant: Quant, layout: DetectorLayout) -> Result<Self> {
        let config: Value = read_json(&folder.join("config.json"))?;
        let labels = config["id2label"].as_object().map_or(2, |labels| labels.len());
        ensure!(labels == 2, "`id2label` has {labels} labels; a detector has two, supported and hallucinated");
        let first = config["id2label"]["0"].as_str().unwrap_or_default().to_lowercase();
        let first_is_bad = ["hallucinat", "unsupported", "bad"].iter().any(|word| first.starts_with(word));
        let layout = match layout {
            DetectorLayout::Auto if config["model_type"] == "modernbert" => DetectorLayout::Lettuce,
            chosen => chosen,
        };
        let (encoder, tokenizer) = (Encoder::load(folder, &config, labels, quant)?, Tokenizer::load(folder)?);
        ensure!(tokenizer.pieces().len() <= encoder.vocabulary(), "its tokenizer has more tokens than `vocab_size`");
        Ok(Self {
            name: name.to_owned(),
            threshold: DEFAULT_THRESHOLD,
            encoder,
            tokenizer,
            layout,
            label: usize::from(!first_is_bad),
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
                let margin = logits[1 - self.label] - logits[self.label];
                ensure!(margin.is_finite(), "the detector gave logits that are not finite");
                *score = score.min((1.0 + margin.exp()).recip());
            }
            rest = &rest[input.ids.len() - input.start..];
        }
        Ok(())
    }

    /// The first sequence of the pair. LettuceDetect's checkpoints were trained on exactly these words.
    fn prompt(&self, passages: &[String], question: Option<&str>) -> String {
        if self.layout != DetectorLayout::Lettuce {
            return question.into_iter().chain(passages.iter().map(String::as_str)).collect::<Vec<_>>().join("\n");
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

    fn load(model: &str, layout: DetectorLayout) -> Classifier {
        Classifier::load(model, &crate::fixture(model), Quant::None, layout).unwrap()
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
            assert_eq!(
                classifier.encoder.classify(&[(&input.ids[..5], 2), (&input.ids, 7)]).unwrap()[2..],
                alone[alone.len() - 7..]
            );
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
