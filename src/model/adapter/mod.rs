//! LoRA adapters. They are never merged, so one copy of the weights serves both streams.

pub mod peft;

use std::collections::HashMap;

use anyhow::{Result, ensure};
use candle_core::Tensor;

use super::config::DecoderConfig;
use super::decoder::Site;
use super::ops::{self, Packed, RowOp};
use crate::kernels::{Format, Matrix};

/// One module's update: `scale · up · down`.
#[derive(Clone)]
pub struct Factors {
    /// `[rank, inputs]`; for the embedding, `[vocabulary, rank]`.
    pub down: Tensor,
    /// `[outputs, rank]`.
    pub up: Tensor,
    pub scale: f64,
}

enum Factor {
    Frozen(Packed),
    /// Still joined to the variables that it was built from.
    Trainable(Tensor),
}

impl Factor {
    fn apply(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        match self {
            Self::Frozen(packed) => packed.apply(x),
            Self::Trainable(factor) => x.matmul(&factor.t()?),
        }
    }
}

pub struct Adapter {
    /// For each site, its modules' `down` factors stacked, and their `up` factors along a diagonal.
    updates: HashMap<Site, [Factor; 2]>,
    first_layer: usize,
}

impl Adapter {
    /// `factors` are keyed by module name.
    pub fn new(config: &DecoderConfig, factors: &HashMap<String, Factors>) -> Result<Self> {
        Self::fuse(config, factors, |factor| pack(&factor).map(Factor::Frozen))
    }

    /// An adapter that passes gradients back to `factors`.
    pub fn trainable(config: &DecoderConfig, factors: &HashMap<String, Factors>) -> Result<Self> {
        Self::fuse(config, factors, |factor| Ok(Factor::Trainable(factor)))
    }

    /// Fuses the factors as the decoder fuses the modules.
    fn fuse(
        config: &DecoderConfig,
        factors: &HashMap<String, Factors>,
        hold: fn(Tensor) -> Result<Factor>,
    ) -> Result<Self> {
        let mut updates = HashMap::new();
        for site in Site::all(config) {
            let modules = site.modules(config).0;
            let (mut downs, mut ups, mut before) = (Vec::new(), Vec::new(), 0);
            let width: usize = modules.iter().map(|(_, outputs)| outputs).sum();
            for (name, outputs) in &modules {
                if let Some(Factors { down, up, scale }) = factors.get(name) {
                    downs.push(down.clone());
                    ups.push((up * *scale)?.pad_with_zeros(0, before, width - before - outputs)?);
                }
                before += outputs;
            }
            if !downs.is_empty() {
                updates.insert(site, [hold(Tensor::cat(&downs, 0)?)?, hold(Tensor::cat(&ups, 1)?)?]);
            }
        }
        ensure!(!updates.is_empty(), "it holds no LoRA weights");
        let changes = |layer: &usize| Site::of_layer(*layer).iter().any(|site| updates.contains_key(site));
        let first_layer = match updates.contains_key(&Site::Embedding) {
            true => 0,
            false => (0..config.layers()).find(changes).unwrap_or(config.layers() - 1),
        };
        Ok(Self { updates, first_layer })
    }

    /// The layers below this one are the same with and without the adapter.
    pub fn first_layer(&self) -> usize {
        self.first_layer
    }

    pub(super) fn changes(&self, site: Site) -> bool {
        self.updates.contains_key(&site)
    }

    pub(super) fn delta(&self, site: Site, x: &Tensor) -> Result<Option<Tensor>> {
        Ok(self.updates.get(&site).map(|[down, up]| up.apply(&down.apply(x)?)).transpose()?)
    }

    pub(super) fn embedding_delta(&self, tokens: &[u32]) -> Result<Option<Tensor>> {
        let Some([Factor::Frozen(down), up]) = self.updates.get(&Site::Embedding) else { return Ok(None) };
        Ok(Some(up.apply(&down.lookup(tokens)?)?))
    }
}

fn pack(factor: &Tensor) -> Result<Packed> {
    let (outputs, inputs) = factor.dims2()?;
    let matrix = ops::with_values(&factor.contiguous()?, |values| {
        Matrix::pack(Format::F32, (outputs, inputs), |row, out| out.copy_from_slice(&values[row * inputs..][..inputs]))
    });
    Ok(Packed::new(matrix??))
}
