//! Trains a LoRA adapter on answer tokens.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor, Var};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::examples::{Dataset, Example};
use super::network::Network;
use super::optimizer::AdamW;
use super::spool::Spool;
use crate::model::adapter::{Adapter, Factors};
use crate::model::decoder::{Decoder, Site};
use crate::model::ops::{RowOp, TokenLoss};

/// A batch is cut into passes of about this many tokens, which bounds memory.
const PASS_TOKENS: usize = 512;
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(20);

#[derive(Clone, Debug)]
pub struct Recipe {
    /// How many layers, from the top.
    pub layers: usize,
    /// The ends of module names, such as `q_proj`.
    pub targets: Vec<String>,
    pub rank: usize,
    pub alpha: f64,
    pub epochs: usize,
    pub batch_size: usize,
    pub learning_rate: f64,
    /// The weight of the divergence from the original, on the answer tokens.
    pub kl: f32,
    pub seed: u64,
}

pub struct Trainer {
    network: Network,
    dataset: Dataset,
    recipe: Recipe,
    /// Each module's `down` and `up`.
    parameters: BTreeMap<String, [Var; 2]>,
    optimizer: AdamW,
    /// The epoch whose order of examples this is.
    order: (usize, Vec<usize>),
}

impl Trainer {
    pub fn new(decoder: Decoder, dataset: Dataset, recipe: Recipe, scratch: &Path) -> Result<Self> {
        let config = &decoder.config;
        let first = config
            .layers()
            .checked_sub(recipe.layers)
            .with_context(|| format!("the model has only {} layers", config.layers()))?;
        let mut rng = ChaCha8Rng::seed_from_u64(recipe.seed);
        let mut parameters = BTreeMap::new();
        for (modules, inputs) in (first..config.layers()).flat_map(Site::of_layer).map(|site| site.modules(config)) {
            for (name, outputs) in modules
                .into_iter()
                .filter(|(name, _)| recipe.targets.iter().any(|end| name.ends_with(&format!(".{end}"))))
            {
                // PEFT's start: `down` is uniform, and `up` is zero.
                let bound = (inputs as f32).sqrt().recip();
                let down = (0..recipe.rank * inputs).map(|_| rng.random_range(-bound..bound)).collect();
                let up = Var::zeros((outputs, recipe.rank), DType::F32, &Device::Cpu)?;
                parameters.insert(name, [Var::from_vec(down, (recipe.rank, inputs), &Device::Cpu)?, up]);
            }
        }
        let optimizer = AdamW::new(parameters.values().flatten().cloned().collect())?;
        let network = Network::new(decoder, first, dataset.prefix.clone(), Spool::new(scratch)?);
        Ok(Self { network, dataset, recipe, parameters, optimizer, order: (usize::MAX, Vec::new()) })
    }

    pub fn total_steps(&self) -> usize {
        self.recipe.epochs * self.dataset.count().div_ceil(self.recipe.batch_size)
    }

    pub fn factors(&self) -> HashMap<String, Factors> {
        let scale = self.recipe.alpha / self.recipe.rank as f64;
        let factors =
            |[down, up]: &[Var; 2]| Factors { down: down.as_tensor().clone(), up: up.as_tensor().clone(), scale };
        self.parameters.iter().map(|(name, parameters)| (name.clone(), factors(parameters))).collect()
    }

    /// Trains to the end, from `checkpoint` if an interrupted run left it. Reports each step's number and loss.
    pub fn run(&mut self, checkpoint: &Path, mut report: impl FnMut(usize, f32)) -> Result<()> {
        if checkpoint.exists() {
            self.optimizer
                .restore(checkpoint)
                .with_context(|| format!("cannot resume from {}", checkpoint.display()))?;
            tracing::info!("resuming after step {}", self.optimizer.steps);
        }
        let mut saved = Instant::now();
        while self.optimizer.steps < self.total_steps() {
            let loss = self.step()?;
            report(self.optimizer.steps, loss);
            if saved.elapsed() > CHECKPOINT_INTERVAL {
                self.optimizer.save(checkpoint)?;
                saved = Instant::now();
            }
        }
        Ok(())
    }

