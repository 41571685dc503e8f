//! The loop that every trainer runs: seeded batches, AdamW on a schedule, and checkpoints to resume from.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use candle_core::{Tensor, Var};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::optimizer::AdamW;

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub epochs: usize,
    pub batch_size: usize,
    pub learning_rate: f64,
    /// The share of the steps over which the rate rises. It falls linearly to zero over the rest.
    pub warmup: f64,
    pub seed: u64,
}

impl Schedule {
    pub fn steps(self, examples: usize) -> usize {
        self.epochs * examples.div_ceil(self.batch_size)
    }

    fn batches(self, epoch: usize, examples: usize) -> Vec<Vec<usize>> {
        let (mut order, mut rng) = (Vec::from_iter(0..examples), ChaCha8Rng::seed_from_u64(self.seed));
        rng.set_stream(1 + epoch as u64);
        order.shuffle(&mut rng);
        order.chunks(self.batch_size).map(<[usize]>::to_vec).collect()
    }

    fn rate(self, step: usize, steps: usize) -> f64 {
        let rising = (step + 1) as f64 / (self.warmup * steps as f64);
        let falling = (1.0 - step as f64 / steps as f64) / (1.0 - self.warmup);
        self.learning_rate * rising.min(falling).min(1.0)
    }
}

pub trait Learner {
    fn examples(&self) -> usize;
    fn variables(&self) -> Vec<Var>;
    /// Adds the parts of a batch's loss to `losses`.
    fn learn(&mut self, indices: &[usize], rng: &mut ChaCha8Rng, losses: &mut Losses) -> Result<()>;
}

/// Sums losses and their gradients, so that each one's graph can be freed before the next is built.
pub struct Losses {
    total: f32,
    gradients: Vec<(Var, Option<Tensor>)>,
}

impl Losses {
    pub fn add(&mut self, loss: &Tensor) -> Result<()> {
        self.total += loss.to_scalar::<f32>()?;
        let found = loss.backward()?;
        for (variable, sum) in &mut self.gradients {
            if let Some(gradient) = found.get(variable).map(Tensor::detach) {
                *sum = Some(sum.take().map_or(Ok(gradient.clone()), |sum| sum + gradient)?);
            }
        }
        Ok(())
    }
}

/// A batch's loss, and its gradient for each variable. A head that the batch did not use has a gradient of zero.
pub fn gradients(learner: &mut impl Learner, indices: &[usize], seed: u64) -> Result<(f32, Vec<Tensor>)> {
    let mut losses = Losses { total: 0.0, gradients: learner.variables().into_iter().map(|it| (it, None)).collect() };
    learner.learn(indices, &mut ChaCha8Rng::seed_from_u64(seed), &mut losses)?;
    let gradients = losses.gradients.into_iter().map(|(variable, sum)| sum.map_or_else(|| variable.zeros_like(), Ok));
    Ok((losses.total, gradients.collect::<Result<_, _>>()?))
}

/// Cuts `items` into runs of at most `budget` in `size`. One that is larger goes alone.
pub fn passes<T>(mut items: &[T], budget: usize, size: impl Fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut used = 0;
        let fits = |item: &&T| {
            used += size(item);
            used <= budget
        };
        items.split_off(..items.iter().take_while(fits).count().max(1))
    })
}

pub struct Course<'a> {
    pub schedule: Schedule,
    pub checkpoint: &'a Path,
    /// The time until the next checkpoint, from how long the last took to write.
    pub spacing: fn(Duration) -> Duration,
}

impl Course<'_> {
    /// Trains to the end, from the checkpoint if an interrupted run left it. `after` gets each step's number and loss.
    pub fn run<L: Learner>(&self, learner: &mut L, mut after: impl FnMut(&L, usize, f32) -> Result<()>) -> Result<()> {
        let (schedule, mut optimizer) = (self.schedule, AdamW::new(learner.variables())?);
        if self.checkpoint.exists() {
            optimizer
                .restore(self.checkpoint)
                .with_context(|| format!("cannot resume from {}", self.checkpoint.display()))?;
            tracing::info!("resuming after step {}", optimizer.steps);
        }
        let (steps, mut due) = (schedule.steps(learner.examples()), Instant::now() + (self.spacing)(Duration::ZERO));
        let examples = learner.examples();
        let batches = (0..schedule.epochs).flat_map(|epoch| schedule.batches(epoch, examples));
        for (step, batch) in batches.enumerate().skip(optimizer.steps) {
            let (loss, gradients) = gradients(learner, &batch, schedule.seed ^ (step as u64) << 32)?;
            ensure!(loss.is_finite(), "the loss is not finite at step {}; lower --learning-rate", step + 1);
            optimizer.step(&gradients, schedule.rate(step, steps))?;
            after(learner, step + 1, loss)?;
            let now = Instant::now();
            if now >= due {
                optimizer.save(self.checkpoint)?;
                due = now + (self.spacing)(now.elapsed());
            }
        }
        Ok(())
    }
}
