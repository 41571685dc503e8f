//! A quantized linear layer on a GPU.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, ensure};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Result, Tensor};
use serde_json::Value;

use super::library::Product;
use crate::config::Quant;
use crate::model::Placement;
use crate::model::linear::Modules;
use crate::model::ops::RowOp;
use crate::model::weights::Weights;

#[derive(Clone)]
pub struct Linear {
    pub products: Products,
    pub bias: Option<Tensor>,
}

/// One for all the modules, unless they came quantized and so cannot be fused.
#[derive(Clone)]
pub struct Products(Arc<[Product]>);

impl Products {
    /// None if the modules are not to be held quantized.
    pub fn load(
        weights: &Weights,
        modules: &Modules,
        inputs: usize,
        placement: &Placement,
    ) -> anyhow::Result<Option<Self>> {
        if let Some(settings) = weights.quantization().filter(|_| weights.is_quantized(&modules[0].0)) {
            let load = |(name, outputs): &(String, usize)| {
                let tensors = for_kernels(weights.quantized_parts(name, &placement.device)?, settings, inputs);
                let tensors = tensors.context(name.clone())?;
                Product::prequantized(tensors, settings, (*outputs, inputs), placement).context(name.clone())
            };
            return Ok(Some(Self(modules.iter().map(load).collect::<anyhow::Result<_>>()?)));
        }
        let format = match weights.quant(placement, inputs, false) {
            Quant::Q8 => GgmlDType::Q8_0,
            Quant::Q4 => GgmlDType::Q4_0,
            _ => return Ok(None),
        };
        let on_host = weights.fused(modules, inputs, &Placement::cpu(Quant::None))?;
        Ok(Some(Self([Product::quantized(QTensor::quantize_onto(&on_host, format, &placement.device)?)?].into())))
    }
}

/// Checks a quantized module's tensors, and puts them in the form that the kernels read.
fn for_kernels(
    mut tensors: HashMap<String, Tensor>,
    settings: &Value,
    inputs: usize,
) -> anyhow::Result<HashMap<String, Tensor>> {
    if let Some(group) = settings["group_size"].as_u64() {
        // The library would order the scales of so narrow a layer as if it had one group.
        ensure!(
            inputs > 8 * group as usize,
            "4-bit layers of {inputs} inputs are not implemented; use --quant q4 on the unquantized model"
        );
    } else {
        ensure!(tensors.contains_key("weight_scale_inv"), "it has no `weight_scale_inv`");
    }
    if let Some(zeros) = tensors.get_mut("qzeros").filter(|_| settings["quant_method"] == "awq") {
        let reordered = marlin_zero_points(&zeros.flatten_all()?.to_vec1()?);
        *zeros = Tensor::from_vec(reordered, zeros.shape(), zeros.device())?;
    }
    Ok(tensors)
}

/// AWQ packs a word's eight columns in the order below. Marlin packs so too, after transposing each 8 by 8 of them.
fn marlin_zero_points(words: &[i32]) -> Vec<i32> {
    const COLUMNS: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];
    let transposed = words.as_chunks::<8>().0.iter().flat_map(|square| {
        (0..8).map(move |column| {
            let place = COLUMNS.iter().position(|&held| held == column).expect("each column is there");
            COLUMNS.iter().rev().fold(0, |word, &row| word << 4 | square[row] >> (4 * place) & 15)
        })
    });
    transposed.collect()
}

impl RowOp for Linear {
    const NAME: &'static str = "quantized-matmul";

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let product =
            Tensor::cat(&self.products.0.iter().map(|part| part.multiply(x)).collect::<Result<Vec<_>>>()?, 1)?;
        self.bias.as_ref().map_or(Ok(product.clone()), |bias| product.broadcast_add(bias))
    }

    fn backward(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let weight = Tensor::cat(&self.products.0.iter().map(Product::weight).collect::<Result<Vec<_>>>()?, 0)?;
        gradient.matmul(&weight.to_dtype(gradient.dtype())?)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn zero_points_are_reordered_as_marlin_reads_them() {
        let awq = [-835518588, -318567178, 10944568, 2114385884, 820500859, -1767269067, 1560074015, -1242840277];
        let marlin = [-1245250684, -1184643214, 601823032, -369033565, 1031567631, 1458421774, -906961649, -1182903540];
        assert_eq!(super::marlin_zero_points(&awq), marlin);
    }
}
