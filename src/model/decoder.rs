//! The decoder of the Llama, Mistral, Qwen and Baichuan families, over a flat `[tokens, hidden]` batch.
//!
//! A layer comes in two halves, and its caller puts attention between them.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use super::Placement;
use super::adapter::Adapter;
use super::config::{DecoderConfig, Outline};
use super::linear::Linear;
use super::ops::{self, Activation, Norm, Rotate, RowOp};
use super::rope::Turns;
use super::weights::Weights;

/// One of the decoder's matrices. Those inside a layer carry its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Site {
    Embedding,
    QueryKeyValue(usize),
    AttentionOut(usize),
    GateUp(usize),
    Down(usize),
    Head,
}

impl Site {
    pub fn of_layer(layer: usize) -> [Self; 4] {
        [Self::QueryKeyValue(layer), Self::AttentionOut(layer), Self::GateUp(layer), Self::Down(layer)]
    }

    pub fn all(config: &DecoderConfig) -> impl Iterator<Item = Self> + use<> {
        [Self::Embedding].into_iter().chain((0..config.layers()).flat_map(Self::of_layer)).chain([Self::Head])
    }

    /// The names and output widths of the checkpoint's modules that are fused here, and their input width.
    pub fn modules(self, config: &DecoderConfig) -> (Vec<(String, usize)>, usize) {
        let DecoderConfig { hidden, intermediate, outline: Outline { vocabulary, .. }, heads, .. } = *config;
        let (queries, keys) = (heads.queries * heads.size, heads.key_values * heads.size);
        let named = |layer: usize, parent: &str, modules: &[(&str, usize)]| {
            modules.iter().map(|(name, width)| (format!("model.layers.{layer}.{parent}.{name}_proj"), *width)).collect()
        };
        match self {
            Self::Embedding => (vec![("model.embed_tokens".into(), vocabulary)], hidden),
            Self::QueryKeyValue(layer) if config.packs_attention => {
                (vec![(format!("model.layers.{layer}.self_attn.W_pack"), queries + 2 * keys)], hidden)
            }
            Self::QueryKeyValue(layer) => {
                (named(layer, "self_attn", &[("q", queries), ("k", keys), ("v", keys)]), hidden)
            }
            Self::AttentionOut(layer) => (named(layer, "self_attn", &[("o", hidden)]), queries),
            Self::GateUp(layer) => (named(layer, "mlp", &[("gate", intermediate), ("up", intermediate)]), hidden),
            Self::Down(layer) => (named(layer, "mlp", &[("down", hidden)]), intermediate),
            Self::Head => (vec![("lm_head".into(), vocabulary)], hidden),
        }
    }
}

/// A weak adapter, and the first row of the batch that it applies to. Weak rows come last.
pub type WeakRows<'a> = Option<(&'a Adapter, usize)>;

struct LayerNorms {
    attention: Norm,
    mlp: Norm,
    queries_and_keys: Option<[Norm; 2]>,
}

pub struct Decoder {
    pub config: DecoderConfig,
    pub placement: Placement,
    matrices: HashMap<Site, Linear>,
    norms: Vec<LayerNorms>,
    final_norm: Norm,
    /// Applies to every row.
    adapter: Option<Adapter>,
}

impl Decoder {
    pub fn load(
        weights: &Weights,
        config: DecoderConfig,
        placement: Placement,
        adapter: Option<Adapter>,
    ) -> Result<Self> {
        let mut matrices = HashMap::new();
        for site in Site::all(&config) {
            let (modules, inputs) = site.modules(&config);
            let linear = match site {
                Site::Head if config.tied_head => Linear::clone(&matrices[&Site::Embedding]),
                Site::Embedding | Site::Head => Linear::load_table(weights, &modules, inputs, &placement)?,
                _ => Linear::load(weights, &modules, inputs, &placement)?,
            };
            matrices.insert(site, linear);
        }
        let norm = |name: &str, width: usize| -> Result<Norm> {
            let weight = weights.get(&format!("model.{name}.weight"), &[width])?.to_tensor()?;
            Ok(Norm {
                weight: weight.to_device(&placement.device)?,
                bias: None,
                epsilon: config.norm_epsilon,
                centered: false,
            })
        };
        let norms_of = |layer: usize| {
            let head_norm = |name: &str| norm(&format!("layers.{layer}.self_attn.{name}"), config.heads.size);
            Ok(LayerNorms {
                attention: norm(&format!("layers.{layer}.input_layernorm"), config.hidden)?,
                mlp: norm(&format!("layers.{layer}.post_attention_layernorm"), config.hidden)?,
                queries_and_keys: match config.normalizes_heads {
                    true => Some([head_norm("q_norm")?, head_norm("k_norm")?]),
                    false => None,
                },
            })
        };
        let norms = (0..config.layers()).map(norms_of).collect::<Result<_>>()?;
        Ok(Self { final_norm: norm("norm", config.hidden)?, config, placement, matrices, norms, adapter })
    }

