//! Token classifiers of the RoBERTa, XLM-RoBERTa and ModernBERT families, over a flat batch with no padding.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::Tensor;
use serde_json::Value;

use super::linear::Linear;
use super::ops::{self, Activation, Norm, Rotate, RowOp};
use super::rope::Rope;
use super::weights::Weights;
use crate::config::Quant;
use crate::kernels::attention::{BLOCK_TOKENS, Heads, KvStore, Precision, Reach, Span};

pub struct Encoder {
    heads: Heads,
    context: usize,
    tokens: Linear,
    /// A vector for each position, where they are learnt.
    positions: Option<Tensor>,
    input_norm: Norm,
    layers: Vec<Layer>,
    /// RoBERTa normalises after each residual, and ModernBERT before each branch.
    normalizes_after: bool,
    activation: Activation,
    /// ModernBERT's last norm, and the dense layer and norm before its classifier.
    neck: Option<(Norm, Linear, Norm)>,
    classifier: Linear,
}

struct Layer {
    attention_norm: Option<Norm>,
    query_key_value: Linear,
    attention_out: Linear,
    rope: Option<Rope>,
    reach: Reach,
    mlp_norm: Norm,
    up: Linear,
    down: Linear,
}

const EVERYWHERE: Reach = Reach { back: usize::MAX, ahead: usize::MAX };

struct Loader<'a> {
    weights: Weights,
    config: &'a Value,
    quant: Quant,
    hidden: usize,
    epsilon: f32,
}

fn count(config: &Value, name: &str) -> Result<usize> {
    let count = config[name].as_u64().filter(|count| *count > 0);
    count.map(|count| count as usize).with_context(|| format!("config.json: `{name}` must be a number above 0"))
}

impl Loader<'_> {
    fn linear(&self, names: &[String], outputs: usize, inputs: usize) -> Result<Linear> {
        Linear::load(
            &self.weights,
            &names.iter().map(|name| (name.clone(), outputs)).collect::<Vec<_>>(),
            inputs,
            self.quant,
        )
    }

    /// A matrix that is too small or too rarely read to gain from quantization.
    fn exact(&self, name: &str, outputs: usize) -> Result<Linear> {
        Linear::load(&self.weights, &[(name.to_owned(), outputs)], self.hidden, Quant::None)
    }

    fn norm(&self, name: &str) -> Result<Norm> {
        let vector =
            |part: &str| self.weights.get(&format!("{name}.{part}"), &[self.hidden]).map(|t| t.to_vec().into());
        let bias = self.weights.contains(&format!("{name}.bias")).then(|| vector("bias")).transpose()?;
        Ok(Norm { weight: vector("weight")?, bias, epsilon: self.epsilon, centered: true })
    }

    fn roberta_layer(&self, layer: usize) -> Result<Layer> {
        let (hidden, inner) = (self.hidden, count(self.config, "intermediate_size")?);
        let name = |module: &str| format!("roberta.encoder.layer.{layer}.{module}");
        Ok(Layer {
            attention_norm: Some(self.norm(&name("attention.output.LayerNorm"))?),
            query_key_value: self.linear(
                &["query", "key", "value"].map(|part| name(&format!("attention.self.{part}"))),
                hidden,
                hidden,
            )?,
            attention_out: self.linear(&[name("attention.output.dense")], hidden, hidden)?,
            rope: None,
            reach: EVERYWHERE,
            mlp_norm: self.norm(&name("output.LayerNorm"))?,
            up: self.linear(&[name("intermediate.dense")], inner, hidden)?,
            down: self.linear(&[name("output.dense")], hidden, inner)?,
        })
    }

    fn modernbert_layer(&self, layer: usize, head_size: usize) -> Result<Layer> {
        let (config, hidden, inner) = (self.config, self.hidden, count(self.config, "intermediate_size")?);
        let name = |module: &str| format!("model.layers.{layer}.{module}");
        let is_global = match config["layer_types"][layer].as_str() {
            Some(kind) => kind == "full_attention",
            None => layer.is_multiple_of(count(config, "global_attn_every_n_layers")?),
        };
        // transformers 5 moved the two thetas inside `rope_parameters`.
        let (kind, theta) =
            if is_global { ("full_attention", "global_rope_theta") } else { ("sliding_attention", "local_rope_theta") };
        let older = serde_json::json!({"rope_theta": config[theta].as_f64().or(config["global_rope_theta"].as_f64())});
        let window = count(config, "local_attention")? / 2;
        Ok(Layer {
            attention_norm: (layer > 0).then(|| self.norm(&name("attn_norm"))).transpose()?,
            query_key_value: self.linear(&[name("attn.Wqkv")], 3 * hidden, hidden)?,
            attention_out: self.linear(&[name("attn.Wo")], hidden, hidden)?,
            rope: Some(Rope::from_settings(config["rope_parameters"].get(kind).unwrap_or(&older), head_size)?),
            reach: if is_global { EVERYWHERE } else { Reach { back: window, ahead: window } },
            mlp_norm: self.norm(&name("mlp_norm"))?,
            up: self.linear(&[name("mlp.Wi")], 2 * inner, hidden)?,
            down: self.linear(&[name("mlp.Wo")], hidden, inner)?,
        })
    }

    /// RoBERTa counts positions from after its padding id, and adds the one token type to each.
    fn roberta_positions(&self) -> Result<Tensor> {
        let table = |name: &str, rows: &str| {
            self.weights
                .get(&format!("roberta.embeddings.{name}.weight"), &[count(self.config, rows)?, self.hidden])?
                .to_tensor()
        };
        let positions = table("position_embeddings", "max_position_embeddings")?;
        let skipped = self.config["pad_token_id"].as_u64().unwrap_or(1) as usize + 1;
        let used = positions.narrow(0, skipped, positions.dim(0)?.saturating_sub(skipped))?;
        Ok(used.broadcast_add(&table("token_type_embeddings", "type_vocab_size")?.get(0)?)?)
    }
}

