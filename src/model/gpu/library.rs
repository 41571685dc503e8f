//! The calls into mistral.rs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use candle_core::quantized::QTensor;
use candle_core::{Result, Tensor, bail};
use mistralrs_quant::{GgufMatMul, QuantMethod, QuantMethodConfig, ShardedSafeTensors};
use serde_json::Value;

use crate::model::Placement;

#[derive(Clone)]
pub struct Product(Arc<dyn QuantMethod>);

impl Product {
    pub fn quantized(weight: QTensor) -> Result<Self> {
        Ok(Self(Arc::new(GgufMatMul::new(QuantMethodConfig::Gguf { q_weight: Arc::new(weight), b: None })?)))
    }

    /// A module of a GPTQ, AWQ or FP8 checkpoint, from its tensors and the `quantization_config`.
    pub fn prequantized(
        tensors: HashMap<String, Tensor>,
        settings: &Value,
        (outputs, inputs): (usize, usize),
        placement: &Placement,
    ) -> Result<Self> {
        let settings = serde_json::from_value(settings.clone()).map_err(candle_core::Error::wrap)?;
        let tensors = ShardedSafeTensors::wrap(Box::new(tensors), placement.dtype, placement.device.clone());
        let product = mistralrs_quant::linear_no_bias(inputs, outputs, &Some(settings), tensors)?;
        // It answers a missing tensor with a layer that does nothing.
        if product.name() == "dummy" {
            bail!("it lacks a tensor that its quantization needs");
        }
        Ok(Self(product))
    }

    pub fn multiply(&self, x: &Tensor) -> Result<Tensor> {
        // Marlin counts its rows over two dimensions. The others must not get three, or they share one stream's handle.
        if self.0.name() == "gptq" {
            self.0.forward_autocast(&x.unsqueeze(0)?)?.squeeze(0)
        } else {
            self.0.forward_autocast(x)
        }
    }

    pub fn weight(&self) -> Result<Tensor> {
        self.0.dequantize_w()
    }
}

pub fn write_pages([keys, values]: [&Tensor; 2], pages: &[Tensor; 2], slots: &Tensor) -> Result<()> {
    mistralrs_paged_attn::reshape_and_cache(keys, values, None, None, &pages[0], &pages[1], slots)
}

pub fn attend_to_pages(
    queries: &Tensor,
    [keys, values]: &[Tensor; 2],
    [tables, lengths]: [&Tensor; 2],
    longest: usize,
) -> Result<Tensor> {
    const NO_SOFTCAP: f32 = 1.0;
    // Each launch first sets the kernel's shared memory, so two threads could undercut each other.
    static LAUNCHING: Mutex<()> = Mutex::new(());
    let _launching = LAUNCHING.lock();
    let scale = (queries.dim(2)? as f32).sqrt().recip();
    mistralrs_paged_attn::paged_attention(
        queries, None, None, keys, values, tables, lengths, None, longest, scale, NO_SOFTCAP, None,
    )
}
