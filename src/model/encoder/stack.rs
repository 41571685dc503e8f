//! The layers that RoBERTa, ModernBERT and both halves of BART are made of, over a flat batch with no padding.

use anyhow::Result;
use candle_core::Tensor;

use super::Loader;
use crate::kernels::attention::{Heads, Reach};
use crate::model::linear::Linear;
use crate::model::ops::{self, Activation, Norm, Rotate, RowOp, SelfAttention};
use crate::model::rope::Rope;

/// A residual branch's norm. RoBERTa and BART normalise after the sum, and ModernBERT before the branch.
pub enum Residual {
    After(Norm),
    Before(Option<Norm>),
}

impl Residual {
    pub fn enter(&self, hidden: &Tensor) -> candle_core::Result<Tensor> {
        if let Self::Before(Some(norm)) = self { norm.apply(hidden) } else { Ok(hidden.clone()) }
    }

    pub fn leave(&self, hidden: &Tensor, branch: Tensor) -> candle_core::Result<Tensor> {
        if let Self::After(norm) = self { norm.apply(&(hidden + branch)?) } else { hidden + branch }
    }
}

pub struct Layer {
    pub attention: Residual,
    pub query_key_value: Linear,
    pub attention_out: Linear,
    /// Which of the stack's ropes it uses.
    pub rope: Option<usize>,
    pub reach: Reach,
    pub mlp: Residual,
    pub up: Linear,
    pub activation: Activation,
    pub down: Linear,
}

/// The modules of a layer that normalises after each sum: query, key, value, out, norm, up, down and norm.
pub type LayerNames = [&'static str; 8];

impl Layer {
    pub fn normalizing_after(loader: Loader, prefix: &str, names: LayerNames, inner: usize) -> Result<Self> {
        let [query, key, value, out, attention_norm, up, down, mlp_norm] = names.map(|name| format!("{prefix}.{name}"));
        let hidden = loader.hidden;
        Ok(Self {
            attention: Residual::After(loader.norm(&attention_norm)?),
            query_key_value: loader.linear(&[query, key, value], hidden, hidden)?,
            attention_out: loader.linear(&[out], hidden, hidden)?,
            rope: None,
            reach: Reach::EVERYWHERE,
            mlp: Residual::After(loader.norm(&mlp_norm)?),
            up: loader.linear(&[up], inner, hidden)?,
            activation: Activation::Gelu,
            down: loader.linear(&[down], hidden, inner)?,
        })
    }

    pub fn before_attention(&self, hidden: &Tensor) -> candle_core::Result<Tensor> {
        self.query_key_value.apply(&self.attention.enter(hidden)?)
    }

    pub fn after_attention(&self, hidden: &Tensor, attended: &Tensor) -> candle_core::Result<Tensor> {
        self.attention.leave(hidden, self.attention_out.apply(attended)?)
    }

    pub fn feed_forward(&self, hidden: &Tensor) -> candle_core::Result<Tensor> {
        let inner = self.activation.apply(&self.up.apply(&self.mlp.enter(hidden)?)?)?;
        self.mlp.leave(hidden, self.down.apply(&inner)?)
    }
}

pub struct Embeddings {
    pub tokens: Linear,
    /// Learnt positions, and the row of the first.
    pub positions: Option<(Linear, usize)>,
    /// Every token is of the first type.
    pub types: Option<Linear>,
    pub norm: Norm,
}

impl Embeddings {
    pub fn of(&self, tokens: &[u32], positions: impl Iterator<Item = usize>) -> candle_core::Result<Tensor> {
        let mut sum = self.tokens.lookup(tokens)?;
        if let Some(types) = &self.types {
            sum = sum.broadcast_add(&types.lookup(&[0])?)?;
        }
        if let Some((table, first)) = &self.positions {
            sum = (sum + table.lookup(&positions.map(|at| (first + at) as u32).collect::<Vec<_>>())?)?;
        }
        self.norm.apply(&sum)
    }
}

pub struct Stack {
    pub heads: Heads,
    pub embeddings: Embeddings,
    pub ropes: Vec<Rope>,
    pub layers: Vec<Layer>,
}

impl Stack {
    /// The final states of the last `wanted` tokens of each `(sequence, wanted)`, in order.
    pub fn states(&self, sequences: &[(&[u32], usize)]) -> Result<Tensor> {
        let tokens: Vec<u32> = sequences.iter().flat_map(|(ids, _)| *ids).copied().collect();
        let (lengths, wanted): (Vec<_>, Vec<_>) = sequences.iter().map(|(ids, wanted)| (ids.len(), *wanted)).unzip();
        let positions = || lengths.iter().flat_map(|&length| 0..length);
        let mut hidden = self.embeddings.of(&tokens, positions())?;
        let turns = self.ropes.iter().map(|rope| rope.turns(positions(), hidden.device()));
        let (turns, attention) = (turns.collect::<Result<Vec<_>, _>>()?, SelfAttention::new(self.heads, &lengths)?);
        for (index, layer) in self.layers.iter().enumerate() {
            let mut fused = layer.before_attention(&hidden)?;
            if let Some(rope) = layer.rope {
                fused = Rotate { heads: self.heads, turns: turns[rope].clone() }.apply(&fused)?;
            }
            let is_last = index + 1 == self.layers.len();
            let attention = attention.with(layer.reach, if is_last { &wanted } else { &lengths });
            if is_last {
                hidden = ops::select_rows(&hidden, attention.query_rows())?;
            }
            hidden = layer.feed_forward(&layer.after_attention(&hidden, &attention.attend(&fused)?)?)?;
        }
        Ok(hidden)
    }
}
