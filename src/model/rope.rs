//! Rotary position embeddings.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{Device, Tensor};
use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Rope {
    frequencies: Vec<f32>,
}

/// For each row of a batch, the cosines and then the sines of its position's angles.
#[derive(Clone)]
pub struct Turns(pub(super) Tensor);

impl Turns {
    pub(super) fn reversed(&self) -> candle_core::Result<Self> {
        let halves = self.0.chunk(2, 1)?;
        Ok(Self(Tensor::cat(&[&halves[0], &halves[1].neg()?], 1)?.contiguous()?))
    }
}

impl Rope {
    pub fn new(theta: f32, head_size: usize) -> Self {
        let frequency = |pair| theta.powf((2 * pair) as f32 / head_size as f32).recip();
        Self { frequencies: (0..head_size / 2).map(frequency).collect() }
    }

    pub fn from_settings(settings: &Value, head_size: usize) -> Result<Self> {
        let number = |name: &str| {
            let value = settings[name].as_f64().filter(|value| *value > 0.0);
            value.map(|value| value as f32).with_context(|| format!("`{name}` must be a number above 0"))
        };
        let rotated = settings["partial_rotary_factor"].as_f64();
        ensure!(rotated.is_none_or(|share| share == 1.0), "`partial_rotary_factor` is not implemented");
        let mut rope = Self::new(number("rope_theta")?, head_size);
        match settings["rope_type"].as_str().or(settings["type"].as_str()).unwrap_or("default") {
            "default" => {}
            "linear" => {
                let factor = number("factor")?;
                rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            }
            "llama3" => {
                let (factor, trained) = (number("factor")?, number("original_max_position_embeddings")?);
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                for frequency in &mut rope.frequencies {
                    // Waves that turned often in training are kept, and those that hardly turned are stretched.
                    let kept = ((trained * *frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    *frequency *= kept + (1.0 - kept) / factor;
                }
            }
            // How GGUF holds Llama 3's scaling.
            "divided" => {
                let divisors: Vec<f32> = serde_json::from_value(settings["divisors"].clone())?;
                ensure!(divisors.len() == head_size / 2, "there must be a divisor for each frequency");
                rope.frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
            }
            other => bail!("`rope_type` \"{other}\" is not implemented; default, linear and llama3 are"),
        }
        Ok(rope)
    }

    pub fn turns(&self, positions: impl Iterator<Item = usize>, device: &Device) -> candle_core::Result<Turns> {
        let mut turns = Vec::new();
        for position in positions {
            let angles = self.frequencies.iter().map(|frequency| position as f32 * frequency);
            turns.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
        }
        Tensor::from_vec(turns, ((), 2 * self.frequencies.len()), device).map(Turns)
    }
}