    fn step(&mut self) -> Result<f32> {
        let (step, per_epoch) = (self.optimizer.steps, self.total_steps() / self.recipe.epochs);
        if self.order.0 != step / per_epoch {
            self.order = (step / per_epoch, (0..self.dataset.count()).collect());
            let mut rng = ChaCha8Rng::seed_from_u64(self.recipe.seed);
            rng.set_stream(1 + self.order.0 as u64);
            self.order.1.shuffle(&mut rng);
        }
        let indices = self.order.1.chunks(self.recipe.batch_size).nth(step % per_epoch).unwrap_or_default().to_vec();
        let (loss, gradients) = self.gradients(&indices)?;
        ensure!(loss.is_finite(), "the loss is not finite at step {}; lower --learning-rate", step + 1);
        self.optimizer.step(&gradients, self.recipe.learning_rate * (1.0 - step as f64 / self.total_steps() as f64))?;
        Ok(loss)
    }

    /// The mean loss over a batch's answer tokens, and its gradient for each parameter.
    fn gradients(&mut self, indices: &[usize]) -> Result<(f32, Vec<Tensor>)> {
        let examples =
            indices.iter().map(|&index| Ok((index, self.dataset.get(index)?))).collect::<Result<Vec<_>>>()?;
        let flags = || examples.iter().flat_map(|(_, example)| &example.learnt);
        let learnt_weight = (flags().filter(|learnt| **learnt).count().max(1) as f32).recip();
        let kl_weight = self.recipe.kl / flags().count() as f32;
        let adapter = Adapter::trainable(&self.network.decoder.config, &self.factors())?;
        let mut total = 0.0;
        let mut gradients = self
            .parameters
            .values()
            .flatten()
            .map(|parameter| parameter.zeros_like())
            .collect::<Result<Vec<_>, _>>()?;
        for pass in passes(&examples, self.dataset.prefix.len()) {
            let batch = self.network.batch(pass);
            let trunk = self.network.trunk(&batch)?;
            let targets = pass
                .iter()
                .flat_map(|(_, example)| example.tokens[example.first_output() + 1..].iter().zip(&example.learnt));
            let objective = TokenLoss {
                targets: targets.map(|(&token, &learnt)| (token, if learnt { learnt_weight } else { 0.0 })).collect(),
                anchor: (kl_weight > 0.0)
                    .then(|| self.network.logits(&batch, &trunk, None))
                    .transpose()?
                    .map(|logits| (logits, kl_weight)),
            };
            let loss = objective.apply(&self.network.logits(&batch, &trunk, Some(&adapter))?)?.sum_all()?;
            total += loss.to_scalar::<f32>()?;
            let found = loss.backward()?;
            for (sum, parameter) in gradients.iter_mut().zip(self.parameters.values().flatten()) {
                *sum = (&*sum + found.get(parameter).context("a gradient was dropped")?)?.detach();
            }
        }
        Ok((total, gradients))
    }
}

