//! Token classifiers of the RoBERTa, XLM-RoBERTa and ModernBERT families. Serving and training share them.

mod parameters;
pub(super) mod stack;

use std::cell::RefCell;

use anyhow::{Context, Result, bail, ensure};
use candle_core::Tensor;
pub(super) use parameters::Loader;
pub use parameters::Parameter;
use serde_json::Value;

use self::stack::{Embeddings, Layer, LayerNames, Residual, Stack};
use super::Placement;
use super::linear::Linear;
use super::ops::{Activation, Dense, Norm, RowOp};
use super::rope::Rope;
use super::weights::Weights;
use crate::kernels::attention::{Heads, Reach};

pub const LABELS: usize = 2;
const ROBERTA_LAYER: LayerNames = [
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Roberta,
    XlmRoberta,
    ModernBert,
}

impl Family {
    pub fn of(config: &Value) -> Result<Self> {
        match config["model_type"].as_str() {
            Some("roberta") => Ok(Self::Roberta),
            Some("xlm-roberta") => Ok(Self::XlmRoberta),
            Some("modernbert") => Ok(Self::ModernBert),
            _ => bail!(
                "`model_type` {} is not implemented; roberta, xlm-roberta and modernbert are",
                config["model_type"]
            ),
        }
    }

    /// What the names of the network's tensors start with, as against those of its heads.
    pub fn prefix(self) -> &'static str {
        if self == Self::ModernBert { "model." } else { "roberta." }
    }

    pub fn classifier_architecture(self) -> &'static str {
        match self {
            Self::Roberta => "RobertaForTokenClassification",
            Self::XlmRoberta => "XLMRobertaForTokenClassification",
            Self::ModernBert => "ModernBertForTokenClassification",
        }
    }
}

/// Which parts are loaded as variables.
#[derive(Clone, Copy, Debug)]
pub struct Training {
    pub frozen_embeddings: bool,
    /// From the bottom.
    pub frozen_layers: usize,
    /// Whether to load the masked language model's head too.
    pub fills_masks: bool,
}

pub struct Encoder {
    stack: Stack,
    context: usize,
    vocabulary: usize,
    /// ModernBERT's last norm, and the transform under both of its heads.
    neck: Option<(Norm, Transform)>,
    classifier: Linear,
    /// RoBERTa's transform, and the product with the token embeddings.
    mask_filler: Option<(Option<Transform>, Linear)>,
    pub parameters: Vec<Parameter>,
}

struct Transform(Linear, Norm);

impl Transform {
    fn apply(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.1.apply(&Activation::Gelu.apply(&self.0.apply(x)?)?)
    }
}

pub fn count(config: &Value, name: &str) -> Result<usize> {
    let count = config[name].as_u64().filter(|count| *count > 0);
    count.map(|count| count as usize).with_context(|| format!("config.json: `{name}` must be a number above 0"))
}

/// The most tokens in an input. RoBERTa counts positions from after its padding id.
pub fn context_of(config: &Value) -> Result<usize> {
    let padding = config["pad_token_id"].as_u64().unwrap_or(1) as usize;
    let skipped = if Family::of(config)? == Family::ModernBert { 0 } else { padding + 1 };
    Ok(count(config, "max_position_embeddings")?.saturating_sub(skipped))
}

pub(super) fn equal_heads(hidden: usize, heads: usize) -> Result<Heads> {
    let heads = Heads { queries: heads, key_values: heads, size: hidden / heads };
    ensure!(heads.is_supported(), "a head size of {} is not implemented", heads.size);
    Ok(heads)
}

/// Refuses a config in which one of these settings has another value.
pub(super) fn require_settings(config: &Value, implemented: &[(&str, &str)]) -> Result<()> {
    let other = implemented.iter().find(|(name, value)| !config[name].is_null() && config[name] != *value);
    other.map_or(Ok(()), |(name, _)| bail!("`{name}` {} is not implemented", config[name]))
}

fn modernbert_layer(loader: Loader, config: &Value, layer: usize) -> Result<Layer> {
    let (hidden, inner) = (loader.hidden, count(config, "intermediate_size")?);
    let name = |module: &str| format!("model.layers.{layer}.{module}");
    let is_global = match config["layer_types"][layer].as_str() {
        Some(kind) => kind == "full_attention",
        None => layer.is_multiple_of(count(config, "global_attn_every_n_layers")?),
    };
    let window = count(config, "local_attention")? / 2;
    Ok(Layer {
        attention: Residual::Before((layer > 0).then(|| loader.norm(&name("attn_norm"))).transpose()?),
        query_key_value: loader.linear(&[name("attn.Wqkv")], 3 * hidden, hidden)?,
        attention_out: loader.linear(&[name("attn.Wo")], hidden, hidden)?,
        rope: Some(is_global.into()),
        reach: if is_global { Reach::EVERYWHERE } else { Reach { back: window, ahead: window } },
        mlp: Residual::Before(Some(loader.norm(&name("mlp_norm"))?)),
        up: loader.linear(&[name("mlp.Wi")], 2 * inner, hidden)?,
        activation: Activation::GeGlu,
        down: loader.linear(&[name("mlp.Wo")], hidden, inner)?,
    })
}

