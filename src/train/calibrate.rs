//! Fits a detector's scorer to labelled rows.

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW};

use crate::detect::calibration::{Cause, Provenance, Scorer};
use crate::detect::features::{Features, is_of_surroundings};
use crate::detect::{best_threshold, in_code_points};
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
    let scores = examples.iter().flat_map(|(_, features)| scorer.score(features)).map(|(_, score)| score);
    scorer.threshold = best_threshold(&scores.zip(labels).collect::<Vec<_>>()).0;
    Ok(scorer)
}

fn word_labels(row: &LabelledRow, features: &Features) -> Vec<bool> {
    in_code_points(&row.text, &features.words).iter().map(|word| row.is_hallucinated(word)).collect()
}
