//! A frozen linear layer on a GPU.

use std::sync::Arc;

use anyhow::Context;
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Result, Tensor};

use super::library::Product;
use crate::config::Quant;
use crate::model::Placement;
use crate::model::linear::Modules;
use crate::model::ops::RowOp;
use crate::model::weights::Weights;

#[derive(Clone)]
pub struct Linear {
    /// One for all the modules, unless they came quantized and so cannot be fused.
    products: Arc<[Product]>,
    bias: Option<Tensor>,
}

impl Linear {
    pub fn load(weights: &Weights, modules: &Modules, inputs: usize, placement: &Placement) -> anyhow::Result<Self> {
        let products = match weights.quantization().filter(|_| weights.is_quantized(&modules[0].0)) {
            Some(settings) => {
                let load = |(name, outputs): &(String, usize)| {
                    let tensors = weights.quantized_parts(name, &placement.device)?;
                    Product::prequantized(tensors, settings, (*outputs, inputs), placement).context(name.clone())
                };
                modules.iter().map(load).collect::<anyhow::Result<_>>()?
            }
            None => Arc::from([fused(weights, modules, inputs, placement)?]),
        };
        let bias = weights.biases(modules)?.map(|bias| Tensor::new(bias, &placement.device)?.to_dtype(placement.dtype));
        Ok(Self { products, bias: bias.transpose()? })
    }
}

fn fused(weights: &Weights, modules: &Modules, inputs: usize, placement: &Placement) -> anyhow::Result<Product> {
    // The quantized kernels read a row in steps of 256, and do not stop at its end.
    let format = match placement.quant {
        Quant::Q8 if inputs.is_multiple_of(256) => GgmlDType::Q8_0,
        Quant::Q4 if inputs.is_multiple_of(256) => GgmlDType::Q4_0,
        _ => return Ok(Product::plain(weights.fused(modules, inputs, placement)?)?),
    };
    let on_host = weights.fused(modules, inputs, &Placement::cpu(Quant::None))?;
    Ok(Product::quantized(QTensor::quantize_onto(&on_host, format, &placement.device)?)?)
}

impl RowOp for Linear {
    const NAME: &'static str = "gpu-linear";

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let product = Tensor::cat(&self.products.iter().map(|part| part.multiply(x)).collect::<Result<Vec<_>>>()?, 1)?;
        self.bias.as_ref().map_or(Ok(product.clone()), |bias| product.broadcast_add(bias))
    }

    fn backward(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let weight = Tensor::cat(&self.products.iter().map(Product::weight).collect::<Result<Vec<_>>>()?, 0)?;
        gradient.matmul(&weight.to_dtype(gradient.dtype())?)
    }
}
