//! A GGUF file's settings, tokenizer and chat template, under the names that transformers gives them.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Gguf, ROPE_DIVISORS};
use crate::files::Papers;
use crate::text::vocabulary::{Kind, Vocabulary};

/// llama.cpp stops at these, whichever one the file names as its end.
const END_TOKENS: [&str; 5] = ["<|eom_id|>", "<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<|end_of_text|>"];

impl Gguf<'_> {
    pub fn papers(&self) -> Result<Papers> {
        let spellings: Vec<String> = self.list("tokens")?;
        let id = |name: &str| self.token_field(&format!("{name}_token_id")).as_u64().map(|id| id as usize);
        let spelling = |name: &str| spellings.get(id(name)?);
        let template = json!({
            "bos_token": spelling("bos"),
            "eos_token": spelling("eos"),
            "chat_template": self.field("tokenizer.chat_template"),
        });
        let ends = (0..spellings.len()).filter(|&at| END_TOKENS.contains(&&*spellings[at]));
        let ends: Vec<_> = ["eos", "eot", "eom"].into_iter().filter_map(id).chain(ends).collect();
        let sampling = |name: &str| self.field(&format!("general.sampling.{name}"));
        let generation = json!({
            "eos_token_id": ends,
            "temperature": sampling("temp"),
            "top_k": sampling("top_k"),
            "top_p": sampling("top_p"),
            "min_p": sampling("min_p"),
            "repetition_penalty": sampling("penalty_repeat"),
        });
        let (opener, unknown) = (id("bos"), id("unknown"));
        let tokenizer = self.tokenizer(spellings, opener, unknown).context("its tokenizer")?;
        Ok(Papers::default()
            .with("config.json", self.config()?)
            .with("generation_config.json", generation)
            .with("tokenizer_config.json", template)
            .with("tokenizer.json", tokenizer))
    }

    fn token_field(&self, name: &str) -> &Value {
        self.field(&format!("tokenizer.ggml.{name}"))
    }

    fn list<T: DeserializeOwned>(&self, name: &str) -> Result<Vec<T>> {
        Vec::deserialize(self.token_field(name)).with_context(|| format!("it has no usable `tokenizer.ggml.{name}`"))
    }

    fn tokenizer(&self, spellings: Vec<String>, opener: Option<usize>, unknown: Option<usize>) -> Result<Value> {
        let kinds = self.list("token_type")?.into_iter().map(Kind::of);
        let mut pieces: Vec<_> = spellings.into_iter().zip(kinds).collect();
        // The converter pads the vocabulary to the embedding's size.
        while pieces.last().is_some_and(|(spelling, _)| *spelling == format!("[PAD{}]", pieces.len() - 1)) {
            pieces.pop();
        }
        // Some files mistype the tokens that frame a turn, which would let users spell them.
        let frames_turns = |spelling: &str| END_TOKENS.contains(&spelling) || spelling == "<|im_start|>";
        pieces.iter_mut().filter(|(spelling, _)| frames_turns(spelling)).for_each(|(_, kind)| *kind = Kind::Control);
        let (model, splitter) = (self.token_field("model"), self.token_field("pre"));
        let usually_opens = model == "llama" || splitter == "llama-bpe" || splitter == "tekken";
        let opener = opener.filter(|_| self.token_field("add_bos_token").as_bool().unwrap_or(usually_opens));
        let vocabulary = Vocabulary { pieces, opener, unknown };
        match model.as_str() {
            Some("llama") => {
                Ok(vocabulary.sentence_piece(&self.list("scores")?, self.token_field("add_space_prefix") != false))
            }
            Some("gpt2") => vocabulary.byte_level(&self.list("merges")?, splitter.as_str().unwrap_or("default")),
            _ => bail!("the kind {model} is not implemented"),
        }
    }

    fn config(&self) -> Result<Value> {
        let head_size = self.head_size();
        let rotated = self.setting("rope.dimension_count").as_u64();
        ensure!(rotated.is_none() || rotated == head_size, "rotating a part of each head is not implemented");
        ensure!(self.setting("expert_count").as_u64() <= Some(0), "a mixture of experts is not implemented");
        ensure!(self.setting("attention.sliding_window").is_null(), "a sliding window in GGUF is not implemented");
        let scaling = match self.setting("rope.scaling.type").as_str().filter(|kind| *kind != "none") {
            _ if self.header.tensors.contains_key(ROPE_DIVISORS) => {
                let divisors = &self.file[self.header.tensors[ROPE_DIVISORS].bytes.clone()];
                json!({"rope_type": "divided", "divisors": bytemuck::pod_collect_to_vec::<_, f32>(divisors)})
            }
            Some(kind) => json!({"rope_type": kind, "factor": self.setting("rope.scaling.factor")}),
            None => Value::Null,
        };
        let embedding = self.header.tensors.get("token_embd.weight").context("it has no token embeddings")?;
        Ok(json!({
            "model_type": self.architecture,
            "vocab_size": embedding.shape.first(),
            "hidden_size": self.setting("embedding_length"),
            "intermediate_size": self.setting("feed_forward_length"),
            "num_hidden_layers": self.setting("block_count"),
            "num_attention_heads": self.setting("attention.head_count"),
            "num_key_value_heads": self.setting("attention.head_count_kv"),
            "head_dim": head_size,
            "max_position_embeddings": self.setting("context_length"),
            "rms_norm_eps": self.setting("attention.layer_norm_rms_epsilon"),
            "rope_theta": self.setting("rope.freq_base"),
            "rope_scaling": scaling,
            "tie_word_embeddings": !self.header.tensors.contains_key("output.weight"),
        }))
    }
}