/// Those of local layers, and of global ones.
fn modernbert_ropes(config: &Value, head_size: usize) -> Result<Vec<Rope>> {
    let rope = |(kind, theta): (&str, &str)| {
        // transformers 5 moved the two thetas inside `rope_parameters`.
        let theta = serde_json::json!({"rope_theta": config[theta].as_f64().or(config["global_rope_theta"].as_f64())});
        Rope::from_settings(config["rope_parameters"].get(kind).unwrap_or(&theta), head_size)
    };
    [("sliding_attention", "local_rope_theta"), ("full_attention", "global_rope_theta")].into_iter().map(rope).collect()
}

impl Encoder {
    pub fn load(weights: &Weights, config: &Value, placement: &Placement, training: Option<Training>) -> Result<Self> {
        let is_modern = Family::of(config)? == Family::ModernBert;
        require_settings(
            config,
            &["hidden_act", "hidden_activation", "classifier_activation"].map(|name| (name, "gelu")),
        )?;
        require_settings(config, (!is_modern).then_some(("position_embedding_type", "absolute")).as_slice())?;
        super::config::refuse_settings(config, &["is_decoder", "quantization_config", "is_causal"])?;

        let (hidden, vocabulary) = (count(config, "hidden_size")?, count(config, "vocab_size")?);
        let (heads, positions) =
            (equal_heads(hidden, count(config, "num_attention_heads")?)?, count(config, "max_position_embeddings")?);
        let context = context_of(config)?;
        let epsilon = config[if is_modern { "norm_eps" } else { "layer_norm_eps" }].as_f64().unwrap_or(1e-5) as f32;
        let parameters = RefCell::default();
        let top = Loader { weights, placement, hidden, epsilon, trained: training.map(|_| &parameters) };
        let bottom = top.frozen_if(training.is_some_and(|training| training.frozen_embeddings));

        let table = if is_modern { "model.embeddings.tok_embeddings" } else { "roberta.embeddings.word_embeddings" };
        let mut embeddings = Embeddings {
            tokens: bottom.exact(table, vocabulary)?,
            positions: None,
            types: None,
            norm: bottom.norm(if is_modern { "model.embeddings.norm" } else { "roberta.embeddings.LayerNorm" })?,
        };
        if !is_modern {
            embeddings.positions =
                Some((bottom.exact("roberta.embeddings.position_embeddings", positions)?, positions - context));
            let types = count(config, "type_vocab_size")?;
            embeddings.types = Some(bottom.exact("roberta.embeddings.token_type_embeddings", types)?);
        }
        let layer = |layer: usize| {
            let loader = top.frozen_if(training.is_some_and(|training| layer < training.frozen_layers));
            let (prefix, inner) = (format!("roberta.encoder.layer.{layer}"), count(config, "intermediate_size")?);
            match is_modern {
                true => modernbert_layer(loader, config, layer),
                false => Layer::normalizing_after(loader, &prefix, ROBERTA_LAYER, inner),
            }
        };
        let transform = |dense: &str, norm: &str| anyhow::Ok(Transform(top.exact(dense, hidden)?, top.norm(norm)?));
        let neck = || anyhow::Ok((top.norm("model.final_norm")?, transform("head.dense", "head.norm")?));
        let mask_filler = || {
            let bias = bottom.vector(if is_modern { "decoder" } else { "lm_head" }, "bias", vocabulary)?;
            let product = match &embeddings.tokens {
                Linear::Dense(Dense { weight, .. }) => Linear::plain(weight.clone(), Some(bias)),
                _ => Linear::load_biased(
                    weights,
                    &[(table.into(), vocabulary)],
                    hidden,
                    placement,
                    Some(bias.to_vec1()?),
                )?,
            };
            anyhow::Ok(((!is_modern).then(|| transform("lm_head.dense", "lm_head.layer_norm")).transpose()?, product))
        };
        Ok(Self {
            mask_filler: training.is_some_and(|training| training.fills_masks).then(mask_filler).transpose()?,
            stack: Stack {
                heads,
                embeddings,
                ropes: if is_modern { modernbert_ropes(config, heads.size)? } else { Vec::new() },
                layers: (0..count(config, "num_hidden_layers")?).map(layer).collect::<Result<_>>()?,
            },
            context,
            vocabulary,
            neck: is_modern.then(neck).transpose()?,
            classifier: top.exact("classifier", LABELS)?,
            parameters: parameters.take(),
        })
    }

    pub fn context(&self) -> usize {
        self.context
    }

    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// What the heads read, for the last `wanted` tokens of each `(sequence, wanted)`.
    pub fn states(&self, sequences: &[(&[u32], usize)]) -> Result<Tensor> {
        let states = self.stack.states(sequences)?;
        Ok(self.neck.as_ref().map_or(Ok(states.clone()), |(norm, neck)| neck.apply(&norm.apply(&states)?))?)
    }

    pub fn label_logits(&self, states: &Tensor) -> Result<Tensor> {
        Ok(self.classifier.apply(states)?)
    }

    pub fn token_logits(&self, states: &Tensor) -> Result<Tensor> {
        let (transform, product) = self.mask_filler.as_ref().context("the masked language model is not loaded")?;
        Ok(product.apply(&transform.as_ref().map_or(Ok(states.clone()), |transform| transform.apply(states))?)?)
    }

    /// The label logits of the last `wanted` tokens of each `(sequence, wanted)`, in order.
    pub fn classify(&self, sequences: &[(&[u32], usize)]) -> Result<Vec<Vec<f32>>> {
        Ok(self.label_logits(&self.states(sequences)?)?.to_vec2()?)
    }
}
