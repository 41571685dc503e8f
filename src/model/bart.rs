//! BART: an encoder, and a decoder that attends to it.

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use serde_json::Value;

use super::Placement;
use super::encoder::stack::{Embeddings, Layer, LayerNames, Residual, Stack};
use super::encoder::{Loader, count, equal_heads, require_settings};
use super::linear::Linear;
use super::store::{Store, private_blocks, whole_spans};
use super::weights::Weights;
use crate::kernels::attention::{Reach, Span};

const LAYER: LayerNames = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.out_proj",
    "self_attn_layer_norm",
    "fc1",
    "fc2",
    "final_layer_norm",
];
/// Rows of the position table that come before the first position's.
const SKIPPED_POSITIONS: usize = 2;
const BIAS: &str = "final_logits_bias";

pub struct Bart {
    encoder: Stack,
    decoder: Stack,
    cross: Vec<CrossAttention>,
    head: Linear,
    placement: Placement,
    pub context: usize,
    /// The decoder's start token, then the one that opens a text.
    pub opening: [u32; 2],
    pub end_token: u32,
}

struct CrossAttention {
    query: Linear,
    key_value: Linear,
    out: Linear,
    residual: Residual,
}

impl Bart {
    pub fn load(weights: Weights, config: &Value, placement: Placement) -> Result<Self> {
        ensure!(config["model_type"] == "bart", "`model_type` {} is not bart", config["model_type"]);
        require_settings(config, &[("activation_function", "gelu")])?;
        super::config::refuse_settings(config, &["scale_embedding", "normalize_before", "add_final_layer_norm"])?;
        let (weights, hidden) = (&weights.under("model."), count(config, "d_model")?);
        let (vocabulary, context) = (count(config, "vocab_size")?, count(config, "max_position_embeddings")?);
        let loader = Loader { weights, placement: &placement, hidden, epsilon: 1e-5, trained: None };
        let tokens = loader.exact("model.shared", vocabulary)?;
        let stack = |half: &str| {
            let setting = |name: &str| count(config, &format!("{half}_{name}"));
            let layer =
                |at| Layer::normalizing_after(loader, &format!("model.{half}.layers.{at}"), LAYER, setting("ffn_dim")?);
            let positions = loader.exact(&format!("model.{half}.embed_positions"), context + SKIPPED_POSITIONS)?;
            let norm = loader.norm(&format!("model.{half}.layernorm_embedding"))?;
            anyhow::Ok(Stack {
                heads: equal_heads(hidden, setting("attention_heads")?)?,
                embeddings: Embeddings {
                    tokens: tokens.clone(),
                    positions: Some((positions, SKIPPED_POSITIONS)),
                    types: None,
                    norm,
                },
                ropes: Vec::new(),
                layers: (0..setting("layers")?).map(layer).collect::<Result<_>>()?,
            })
        };
        let cross = |layer: usize| {
            let name = |part: &str| format!("model.decoder.layers.{layer}.encoder_attn{part}");
            Ok(CrossAttention {
                query: loader.linear(&[name(".q_proj")], hidden, hidden)?,
                key_value: loader.linear(&[name(".k_proj"), name(".v_proj")], hidden, hidden)?,
                out: loader.linear(&[name(".out_proj")], hidden, hidden)?,
                residual: Residual::After(loader.norm(&name("_layer_norm"))?),
            })
        };
        let bias =
            weights.contains(BIAS).then(|| weights.get(BIAS, &[1, vocabulary])).transpose()?.map(|bias| bias.to_vec());
        let id = |name: &str| config[name].as_u64().map(|id| id as u32).with_context(|| format!("`{name}` is missing"));
        Ok(Self {
            encoder: stack("encoder")?,
            decoder: stack("decoder")?,
            cross: (0..count(config, "decoder_layers")?).map(cross).collect::<Result<_>>()?,
            head: Linear::load_biased(weights, &[("model.shared".into(), vocabulary)], hidden, &placement, bias)?,
            context,
            opening: [id("decoder_start_token_id")?, id("bos_token_id")?],
            end_token: id("eos_token_id")?,
            placement,
        })
    }

