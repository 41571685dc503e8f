//! Token classifiers of the RoBERTa, XLM-RoBERTa and ModernBERT families, over a flat batch with no padding.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::Tensor;
use serde_json::Value;

use super::linear;
use super::ops::{self, Activation, Norm, Packed, Rotate, RowOp};
use super::rope::Rope;
use super::weights::Weights;
use crate::config::Quant;
use crate::kernels::attention::{BLOCK_TOKENS, Heads, KvStore, Precision, Reach, Span};

pub struct Encoder {
    heads: Heads,
    context: usize,
    tokens: Packed,
    /// A vector for each position, where they are learnt.
    positions: Option<Tensor>,
    /// Else the rotary embeddings of local layers, and of global ones.
    ropes: Vec<Rope>,
    input_norm: Norm,
    layers: Vec<Layer>,
    /// RoBERTa normalises after each residual, and ModernBERT before each branch.
    normalizes_after: bool,
    activation: Activation,
    /// ModernBERT's last norm, and the dense layer and norm before its classifier.
    neck: Option<(Norm, Packed, Norm)>,
    classifier: Packed,
}

struct Layer {
    attention_norm: Option<Norm>,
    query_key_value: Packed,
    attention_out: Packed,
    /// Which of the encoder's ropes it uses.
    rope: Option<usize>,
    reach: Reach,
    mlp_norm: Norm,
    up: Packed,
    down: Packed,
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
    fn linear(&self, names: &[String], outputs: usize, inputs: usize) -> Result<Packed> {
        linear::load(
            &self.weights,
            &names.iter().map(|name| (name.clone(), outputs)).collect::<Vec<_>>(),
            inputs,
            self.quant,
        )
    }

    /// A matrix that is too small or too rarely read to gain from quantization.
    fn exact(&self, name: &str, outputs: usize) -> Result<Packed> {
        linear::load(&self.weights, &[(name.to_owned(), outputs)], self.hidden, Quant::None)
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

    fn modernbert_layer(&self, layer: usize) -> Result<Layer> {
        let (config, hidden, inner) = (self.config, self.hidden, count(self.config, "intermediate_size")?);
        let name = |module: &str| format!("model.layers.{layer}.{module}");
        let is_global = match config["layer_types"][layer].as_str() {
            Some(kind) => kind == "full_attention",
            None => layer.is_multiple_of(count(config, "global_attn_every_n_layers")?),
        };
        let window = count(config, "local_attention")? / 2;
        Ok(Layer {
            attention_norm: (layer > 0).then(|| self.norm(&name("attn_norm"))).transpose()?,
            query_key_value: self.linear(&[name("attn.Wqkv")], 3 * hidden, hidden)?,
            attention_out: self.linear(&[name("attn.Wo")], hidden, hidden)?,
            rope: Some(is_global.into()),
            reach: if is_global { EVERYWHERE } else { Reach { back: window, ahead: window } },
            mlp_norm: self.norm(&name("mlp_norm"))?,
            up: self.linear(&[name("mlp.Wi")], 2 * inner, hidden)?,
            down: self.linear(&[name("mlp.Wo")], hidden, inner)?,
        })
    }

    fn modernbert_ropes(&self, head_size: usize) -> Result<Vec<Rope>> {
        let rope = |(kind, theta): (&str, &str)| {
            // transformers 5 moved the two thetas inside `rope_parameters`.
            let theta = self.config[theta].as_f64().or(self.config["global_rope_theta"].as_f64());
            Rope::from_settings(
                self.config["rope_parameters"].get(kind).unwrap_or(&serde_json::json!({"rope_theta": theta})),
                head_size,
            )
        };
        [("sliding_attention", "local_rope_theta"), ("full_attention", "global_rope_theta")]
            .into_iter()
            .map(rope)
            .collect()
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
        let layer = |layer| if is_modern { loader.modernbert_layer(layer) } else { loader.roberta_layer(layer) };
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
            ropes: if is_modern { loader.modernbert_ropes(heads.size)? } else { Vec::new() },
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
        self.tokens.matrix().outputs()
    }

    /// The logits of the last `wanted` tokens of each `(sequence, wanted)`, in order.
    pub fn classify(&self, sequences: &[(&[u32], usize)]) -> Result<Vec<Vec<f32>>> {
        let tokens: Vec<u32> = sequences.iter().flat_map(|(ids, _)| *ids).copied().collect();
        let positions = || sequences.iter().flat_map(|(ids, _)| 0..ids.len());
        let blocks: Vec<u32> =
            (0..sequences.iter().map(|(ids, _)| ids.len().div_ceil(BLOCK_TOKENS) as u32).sum()).collect();
        let (mut row, mut unused) = (0, &blocks[..]);
        let span = |(ids, _): &(&[u32], usize)| {
            row += ids.len();
            let blocks = unused.split_off(..ids.len().div_ceil(BLOCK_TOKENS)).expect("they were counted");
            Span { rows: row - ids.len()..row, start: 0, queries: ids.len(), layer: 0, blocks }
        };
        let mut spans: Vec<_> = sequences.iter().map(span).collect();
        let mut store = KvStore::new(self.heads, 1, blocks.len(), Precision::F32)?;
        let turns = self.ropes.iter().map(|rope| rope.turns(positions())).collect::<Vec<_>>();

        let mut hidden = self.tokens.lookup(&tokens)?;
        if let Some(table) = &self.positions {
            hidden = (hidden + ops::select_rows(table, positions())?)?;
        }
        hidden = self.input_norm.apply(&hidden)?;
        let normalize = |x: Tensor, norm: Option<&Norm>, after: bool| {
            norm.filter(|_| after == self.normalizes_after).map_or(Ok(x.clone()), |norm| norm.apply(&x))
        };
        for (index, layer) in self.layers.iter().enumerate() {
            let (attention_norm, mlp_norm) = (layer.attention_norm.as_ref(), Some(&layer.mlp_norm));
            let mut fused = layer.query_key_value.apply(&normalize(hidden.clone(), attention_norm, false)?)?;
            if let Some(rope) = layer.rope {
                fused = Rotate { heads: self.heads, turns: turns[rope].clone() }.apply(&fused)?;
            }
            if index + 1 == self.layers.len() {
                spans.iter_mut().zip(sequences).for_each(|(span, (_, wanted))| span.queries = *wanted);
                hidden = ops::select_rows(&hidden, spans.iter().flat_map(Span::query_rows))?;
            }
            let attended = ops::with_values(&fused, |fused| store.attend(fused, &spans, layer.reach))?;
            let attended =
                layer.attention_out.apply(&ops::from_rows(attended, self.heads.queries * self.heads.size)?)?;
            hidden = normalize((hidden + attended)?, attention_norm, true)?;
            let inner = self.activation.apply(&layer.up.apply(&normalize(hidden.clone(), mlp_norm, false)?)?)?;
            hidden = normalize((hidden + layer.down.apply(&inner)?)?, mlp_norm, true)?;
        }
        if let Some((last_norm, dense, norm)) = &self.neck {
            hidden = norm.apply(&Activation::Gelu.apply(&dense.apply(&last_norm.apply(&hidden)?)?)?)?;
        }
        Ok(self.classifier.apply(&hidden)?.to_vec2()?)
    }
}
