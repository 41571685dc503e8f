//! Stands where mistral.rs would in a build without the `cuda` feature. No GPU opens there, so none of it is reached.

use std::collections::HashMap;

use candle_core::quantized::QTensor;
use candle_core::{Error, Result, Tensor};
use serde_json::Value;

use crate::model::Placement;

#[derive(Clone)]
pub enum Product {}

impl Product {
    pub fn quantized(_: QTensor) -> Result<Self> {
        Err(Error::NotCompiledWithCudaSupport)
    }

    pub fn prequantized(_: HashMap<String, Tensor>, _: &Value, _: (usize, usize), _: &Placement) -> Result<Self> {
        Err(Error::NotCompiledWithCudaSupport)
    }

    pub fn multiply(&self, _: &Tensor) -> Result<Tensor> {
        match *self {}
    }

    pub fn weight(&self) -> Result<Tensor> {
        match *self {}
    }
}

pub fn write_pages(_: [&Tensor; 2], _: &[Tensor; 2], _: &Tensor) -> Result<()> {
    Err(Error::NotCompiledWithCudaSupport)
}

pub fn attend_to_pages(_: &Tensor, _: &[Tensor; 2], _: [&Tensor; 2], _: usize) -> Result<Tensor> {
    Err(Error::NotCompiledWithCudaSupport)
}
