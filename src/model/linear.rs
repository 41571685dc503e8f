//! Linear layers.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::ops::{Packed, RowOp};
use super::weights::{self, Weights};
use crate::config::Quant;

/// One or more of a checkpoint's linear modules that read the same input, fused into one product.
#[derive(Clone)]
pub struct Linear {
    pub weight: Packed,
    bias: Option<Tensor>,
}

impl Linear {
    /// Loads `modules`, given as names and output widths. A module has a bias if the checkpoint holds one.
    pub fn load(weights: &Weights, modules: &[(String, usize)], inputs: usize, quant: Quant) -> Result<Self> {
        let stored = modules.iter().map(|(name, outputs)| weights.get(&format!("{name}.weight"), &[*outputs, inputs]));
        let weight = Packed::new(weights::pack(&stored.collect::<Result<Vec<_>>>()?, quant)?);
        let has_bias = |name: &str| weights.contains(&format!("{name}.bias"));
        if !modules.iter().any(|(name, _)| has_bias(name)) {
            return Ok(Self { weight, bias: None });
        }
        let biases = modules.iter().map(|(name, outputs)| match has_bias(name) {
            true => weights.get(&format!("{name}.bias"), &[*outputs])?.to_tensor(),
            false => Ok(Tensor::zeros(*outputs, DType::F32, &Device::Cpu)?),
        });
        Ok(Self { weight, bias: Some(Tensor::cat(&biases.collect::<Result<Vec<_>>>()?, 0)?) })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let product = self.weight.apply(x)?;
        Ok(self.bias.iter().try_fold(product, |product, bias| product.broadcast_add(bias))?)
    }

    pub fn has_bias(&self) -> bool {
        self.bias.is_some()
    }
}