fn passes(examples: &[(usize, Example)], prefix: usize) -> impl Iterator<Item = &[(usize, Example)]> {
    let mut rest = examples;
    std::iter::from_fn(move || {
        let mut tokens = prefix;
        let fits = |(_, example): &&(usize, Example)| {
            tokens += example.tokens.len() - prefix;
            tokens <= PASS_TOKENS
        };
        rest.split_off(..rest.iter().take_while(fits).count().max(1))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::config::Quant;
    use crate::files::read_json;
    use crate::fixture;
    use crate::model::adapter::peft;
    use crate::model::config::DecoderConfig;

    /// A trainer that holds the case's adapter and rows.
    fn trainer(case: &Value, rows: &[Value], scratch: &Path) -> Trainer {
        let [model, adapter] = ["model", "adapter"].map(|field| fixture(case[field].as_str().unwrap()));
        let config = DecoderConfig::load(&model).unwrap();
        let factors = peft::read(&adapter, &model, &config).unwrap();
        let (rank, scale) = factors.values().map(|factors| (factors.down.dims()[0], factors.scale)).next().unwrap();
        let recipe = Recipe {
            layers: config.layers() - Adapter::new(&config, &factors).unwrap().first_layer(),
            targets: factors.keys().map(|name| name.rsplit('.').next().unwrap().to_owned()).collect(),
            rank,
            alpha: scale * rank as f64,
            epochs: 3,
            batch_size: 2,
            learning_rate: 0.01,
            kl: 0.0,
            seed: 0,
        };
        let mut dataset = Dataset::new(scratch).unwrap();
        for row in rows {
            let [prompt, answer] =
                ["prompt", "answer"].map(|field| serde_json::from_value::<Vec<u32>>(row[field].clone()).unwrap());
            dataset.push(&Example { learnt: vec![true; answer.len()], tokens: [prompt, answer].concat() }).unwrap();
        }
        let trainer =
            Trainer::new(Decoder::load(&model, config, Quant::None, None).unwrap(), dataset, recipe, scratch).unwrap();
        for (name, [down, up]) in &trainer.parameters {
            down.set(&factors[name].down).and(up.set(&factors[name].up)).unwrap();
        }
        trainer
    }

    fn largest(tensor: &Tensor) -> f32 {
        tensor.abs().unwrap().max_all().unwrap().to_scalar().unwrap()
    }

    fn assert_close(ours: &Tensor, theirs: &Tensor) {
        assert!(largest(&(ours - theirs).unwrap()) < 2e-3 * largest(theirs));
    }

    fn cases() -> Vec<Value> {
        read_json(&fixture("gradients.json")).unwrap()
    }

    #[test]
    fn every_gradient_equals_pytorch_s_with_a_cold_or_kept_trunk() {
        let scratch = tempfile::tempdir().unwrap();
        for case in cases() {
            let expected =
                candle_core::safetensors::load(fixture(case["gradients"].as_str().unwrap()), &Device::Cpu).unwrap();
            let mut trainer = trainer(&case, case["rows"].as_array().unwrap(), scratch.path());
            for order in [[0, 1, 2], [2, 0, 1]] {
                let (loss, gradients) = trainer.gradients(&order).unwrap();
                assert!((f64::from(loss) - case["loss"].as_f64().unwrap()).abs() < 1e-3, "{}", case["adapter"]);
                assert_eq!(gradients.len(), expected.len());
                let names = trainer
                    .parameters
                    .keys()
                    .flat_map(|name| ["A", "B"].map(|factor| format!("base_model.model.{name}.lora_{factor}.weight")));
                names.zip(&gradients).for_each(|(name, gradient)| assert_close(gradient, &expected[&name]));
            }
        }
    }

    #[test]
    fn a_shared_prefix_changes_no_gradient() {
        let (scratch, case) = (tempfile::tempdir().unwrap(), &cases()[0]);
        let mut rows = case["rows"].as_array().unwrap().clone();
        rows.iter_mut()
            .for_each(|row| drop(row["prompt"].as_array_mut().unwrap().splice(..0, (20..29).map(Value::from))));
        let mut shared = trainer(case, &rows, scratch.path());
        let mut apart = trainer(case, &[&rows[..], &case["rows"].as_array().unwrap()[..1]].concat(), scratch.path());
        assert_eq!([shared.dataset.prefix.len(), apart.dataset.prefix.len()], [9, 0]);
        let [shared, apart] = [&mut shared, &mut apart].map(|trainer| trainer.gradients(&[0, 1, 2]).unwrap().1);
        shared.iter().zip(&apart).for_each(|(shared, apart)| assert_close(shared, apart));
    }

    #[test]
    fn a_resumed_run_ends_where_a_whole_one_does() {
        let (scratch, case) = (tempfile::tempdir().unwrap(), &cases()[0]);
        let checkpoint = scratch.path().join("checkpoint");
        let [mut whole, mut interrupted, mut resumed] =
            [0; 3].map(|_| trainer(case, case["rows"].as_array().unwrap(), scratch.path()));
        whole.run(&checkpoint, |_, _| {}).unwrap();
        (0..3).for_each(|_| assert!(interrupted.step().is_ok()));
        interrupted.optimizer.save(&checkpoint).unwrap();
        let mut steps = Vec::new();
        resumed.run(&checkpoint, |step, _| steps.push(step)).unwrap();
        assert_eq!(steps, [4, 5, 6]);
        whole
            .parameters
            .values()
            .flatten()
            .zip(resumed.parameters.values().flatten())
            .for_each(|(a, b)| assert_close(a, b));
    }
}
