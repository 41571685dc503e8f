//! AdamW with state that can be saved, which candle's keeps to itself.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor, Var};

use crate::files::write_atomically;
use crate::kernels::adam::AdamStep;
use crate::model::ops::{with_values, with_values_mut};

/// PyTorch's defaults.
const DECAYS: [f64; 2] = [0.9, 0.999];
const EPSILON: f32 = 1e-8;
const WEIGHT_DECAY: f64 = 0.01;
const MAX_GRADIENT_NORM: f64 = 1.0;

pub struct AdamW {
    /// Each parameter, with the running means of its gradient and of its square.
    state: Vec<[Var; 3]>,
    pub steps: usize,
}

impl AdamW {
    pub fn new(parameters: Vec<Var>) -> Result<Self> {
        let state = |parameter: Var| {
            let zeros = || Var::from_tensor(&parameter.zeros_like()?);
            anyhow::Ok([parameter.clone(), zeros()?, zeros()?])
        };
        Ok(Self { state: parameters.into_iter().map(state).collect::<Result<_>>()?, steps: 0 })
    }

    pub fn step(&mut self, gradients: &[Tensor], rate: f64) -> Result<()> {
        self.steps += 1;
        let squares = gradients.iter().map(|gradient| gradient.sqr()?.sum_all()).collect::<Result<Vec<_>, _>>()?;
        let norm = f64::from(Tensor::stack(&squares, 0)?.sum_all()?.to_scalar::<f32>()?).sqrt();
        anyhow::ensure!(norm.is_finite(), "the gradient is not finite at step {}; lower --learning-rate", self.steps);
        let [mean_share, square_share] = DECAYS.map(|decay| 1.0 - decay.powi(self.steps as i32));
        let step = AdamStep {
            clip: (MAX_GRADIENT_NORM / norm).min(1.0) as f32,
            mean_decay: DECAYS[0] as f32,
            square_decay: DECAYS[1] as f32,
            rate: (rate / mean_share) as f32,
            square_gain: square_share.recip() as f32,
            epsilon: EPSILON,
            kept: (1.0 - rate * WEIGHT_DECAY) as f32,
        };
        for ([parameter, mean, square], gradient) in self.state.iter().zip(gradients) {
            let gradient = &gradient.contiguous()?;
            if gradient.device().is_cuda() {
                step.on_gpu([parameter, mean, square], gradient)?;
                continue;
            }
            with_values_mut(parameter, |parameter| {
                with_values_mut(mean, |mean| {
                    with_values_mut(square, |square| {
                        with_values(gradient, |all| step.on_cpu([parameter, mean, square], all))
                    })
                })
            })?;
        }
        Ok(())
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let variables = self
            .state
            .iter()
            .flatten()
            .enumerate()
            .map(|(at, variable)| (at.to_string(), variable.as_tensor().clone()));
        let steps = ("steps".to_owned(), Tensor::new(self.steps as u32, &Device::Cpu)?);
        write_atomically(path, &safetensors::serialize(variables.chain([steps]), None)?)
    }

    pub fn restore(&mut self, path: &Path) -> Result<()> {
        let saved: HashMap<_, _> = candle_core::safetensors::load(path, &Device::Cpu)?;
        let get = |name: &str| saved.get(name).context("it is not a checkpoint of this run");
        for (at, variable) in self.state.iter().flatten().enumerate() {
            variable.set(&get(&at.to_string())?.to_device(variable.device())?)?;
        }
        self.steps = get("steps")?.to_scalar::<u32>()? as usize;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use candle_nn::Optimizer;

    #[test]
    fn steps_equal_those_of_candle_s_adamw() {
        let device = crate::model::Placement::for_tests(crate::config::Quant::None).device;
        let [ours, theirs] = [0; 2].map(|_| Var::new(&[0.3f32, -0.2], &device).unwrap());
        let mut optimizer = AdamW::new(vec![ours.clone()]).unwrap();
        let mut reference = candle_nn::AdamW::new_lr(vec![theirs.clone()], 0.05).unwrap();
        for _ in 0..10 {
            optimizer.step(&[(ours.as_tensor() * 2.0).unwrap()], 0.05).unwrap();
            reference.backward_step(&theirs.sqr().unwrap().sum_all().unwrap()).unwrap();
        }
        let [ours, theirs] = [ours, theirs].map(|variable| variable.to_vec1::<f32>().unwrap());
        assert!(ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() < 1e-5));
    }
}
