//! The serving decoder, run under autograd.
//!
//! A batch is flat: the prefix that all examples share, once, then the rest of each example.

use std::ops::Range;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::examples::Example;
use super::spool::Spool;
use crate::kernels::attention::Reach;
use crate::model::adapter::Adapter;
use crate::model::decoder::Decoder;
use crate::model::{Placement, ops};

/// The spool's key for the shared prefix.
const PREFIX: usize = usize::MAX;

pub struct Network {
    pub decoder: Decoder,
    /// The layers below this one are frozen.
    first_trained: usize,
    prefix: Vec<u32>,
    /// What the frozen layers made of each example that has been seen.
    trunk: Spool,
}

pub struct Batch {
    tokens: Vec<u32>,
    /// The prefix, then each example: its key in the spool, and its rows.
    parts: Vec<(usize, Range<usize>)>,
    prefix: usize,
    /// The rows that predict answer tokens.
    outputs: Vec<usize>,
}

impl Network {
    pub fn new(decoder: Decoder, first_trained: usize, prefix: Vec<u32>, trunk: Spool) -> Self {
        Self { decoder, first_trained, prefix, trunk }
    }

    pub fn batch(&self, examples: &[(usize, Example)]) -> Batch {
        let prefix = self.prefix.len();
        let parts = (prefix > 0).then_some((PREFIX, 0..prefix)).into_iter().collect();
        let mut batch = Batch { tokens: self.prefix.clone(), parts, prefix, outputs: Vec::new() };
        for (key, example) in examples {
            let start = batch.tokens.len();
            // The last token is only predicted.
            batch.tokens.extend(&example.tokens[prefix..example.tokens.len() - 1]);
            batch.outputs.extend(start + example.first_output() - prefix..batch.tokens.len());
            batch.parts.push((*key, start..batch.tokens.len()));
        }
        batch
    }

    /// The input of the first trained layer. Each example's is computed once.
    pub fn trunk(&mut self, batch: &Batch) -> Result<Tensor> {
        let kept: Option<Vec<Vec<f32>>> =
            batch.parts.iter().map(|(key, _)| self.trunk.get(*key)).collect::<Result<_>>()?;
        if let Some(kept) = kept {
            let Placement { device, dtype, .. } = &self.decoder.placement;
            return Ok(ops::from_rows(kept.concat(), self.decoder.config.hidden)?
                .to_device(device)?
                .to_dtype(*dtype)?);
        }
        let hidden = self.layers(batch, self.decoder.embed(&batch.tokens, None)?, 0..self.first_trained, None)?;
        let on_host = hidden.to_dtype(DType::F32)?.to_device(&Device::Cpu)?;
        for (key, rows) in batch.parts.iter().filter(|_| self.first_trained > 0) {
            ops::with_values(&on_host.narrow(0, rows.start, rows.len())?, |values| self.trunk.put(*key, values))??;
        }
        Ok(hidden)
    }

    /// A row of logits for each answer token.
    pub fn logits(&self, batch: &Batch, trunk: &Tensor, adapter: Option<&Adapter>) -> Result<Tensor> {
        let hidden = self.layers(batch, trunk.clone(), self.first_trained..self.decoder.config.layers(), adapter)?;
        self.decoder.logits(&hidden, None)
    }

    fn layers(
        &self,
        batch: &Batch,
        mut hidden: Tensor,
        layers: Range<usize>,
        adapter: Option<&Adapter>,
    ) -> Result<Tensor> {
        let (config, adapted) = (&self.decoder.config, adapter.map(|adapter| (adapter, 0)));
        let turns =
            self.decoder.turns(batch.parts.iter().flat_map(|(_, rows)| (batch.earlier(rows)..).take(rows.len())))?;
        for layer in layers {
            let fused = self.decoder.before_attention(layer, &hidden, &turns, adapted)?;
            let attend = |(_, rows): &(usize, Range<usize>)| {
                let seen = ops::select_rows(&fused, (0..batch.earlier(rows)).chain(rows.clone()))?;
                Ok(ops::attend_within(&seen, rows.len(), config.heads, Reach::causal(config.windows[layer]))?)
            };
            let mut attended = Tensor::cat(&batch.parts.iter().map(attend).collect::<Result<Vec<_>>>()?, 0)?;
            if layer + 1 == config.layers() {
                let outputs = |all: &Tensor| ops::select_rows(all, batch.outputs.iter().copied());
                (hidden, attended) = (outputs(&hidden)?, outputs(&attended)?);
            }
            hidden = self.decoder.after_attention(layer, &hidden, &attended, adapted)?;
        }
        Ok(hidden)
    }
}

impl Batch {
    /// How many tokens precede a part in its sequence.
    fn earlier(&self, rows: &Range<usize>) -> usize {
        self.prefix.min(rows.start)
    }
}
