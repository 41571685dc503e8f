//! Fits a detector's scorer to labelled rows.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW};

use crate::detect::calibration::{Cause, Provenance, Scorer};
use crate::detect::features::{Features, is_of_surroundings};
use crate::service::labelled::LabelledRow;

const STEPS: usize = 400;
const LEARNING_RATE: f64 = 0.05;
/// The pull of each standardised weight toward zero, against the mean loss a word.
const PENALTY: f64 = 3e-3;

pub fn fit(examples: &[(&LabelledRow, Features)], fitted_to: Provenance) -> Result<Scorer> {
    let labels: Vec<bool> = examples.iter().flat_map(|(row, features)| word_labels(row, features)).collect();
    ensure!(labels.contains(&true) && labels.contains(&false), "the rows need both hallucinated and supported words");
    let names: Vec<&String> = examples[0].1.columns.keys().collect();
    let values = names.iter().flat_map(|&name| examples.iter().flat_map(move |(_, features)| &features.columns[name]));
    let x = Tensor::from_iter(values.copied(), &Device::Cpu)?.reshape((names.len(), labels.len()))?;
    let (mean, spread) = (x.mean_keepdim(1)?, (x.var_keepdim(1)? + 1e-6)?.sqrt()?);
    let x = x.broadcast_sub(&mean)?.broadcast_div(&spread)?;
    let y = Tensor::from_iter(labels.iter().map(|&label| f32::from(u8::from(label))), &Device::Cpu)?;

    // One cause reads a word's own features and the other its surroundings, so that neither scale hides the other.
    let reads =
        [false, true].map(|wide| names.iter().map(move |name| f32::from(u8::from(is_of_surroundings(name) == wide))));
    let reads = Tensor::from_iter(reads.into_iter().flatten(), &Device::Cpu)?.reshape((2, names.len()))?;
    let weights = Var::from_tensor(&reads.zeros_like()?)?;
    let biases = Var::new(&[[-4f32], [-4.0]], &Device::Cpu)?;
    let settings = ParamsAdamW { lr: LEARNING_RATE, weight_decay: 0.0, ..ParamsAdamW::default() };
    let mut optimizer = AdamW::new(vec![weights.clone(), biases.clone()], settings)?;
    for step in 0..STEPS {
        optimizer.set_learning_rate(LEARNING_RATE * (1.0 - step as f64 / STEPS as f64));
        let logits = weights.mul(&reads)?.matmul(&x)?.broadcast_add(&biases)?.clamp(-15f32, 15f32)?;
        let log_clean = (logits.exp()? + 1.0)?.log()?.sum(0)?.neg()?;
        let log_flagged = ((1.0 + 1e-6) - log_clean.exp()?)?.log()?;
        let likelihood = ((&y * log_flagged)? + ((1.0 - &y)? * log_clean)?)?.mean_all()?;
        optimizer.backward_step(&((weights.sqr()?.sum_all()? * PENALTY)? - likelihood)?)?;
    }

    let weights = weights.broadcast_div(&spread.t()?)?;
    let biases = (biases.as_tensor() - weights.matmul(&mean)?)?.flatten_all()?.to_vec1()?;
    let cause = |(weights, bias): (Vec<f32>, f32)| Cause {
        bias,
        weights: names.iter().copied().cloned().zip(weights).filter(|(_, weight)| *weight != 0.0).collect(),
    };
    let mut scorer =
        Scorer { fitted_to, threshold: 0.5, causes: weights.to_vec2()?.into_iter().zip(biases).map(cause).collect() };
    scorer.threshold = best_threshold(&scorer, examples);
    Ok(scorer)
}

fn word_labels(row: &LabelledRow, features: &Features) -> Vec<bool> {
    let starts: Vec<usize> = row.text.char_indices().map(|(at, _)| at).collect();
    let code_point = |byte: usize| starts.partition_point(|&start| start < byte);
    features.words.iter().map(|word| row.is_hallucinated(&(code_point(word.start)..code_point(word.end)))).collect()
}

/// The threshold with the best word F1, averaged over groups so that short texts count as much as long ones.
fn best_threshold(scorer: &Scorer, examples: &[(&LabelledRow, Features)]) -> f32 {
    let mut groups: BTreeMap<String, Vec<(f32, bool)>> = BTreeMap::new();
    for (row, features) in examples {
        let scores = scorer.score(features).into_iter().map(|(_, score)| score);
        groups.entry(row.group()).or_default().extend(scores.zip(word_labels(row, features)));
    }
    let f1 = |words: &Vec<(f32, bool)>, threshold: f32| {
        let hits = words.iter().filter(|&&(score, label)| label && score >= threshold).count();
        let flagged_or_labelled: usize =
            words.iter().map(|&(score, label)| usize::from(label) + usize::from(score >= threshold)).sum();
        2.0 * hits as f64 / flagged_or_labelled.max(1) as f64
    };
    let quality = |threshold: &f32| groups.values().map(|words| f1(words, *threshold)).sum::<f64>();
    (1..100).map(|step| step as f32 / 100.0).max_by(|a, b| quality(a).total_cmp(&quality(b))).unwrap_or(0.5)
}