impl Encoder {
    pub fn load(folder: &Path, config: &Value, labels: usize, quant: Quant) -> Result<Self> {
        let is_modern = match config["model_type"].as_str() {
            Some("roberta" | "xlm-roberta") => false,
            Some("modernbert") => true,
            _ => bail!(
                "`model_type` {} is not implemented; roberta, xlm-roberta and modernbert are",
                config["model_type"]
            ),
        };
        let implemented = [("hidden_act", "gelu"), ("hidden_activation", "gelu"), ("classifier_activation", "gelu")];
        for (name, value) in
            implemented.into_iter().chain((!is_modern).then_some(("position_embedding_type", "absolute")))
        {
            ensure!(config[name].is_null() || config[name] == value, "`{name}` {} is not implemented", config[name]);
        }
        super::config::refuse_settings(config, &["is_decoder", "quantization_config", "is_causal"])?;
        let classifies_tokens = |name: &str| name.ends_with("ForTokenClassification");
        let architecture = &config["architectures"][0];
        ensure!(architecture.as_str().is_none_or(classifies_tokens), "it is a {architecture}, not a token classifier");

        let (hidden, heads) = (count(config, "hidden_size")?, count(config, "num_attention_heads")?);
        let heads = Heads { queries: heads, key_values: heads, size: hidden / heads };
        ensure!(heads.is_supported(), "a head size of {} is not implemented", heads.size);
        let epsilon = config[if is_modern { "norm_eps" } else { "layer_norm_eps" }].as_f64().unwrap_or(1e-5) as f32;
        let loader = Loader { weights: Weights::of_model(folder)?, config, quant, hidden, epsilon };
        let layer =
            |layer| if is_modern { loader.modernbert_layer(layer, heads.size) } else { loader.roberta_layer(layer) };
        let neck = || {
            anyhow::Ok((
                loader.norm("model.final_norm")?,
                loader.exact("head.dense", hidden)?,
                loader.norm("head.norm")?,
            ))
        };
        let [tokens, input_norm] = match is_modern {
            true => ["model.embeddings.tok_embeddings", "model.embeddings.norm"],
            false => ["roberta.embeddings.word_embeddings", "roberta.embeddings.LayerNorm"],
        };
        let positions = (!is_modern).then(|| loader.roberta_positions()).transpose()?;
        Ok(Self {
            heads,
            context: positions.as_ref().map_or(count(config, "max_position_embeddings")?, |table| table.dims()[0]),
            tokens: loader.exact(tokens, count(config, "vocab_size")?)?,
            positions,
            input_norm: loader.norm(input_norm)?,
            layers: (0..count(config, "num_hidden_layers")?).map(layer).collect::<Result<_>>()?,
            normalizes_after: !is_modern,
            activation: if is_modern { Activation::GeGlu } else { Activation::Gelu },
            neck: is_modern.then(neck).transpose()?,
            classifier: loader.exact("classifier", labels)?,
        })
    }

