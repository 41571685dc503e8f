//! LoRA adapters. They are never merged, so one copy of the weights serves both streams.

pub mod peft;

use std::collections::HashMap;

use anyhow::Result;
use candle_core::Tensor;

use super::Placement;
use super::config::DecoderConfig;
use super::decoder::Site;
use super::linear::Linear;

/// One module's update: `scale · up · down`.
#[derive(Clone)]
pub struct Factors {
    /// `[rank, inputs]`; for the embedding, `[vocabulary, rank]`.
    pub down: Tensor,
    /// `[outputs, rank]`.
    pub up: Tensor,
    pub scale: f64,
}

pub type FactorsByModule = HashMap<String, Factors>;

pub struct Adapter {
    /// For each site, its modules' `down` factors stacked, and their `up` factors along a diagonal.
    updates: HashMap<Site, [Linear; 2]>,
    first_layer: usize,
}

impl Adapter {
    pub fn new(config: &DecoderConfig, factors: &FactorsByModule, placement: &Placement) -> Result<Self> {
        Self::fuse(config, factors, |factor| Linear::frozen(&factor, placement))
    }

    /// An adapter that passes gradients back to `factors`, which are on the placement's device.
    pub fn trainable(config: &DecoderConfig, factors: &FactorsByModule, placement: &Placement) -> Result<Self> {
        Self::fuse(config, factors, |factor| Ok(Linear::plain(factor.to_dtype(placement.dtype)?, None)))
    }

    /// Fuses the factors as the decoder fuses the modules.
    fn fuse(
        config: &DecoderConfig,
        factors: &FactorsByModule,
        hold: impl Fn(Tensor) -> Result<Linear>,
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
                updates.insert(
                    site,
                    [hold(Tensor::cat(&downs, 0)?.contiguous()?)?, hold(Tensor::cat(&ups, 1)?.contiguous()?)?],
                );
            }
        }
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

    /// The two factors of a site's update, `down` first.
    pub(super) fn update(&self, site: Site) -> Option<&[Linear; 2]> {
        self.updates.get(&site)
    }
}
