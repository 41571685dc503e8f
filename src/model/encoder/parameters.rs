//! Loads an encoder's tensors, either frozen or as variables to train.

use std::cell::RefCell;

use anyhow::Result;
use candle_core::{Device, Tensor, Var};

use crate::model::Placement;
use crate::model::linear::{Linear, Modules};
use crate::model::ops::Norm;
use crate::model::weights::Weights;

/// A variable, and the names and row counts of the checkpoint's tensors that are fused in it.
pub struct Parameter {
    pub variable: Var,
    parts: Vec<(String, usize)>,
}

impl Parameter {
    /// Cuts the variable, or a tensor of its shape, into the checkpoint's tensors.
    pub fn split(&self, fused: &Tensor) -> Result<Vec<(String, Tensor)>> {
        let (fused, mut end) = (fused.detach().to_device(&Device::Cpu)?, 0);
        let part = |(name, rows): &(String, usize)| {
            end += rows;
            Ok((name.clone(), fused.narrow(0, end - rows, *rows)?))
        };
        self.parts.iter().map(part).collect()
    }
}

#[derive(Clone, Copy)]
pub struct Loader<'a> {
    pub weights: &'a Weights,
    pub placement: &'a Placement,
    pub hidden: usize,
    pub epsilon: f32,
    /// Collects what is loaded as variables. With none, it is frozen.
    pub trained: Option<&'a RefCell<Vec<Parameter>>>,
}

impl Loader<'_> {
    pub fn frozen_if(self, is_frozen: bool) -> Self {
        Self { trained: self.trained.filter(|_| !is_frozen), ..self }
    }

    fn keep(&self, values: Tensor, modules: &Modules, suffix: &str) -> Result<Tensor> {
        let values = values.to_device(&self.placement.device)?;
        let Some(trained) = self.trained else { return Ok(values) };
        let parts = modules.iter().map(|(name, rows)| (format!("{name}.{suffix}"), *rows)).collect();
        let variable = Var::from_tensor(&values)?;
        trained.borrow_mut().push(Parameter { variable: variable.clone(), parts });
        Ok(variable.into_inner())
    }

    pub fn vector(&self, module: &str, suffix: &str, len: usize) -> Result<Tensor> {
        self.keep(
            self.weights.get(&format!("{module}.{suffix}"), &[len])?.to_tensor()?,
            &[(module.into(), len)],
            suffix,
        )
    }

    fn dense(&self, modules: &Modules, inputs: usize) -> Result<Linear> {
        let weight = self.keep(self.weights.fused(modules, inputs, self.placement)?, modules, "weight")?;
        let bias =
            self.weights.biases(modules)?.map(|bias| self.keep(Tensor::new(bias, &Device::Cpu)?, modules, "bias"));
        Ok(Linear::plain(weight, bias.transpose()?))
    }

    pub fn linear(&self, names: &[String], outputs: usize, inputs: usize) -> Result<Linear> {
        let modules: Vec<_> = names.iter().map(|name| (name.clone(), outputs)).collect();
        match self.trained {
            Some(_) => self.dense(&modules, inputs),
            None => Linear::load(self.weights, &modules, inputs, self.placement),
        }
    }

    /// A table, or a matrix that is too small to gain from quantization.
    pub fn exact(&self, name: &str, outputs: usize) -> Result<Linear> {
        let modules = [(name.to_owned(), outputs)];
        match self.trained {
            Some(_) => self.dense(&modules, self.hidden),
            None => Linear::load_table(self.weights, &modules, self.hidden, &self.placement.exact()),
        }
    }

    pub fn norm(&self, name: &str) -> Result<Norm> {
        let bias = self.weights.contains(&format!("{name}.bias")).then(|| self.vector(name, "bias", self.hidden));
        let weight = self.vector(name, "weight", self.hidden)?;
        Ok(Norm { weight, bias: bias.transpose()?, epsilon: self.epsilon, centered: true })
    }
}