    pub fn context(&self) -> usize {
        self.context
    }

    pub fn vocabulary(&self) -> usize {
        self.tokens.weight.matrix().outputs()
    }

    /// The logits of each token of each sequence, in order.
    pub fn classify(&self, sequences: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let positions = || sequences.iter().flat_map(|ids| 0..ids.len());
        let blocks: Vec<u32> = (0..sequences.iter().map(|ids| ids.len().div_ceil(BLOCK_TOKENS) as u32).sum()).collect();
        let (mut row, mut unused) = (0, &blocks[..]);
        let span = |ids: &&[u32]| {
            row += ids.len();
            let blocks = unused.split_off(..ids.len().div_ceil(BLOCK_TOKENS)).expect("they were counted");
            Span { rows: row - ids.len()..row, start: 0, queries: ids.len(), layer: 0, blocks }
        };
        let spans: Vec<_> = sequences.iter().map(span).collect();
        let mut store = KvStore::new(self.heads, 1, blocks.len(), Precision::F32)?;

        let mut hidden = self.tokens.weight.lookup(&sequences.concat())?;
        if let Some(table) = &self.positions {
            hidden = (hidden + ops::select_rows(table, positions())?)?;
        }
        hidden = self.input_norm.apply(&hidden)?;
        let mut turns = Vec::new();
        for layer in &self.layers {
            hidden = self.residual(&hidden, layer.attention_norm.as_ref(), |x| {
                let mut fused = layer.query_key_value.forward(x)?;
                if let Some(rope) = &layer.rope {
                    let known = turns.iter().position(|(known, _)| *known == rope).unwrap_or_else(|| {
                        turns.push((rope, rope.turns(positions())));
                        turns.len() - 1
                    });
                    fused = Rotate { heads: self.heads, turns: turns[known].1.clone() }.apply(&fused)?;
                }
                let attended = ops::with_values(&fused, |fused| store.attend(fused, &spans, layer.reach))?;
                layer.attention_out.forward(&ops::from_rows(attended, self.heads.queries * self.heads.size)?)
            })?;
            hidden = self.residual(&hidden, Some(&layer.mlp_norm), |x| {
                layer.down.forward(&self.activation.apply(&layer.up.forward(x)?)?)
            })?;
        }
        if let Some((last_norm, dense, norm)) = &self.neck {
            hidden = norm.apply(&Activation::Gelu.apply(&dense.forward(&last_norm.apply(&hidden)?)?)?)?;
        }
        Ok(self.classifier.forward(&hidden)?.to_vec2()?)
    }

    fn residual(
        &self,
        hidden: &Tensor,
        norm: Option<&Norm>,
        branch: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let normalize = |x: Tensor, now: bool| norm.filter(|_| now).map_or(Ok(x.clone()), |norm| norm.apply(&x));
        let sum = (hidden + branch(&normalize(hidden.clone(), !self.normalizes_after)?)?)?;
        Ok(normalize(sum, self.normalizes_after)?)
    }
}
