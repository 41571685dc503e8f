//! Fine-tunes an encoder to label the hallucinated tokens of a text.

pub mod folder;
pub mod inputs;
pub mod rows;

use anyhow::Result;
use candle_core::{Tensor, Var};
use rand_chacha::ChaCha8Rng;

use self::inputs::{Input, Layout};
use self::rows::Rows;
use super::course::{Learner, Losses, passes};
use crate::detect::classifier::probability;
use crate::detect::{best_threshold, worst_within};
use crate::model::encoder::Encoder;
use crate::model::ops::{self, TokenLoss};

/// A batch is cut into passes of about this many tokens, which bounds memory.
const PASS_TOKENS: usize = 2048;

type Head = fn(&Encoder, &Tensor) -> Result<Tensor>;

pub struct Trainer<'a> {
    pub encoder: Encoder,
    pub rows: Rows,
    pub layout: Layout<'a>,
    /// Of the masked language model's loss, against the classifier's.
    pub mlm_weight: f32,
}

/// The head's logits at each label of `inputs`, in order.
fn logits(encoder: &Encoder, inputs: &[Input], head: Head) -> Result<Tensor> {
    let (mut sequences, mut rows, mut before) = (Vec::new(), Vec::new(), 0);
    for Input { ids, labels } in inputs {
        let first = labels[0].0;
        sequences.push((&ids[..], ids.len() - first));
        rows.extend(labels.iter().map(|(at, _)| before + at - first));
        before += ids.len() - first;
    }
    head(encoder, &ops::select_rows(&encoder.states(&sequences)?, rows.into_iter())?)
}

/// Adds `weight` times the mean cross-entropy over the labels of `inputs`.
fn add_loss(encoder: &Encoder, mut inputs: Vec<Input>, head: Head, weight: f32, losses: &mut Losses) -> Result<()> {
    inputs.retain(|input| !input.labels.is_empty());
    let each = weight / inputs.iter().map(|input| input.labels.len()).sum::<usize>() as f32;
    for pass in passes(&inputs, PASS_TOKENS, |input| input.ids.len()) {
        let targets = pass.iter().flat_map(|input| &input.labels).map(|(_, class)| (*class, each)).collect();
        losses.add(&TokenLoss { targets, anchor: None }.total(&logits(encoder, pass, head)?)?)?;
    }
    Ok(())
}

impl Learner for Trainer<'_> {
    fn examples(&self) -> usize {
        self.rows.count
    }

    fn variables(&self) -> Vec<Var> {
        self.encoder.parameters.iter().map(|parameter| parameter.variable.clone()).collect()
    }

    fn learn(&mut self, indices: &[usize], rng: &mut ChaCha8Rng, losses: &mut Losses) -> Result<()> {
        let (mut labelled, mut masked) = (Vec::new(), Vec::new());
        for &index in indices {
            let example = self.rows.get(index)?;
            labelled.push(self.layout.labelled(&example, Some(rng))?);
            if self.mlm_weight > 0.0 && example.has_target() {
                masked.push(self.layout.masked(&example, rng)?);
            }
        }
        add_loss(&self.encoder, labelled, Encoder::label_logits, 1.0, losses)?;
        add_loss(&self.encoder, masked, Encoder::token_logits, self.mlm_weight, losses)
    }
}

impl Trainer<'_> {
    /// The best threshold on the validation rows, which are read as a server would read them, and its word F1.
    pub fn validate(&self) -> Result<(f32, f64)> {
        let examples = &self.rows.validation;
        let inputs = examples.iter().map(|example| self.layout.labelled(example, None)).collect::<Result<Vec<_>>>()?;
        let mut scores = Vec::new();
        for pass in passes(&inputs, PASS_TOKENS, |input| input.ids.len()) {
            for row in logits(&self.encoder, pass, Encoder::label_logits)?.to_vec2::<f32>()? {
                scores.push(probability(&row, self.layout.bad as usize)?);
            }
        }
        let (mut scores, mut words) = (scores.into_iter(), Vec::new());
        for example in examples {
            let tokens: Vec<_> = example.tokens.iter().map(|(range, _)| range.clone()).zip(scores.by_ref()).collect();
            words.extend(
                example
                    .words
                    .iter()
                    .map(|(word, is_bad)| (worst_within(word, &tokens, Clone::clone).unwrap_or_default(), *is_bad)),
            );
        }
        Ok(best_threshold(&words))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use candle_core::Device;
    use serde_json::Value;

    use super::super::course::gradients;
    use super::*;
    use crate::config::Quant;
    use crate::files::read_json;
    use crate::fixture;
    use crate::model::Placement;
    use crate::model::encoder::Training;
    use crate::model::weights::Weights;

    struct Fixed(Encoder, Value);

    impl Learner for Fixed {
        fn examples(&self) -> usize {
            1
        }

        fn variables(&self) -> Vec<Var> {
            self.0.parameters.iter().map(|parameter| parameter.variable.clone()).collect()
        }

        fn learn(&mut self, _: &[usize], _: &mut ChaCha8Rng, losses: &mut Losses) -> Result<()> {
            let inputs = |name: &str| serde_json::from_value(self.1[name].clone());
            add_loss(&self.0, inputs("labelled")?, Encoder::label_logits, 1.0, losses)?;
            add_loss(&self.0, inputs("masked")?, Encoder::token_logits, 0.5, losses)
        }
    }

    #[test]
    fn every_gradient_equals_pytorch_s_whatever_is_frozen() -> Result<()> {
        for case in read_json::<Vec<Value>>(&fixture("encoder_gradients.json"))? {
            let [model, file] = ["model", "gradients"].map(|field| fixture(case[field].as_str().unwrap()));
            let expected: HashMap<_, _> = candle_core::safetensors::load(file, &Device::Cpu)?;
            let [weight, bias] = ["weight", "bias"].map(|part| &expected[&format!("initial.classifier.{part}")]);
            let (weights, config) = (
                folder::with_classifier(Weights::of_model(&model)?, weight, bias)?,
                read_json(&model.join("config.json"))?,
            );
            for frozen_layers in [0, 1] {
                let training = Training { frozen_embeddings: frozen_layers > 0, frozen_layers, fills_masks: true };
                let encoder = Encoder::load(&weights, &config, &Placement::for_tests(Quant::None), Some(training))?;
                let mut learner = Fixed(encoder, case.clone());
                let (loss, found) = gradients(&mut learner, &[], 0)?;
                assert!((f64::from(loss) - case["loss"].as_f64().unwrap()).abs() < 1e-3, "{model:?}");
                let parts = learner.0.parameters.iter().zip(&found).map(|(parameter, fused)| parameter.split(fused));
                let parts = parts.collect::<Result<Vec<_>>>()?.concat();
                assert_eq!(parts.len() == expected.len() - 2, frozen_layers == 0, "{model:?}");
                for (name, ours) in parts {
                    let [gap, size] = [(ours - &expected[&name])?, expected[&name].clone()]
                        .map(|x| x.abs()?.max_all()?.to_scalar::<f32>());
                    assert!(gap? < 2e-3 * size? + 1e-6, "{name} of {model:?}");
                }
            }
        }
        Ok(())
    }
}
