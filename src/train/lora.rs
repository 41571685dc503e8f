//! Trains a LoRA adapter on answer tokens.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Var};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::course::{Learner, Losses, Schedule, passes};
use super::examples::{Dataset, Example};
use super::network::Network;
use super::spool::Spool;
use crate::model::adapter::{Adapter, Factors};
use crate::model::decoder::{Decoder, Site};
use crate::model::ops::TokenLoss;

/// A batch is cut into passes of about this many tokens, which bounds memory.
const PASS_TOKENS: usize = 512;

#[derive(Clone, Debug)]
pub struct Recipe {
    /// How many layers, from the top.
    pub layers: usize,
    /// The ends of module names, such as `q_proj`.
    pub targets: Vec<String>,
    pub rank: usize,
    pub alpha: f64,
    /// The weight of the divergence from the original, on the answer tokens.
    pub kl: f32,
    pub schedule: Schedule,
}

pub struct Trainer {
    network: Network,
    dataset: Dataset,
    recipe: Recipe,
    /// Each module's `down` and `up`.
    parameters: BTreeMap<String, [Var; 2]>,
}

impl Trainer {
    pub fn new(decoder: Decoder, dataset: Dataset, recipe: Recipe, scratch: &Path) -> Result<Self> {
        let (config, device) = (&decoder.config, &decoder.placement.device);
        let first = config
            .layers()
            .checked_sub(recipe.layers)
            .with_context(|| format!("the model has only {} layers", config.layers()))?;
        let mut rng = ChaCha8Rng::seed_from_u64(recipe.schedule.seed);
        let mut parameters = BTreeMap::new();
        let is_target = |name: &str| {
            let is_packed =
                |target: &str| name.ends_with(".W_pack") && ["q_proj", "k_proj", "v_proj"].contains(&target);
            recipe.targets.iter().any(|target| name.ends_with(&format!(".{target}")) || is_packed(target))
        };
        for (modules, inputs) in (first..config.layers()).flat_map(Site::of_layer).map(|site| site.modules(config)) {
            for (name, outputs) in modules.into_iter().filter(|(name, _)| is_target(name)) {
                // PEFT's start: `down` is uniform, and `up` is zero.
                let bound = (inputs as f32).sqrt().recip();
                let down = (0..recipe.rank * inputs).map(|_| rng.random_range(-bound..bound)).collect();
                let up = Var::zeros((outputs, recipe.rank), DType::F32, device)?;
                parameters.insert(name, [Var::from_vec(down, (recipe.rank, inputs), device)?, up]);
            }
        }
        let network = Network::new(decoder, first, dataset.prefix.clone(), Spool::new(scratch)?);
        Ok(Self { network, dataset, recipe, parameters })
    }

    pub fn factors(&self) -> HashMap<String, Factors> {
        let scale = self.recipe.alpha / self.recipe.rank as f64;
        let factors =
            |[down, up]: &[Var; 2]| Factors { down: down.as_tensor().clone(), up: up.as_tensor().clone(), scale };
        self.parameters.iter().map(|(name, parameters)| (name.clone(), factors(parameters))).collect()
    }
}

impl Learner for Trainer {
    fn examples(&self) -> usize {
        self.dataset.count()
    }

    fn variables(&self) -> Vec<Var> {
        self.parameters.values().flatten().cloned().collect()
    }