    pub fn turns(&self, positions: impl Iterator<Item = usize>) -> Result<Turns> {
        Ok(self.config.rope.turns(positions, &self.placement.device)?)
    }

    pub fn embed(&self, tokens: &[u32], weak: WeakRows) -> Result<Tensor> {
        let embedded = self.matrices[&Site::Embedding].lookup(tokens)?;
        self.adapt(Site::Embedding, embedded, weak, |down, rows| down.lookup(&tokens[rows]))
    }

    /// A layer's rotated queries and keys, and its values, side by side.
    pub fn before_attention(&self, layer: usize, hidden: &Tensor, turns: &Turns, weak: WeakRows) -> Result<Tensor> {
        let (norms, heads) = (&self.norms[layer], self.config.heads);
        let mut fused = self.project(Site::QueryKeyValue(layer), &norms.attention.apply(hidden)?, weak)?;
        if let Some([query_norm, key_norm]) = &norms.queries_and_keys {
            let [queries, keys, values] = ops::split_heads(&fused, heads)?;
            let by_head = |norm: &Norm, x: Tensor| norm.apply(&x.reshape(((), heads.size))?)?.reshape(x.shape());
            fused = Tensor::cat(&[by_head(query_norm, queries)?, by_head(key_norm, keys)?, values.contiguous()?], 1)?;
        }
        Ok(Rotate { heads, turns: turns.clone() }.apply(&fused)?)
    }

    /// A layer's output, from its input and what attention gathered.
    pub fn after_attention(&self, layer: usize, hidden: &Tensor, attended: &Tensor, weak: WeakRows) -> Result<Tensor> {
        let hidden = self.project_onto(hidden, Site::AttentionOut(layer), attended, weak)?;
        let gated = self.project(Site::GateUp(layer), &self.norms[layer].mlp.apply(&hidden)?, weak)?;
        self.project_onto(&hidden, Site::Down(layer), &Activation::SwiGlu.apply(&gated)?, weak)
    }

    pub fn logits(&self, hidden: &Tensor, weak: WeakRows) -> Result<Tensor> {
        self.project(Site::Head, &self.final_norm.apply(hidden)?, weak)
    }

    /// Some logits of a single row, from only those rows of the head.
    pub fn logits_of(&self, hidden: &Tensor, weak: WeakRows, tokens: &[u32]) -> Result<Vec<f32>> {
        match &self.matrices[&Site::Head] {
            Linear::Packed(head) if !self.adapters(weak).any(|(adapter, _)| adapter.update(Site::Head).is_some()) => {
                Ok(ops::with_values(&self.final_norm.apply(hidden)?, |x| head.matrix().multiply_sparse(x, tokens))?)
            }
            _ => {
                let logits = self.logits(hidden, weak)?.squeeze(0)?;
                Ok(ops::select_rows(&logits, tokens.iter().map(|&token| token as usize))?.to_vec1()?)
            }
        }
    }

    fn project(&self, site: Site, x: &Tensor, weak: WeakRows) -> Result<Tensor> {
        self.adapt_product(site, self.matrices[&site].apply(x)?, x, weak)
    }

    fn project_onto(&self, residual: &Tensor, site: Site, x: &Tensor, weak: WeakRows) -> Result<Tensor> {
        self.adapt_product(site, self.matrices[&site].add_to(residual, x)?, x, weak)
    }

    fn adapt_product(&self, site: Site, y: Tensor, x: &Tensor, weak: WeakRows) -> Result<Tensor> {
        self.adapt(site, y, weak, |down, rows| down.apply(&x.narrow(0, rows.start, rows.len())?))
    }

    fn adapters<'a>(&'a self, weak: WeakRows<'a>) -> impl Iterator<Item = (&'a Adapter, usize)> {
        self.adapter.iter().map(|adapter| (adapter, 0)).chain(weak)
    }

    /// Adds each adapter's update to its rows of `y`. `reduce` takes those rows through the `down` factor.
    fn adapt(
        &self,
        site: Site,
        mut y: Tensor,
        weak: WeakRows,
        reduce: impl Fn(&Linear, Range<usize>) -> candle_core::Result<Tensor>,
    ) -> Result<Tensor> {
        let rows = y.dim(0)?;
        for (adapter, first) in self.adapters(weak).filter(|(_, first)| *first < rows) {
            if let Some([down, up]) = adapter.update(site) {
                y = up.add_to(&y, &reduce(down, first..rows)?)?;
            }
        }
        Ok(y)
    }
}