    /// Reads each `(input, room)`, and gets ready to decode up to `room` tokens from it.
    pub fn read(&self, inputs: &[(&[u32], usize)]) -> Result<Decoding<'_>> {
        let lengths: Vec<usize> = inputs.iter().map(|(ids, _)| ids.len()).collect();
        let (mut read, blocks) = private_blocks(lengths.iter().copied().chain(inputs.iter().map(|(_, room)| *room)));
        let written = read.split_off(inputs.len());
        let mut store = Store::new(self.decoder.heads, self.cross.len(), blocks, &self.placement)?;
        let states = self.encoder.states(&inputs.iter().map(|(ids, _)| (*ids, ids.len())).collect::<Vec<_>>())?;
        let unqueried: Vec<_> = lengths.iter().map(|&length| (length, 0)).collect();
        for (layer, cross) in self.cross.iter().enumerate() {
            // The store takes fused rows, and never reads their queries.
            let fused = Tensor::cat(&[&states, &cross.key_value.apply(&states)?], 1)?;
            store.write(&fused, &whole_spans(&unqueried, &read, layer))?;
        }
        Ok(Decoding { model: self, store, lengths, read, written, position: 0 })
    }
}

/// A batch of sequences that advance together.
pub struct Decoding<'a> {
    model: &'a Bart,
    store: Store,
    /// Each input's length, its blocks, and those of its output.
    lengths: Vec<usize>,
    read: Vec<Vec<u32>>,
    written: Vec<Vec<u32>>,
    position: usize,
}

impl Decoding<'_> {
    /// Feeds each `(sequence, token)`. A sequence that is left out has ended.
    pub fn feed(&mut self, fed: &[(usize, u32)]) -> Result<Tensor> {
        let (model, position) = (self.model, self.position);
        let tokens: Vec<u32> = fed.iter().map(|(_, token)| *token).collect();
        let mut hidden = model.decoder.embeddings.of(&tokens, tokens.iter().map(|_| position))?;
        for (index, (layer, cross)) in model.decoder.layers.iter().zip(&model.cross).enumerate() {
            let spans = |(row, &(sequence, _)): (usize, &(usize, u32))| {
                let span = |start, blocks| Span { rows: row..row + 1, start, queries: 1, layer: index, blocks };
                (
                    span(position, &self.written[sequence][..]),
                    span(self.lengths[sequence] - 1, &self.read[sequence][..]),
                )
            };
            let (own, inputs): (Vec<_>, Vec<_>) = fed.iter().enumerate().map(spans).unzip();
            let fused = layer.before_attention(&hidden)?;
            self.store.write(&fused, &own)?;
            hidden = layer.after_attention(&hidden, &self.store.attend(&fused, &own, Reach::causal(None))?)?;
            let gathered = self.store.attend(&cross.query.apply(&hidden)?, &inputs, Reach::EVERYWHERE)?;
            hidden = layer.feed_forward(&cross.residual.leave(&hidden, cross.out.apply(&gathered)?)?)?;
        }
        self.position += 1;
        Ok(hidden)
    }

    /// The next token's logits, from what [`Self::feed`] gave.
    pub fn logits(&self, states: &Tensor) -> Result<Tensor> {
        Ok(self.model.head.apply(states)?.to_device(&candle_core::Device::Cpu)?)
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;
    use crate::config::Quant;
    use crate::files::read_json;

    #[derive(Deserialize)]
    struct Case {
        input: Vec<u32>,
        decoded: Vec<u32>,
        logits: Vec<Vec<f32>>,
    }

    #[test]
    fn logits_equal_those_of_transformers_as_a_batch_shrinks() -> Result<()> {
        let (folder, cases) = (crate::fixture("bart"), read_json::<Vec<Case>>(&crate::fixture("bart.json"))?);
        let config = read_json(&folder.join("config.json"))?;
        let model = Bart::load(Weights::of_model(&folder)?, &config, Placement::for_tests(Quant::None))?;
        let mut decoding =
            model.read(&cases.iter().map(|case| (&case.input[..], case.decoded.len())).collect::<Vec<_>>())?;
        for position in 0..cases[0].decoded.len() {
            let fed: Vec<_> = (position / 8..cases.len()).map(|at| (at, cases[at].decoded[position])).collect();
            let states = decoding.feed(&fed)?;
            for ((at, _), ours) in fed.iter().zip(decoding.logits(&states)?.to_vec2::<f32>()?) {
                assert!(
                    cases[*at].logits[position].iter().zip(ours).all(|(a, b)| (a - b).abs() < 1e-3),
                    "at {position}"
                );
            }
        }
        Ok(())
    }
}