    /// The mean loss over a batch's answer tokens.
    fn learn(&mut self, indices: &[usize], _: &mut ChaCha8Rng, losses: &mut Losses) -> Result<()> {
        let examples =
            indices.iter().map(|&index| Ok((index, self.dataset.get(index)?))).collect::<Result<Vec<_>>>()?;
        let flags = || examples.iter().flat_map(|(_, example)| &example.learnt);
        let learnt_weight = (flags().filter(|learnt| **learnt).count().max(1) as f32).recip();
        let kl_weight = self.recipe.kl / flags().count() as f32;
        let Decoder { config, placement, .. } = &self.network.decoder;
        let (adapter, prefix) = (Adapter::trainable(config, &self.factors(), placement)?, self.dataset.prefix.len());
        let length = |(_, example): &(usize, Example)| example.tokens.len() - prefix;
        for pass in passes(&examples, PASS_TOKENS.saturating_sub(prefix), length) {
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
            losses.add(&objective.total(&self.network.logits(&batch, &trunk, Some(&adapter))?)?)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Tensor};
    use serde_json::Value;

    use super::super::course::{Course, gradients};
    use super::*;
    use crate::config::Quant;
    use crate::files::read_json;
    use crate::fixture;
    use crate::model::Placement;
    use crate::model::adapter::peft;
    use crate::model::config::DecoderConfig;
    use crate::model::weights::Weights;

    const SCHEDULE: Schedule = Schedule { epochs: 3, batch_size: 2, learning_rate: 0.01, warmup: 0.0, seed: 0 };

    /// A trainer that holds the case's adapter and rows.
    fn trainer(case: &Value, rows: &[Value], scratch: &Path) -> Trainer {
        let [model, adapter] = ["model", "adapter"].map(|field| fixture(case[field].as_str().unwrap()));
        let config = DecoderConfig::load(&model).unwrap();
        let factors = peft::read(&adapter, &peft::Host::decoder(&model, &config)).unwrap();
        let (rank, scale) = factors.values().map(|factors| (factors.down.dims()[0], factors.scale)).next().unwrap();
        let recipe = Recipe {
            layers: config.layers()
                - Adapter::new(&config, &factors, &Placement::cpu(Quant::None)).unwrap().first_layer(),
            targets: factors.keys().map(|name| name.rsplit('.').next().unwrap().to_owned()).collect(),
            rank,
            alpha: scale * rank as f64,
            kl: 0.0,
            schedule: SCHEDULE,
        };
        let mut dataset = Dataset::new(scratch).unwrap();
        for row in rows {
            let [prompt, answer] =
                ["prompt", "answer"].map(|field| serde_json::from_value::<Vec<u32>>(row[field].clone()).unwrap());
            dataset.push(&Example { learnt: vec![true; answer.len()], tokens: [prompt, answer].concat() }).unwrap();
        }
        let placement = Placement::for_tests(Quant::None);
        let decoder = Decoder::load(&Weights::of_model(&model).unwrap(), config, placement, None).unwrap();
        let trainer = Trainer::new(decoder, dataset, recipe, scratch).unwrap();
        for (name, variables) in &trainer.parameters {
            for (variable, factor) in variables.iter().zip([&factors[name].down, &factors[name].up]) {
                variable.set(&factor.to_device(variable.device()).unwrap()).unwrap();
            }
        }
        trainer
    }

    fn largest(tensor: &Tensor) -> f32 {
        tensor.abs().unwrap().max_all().unwrap().to_scalar().unwrap()
    }

    fn assert_close(ours: &Tensor, theirs: &Tensor) {
        let ours = ours.to_device(theirs.device()).unwrap();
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
                let (loss, found) = gradients(&mut trainer, &order, 0).unwrap();
                assert!((f64::from(loss) - case["loss"].as_f64().unwrap()).abs() < 1e-3, "{}", case["adapter"]);
                assert_eq!(found.len(), expected.len());
                let names = trainer
                    .parameters
                    .keys()
                    .flat_map(|name| ["A", "B"].map(|factor| format!("base_model.model.{name}.lora_{factor}.weight")));
                names.zip(&found).for_each(|(name, gradient)| assert_close(gradient, &expected[&name]));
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
        let [shared, apart] = [&mut shared, &mut apart].map(|trainer| gradients(trainer, &[0, 1, 2], 0).unwrap().1);
        shared.iter().zip(&apart).for_each(|(shared, apart)| assert_close(shared, apart));
    }

    #[test]
    fn a_resumed_run_ends_where_a_whole_one_does() {
        let (scratch, case) = (tempfile::tempdir().unwrap(), &cases()[0]);
        let checkpoint = scratch.path().join("checkpoint");
        let [mut whole, mut interrupted, mut resumed] =
            [0; 3].map(|_| trainer(case, case["rows"].as_array().unwrap(), scratch.path()));
        let course = Course { schedule: SCHEDULE, checkpoint: &checkpoint, spacing: |_| std::time::Duration::ZERO };
        let interrupt = |_: &Trainer, step, _| if step <= 3 { Ok(()) } else { Err(anyhow::anyhow!("interrupted")) };
        course.run(&mut whole, |_, _, _| Ok(())).unwrap();
        std::fs::remove_file(&checkpoint).unwrap();
        assert!(course.run(&mut interrupted, interrupt).is_err());
        let mut steps = Vec::new();
        let record = |_: &Trainer, step, _| {
            steps.push(step);
            Ok(())
        };
        course.run(&mut resumed, record).unwrap();
        assert_eq!(steps, [4, 5, 6]);
        whole
            .parameters
            .values()
            .flatten()
            .zip(resumed.parameters.values().flatten())
            .for_each(|(a, b)| assert_close(a, b));
    }
}
