//! GGUF files, presented as the tensors and small files of a Hugging Face folder.

mod blocks;
mod header;
mod papers;

use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use blocks::BlockType;
use candle_core::quantized::GgmlDType;
use safetensors::Dtype;
use serde_json::Value;

use self::header::{Header, Placed};
use super::weights::{Coding, Entry, Rows};

/// Each tensor's name here, and in transformers.
const OUTER_NAMES: [(&str, &str); 3] =
    [("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];
const LAYER_NAMES: [(&str, &str); 11] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];
const ROPE_DIVISORS: &str = "rope_freqs.weight";

pub fn is_gguf(path: &Path) -> bool {
    path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf"))
}

pub struct Gguf<'a> {
    file: &'a [u8],
    header: Header,
    architecture: String,
}

impl<'a> Gguf<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self> {
        let mut gguf = Self { file, header: Header::parse(file)?, architecture: String::new() };
        gguf.architecture = gguf.field("general.architecture").as_str().unwrap_or_default().into();
        let is_implemented = matches!(&*gguf.architecture, "llama" | "qwen2" | "qwen3");
        ensure!(
            is_implemented,
            "GGUF files are read for llama, qwen2 and qwen3, not for {:?}; name the model's safetensors repository",
            gguf.architecture
        );
        ensure!(
            gguf.field("split.count").as_u64() <= Some(1),
            "it is one of several parts; join them with llama-gguf-split --merge"
        );
        Ok(gguf)
    }

    fn field(&self, key: &str) -> &Value {
        self.header.fields.get(key).unwrap_or(&Value::Null)
    }

    fn setting(&self, key: &str) -> &Value {
        self.field(&format!("{}.{key}", self.architecture))
    }

    fn head_size(&self) -> Option<u64> {
        let even_share =
            || self.setting("embedding_length").as_u64()?.checked_div(self.setting("attention.head_count").as_u64()?);
        self.setting("attention.key_length").as_u64().or_else(even_share)
    }

    pub(super) fn entries(&self) -> Result<Vec<(String, Entry)>> {
        let tensors = self.header.tensors.iter().filter(|(name, _)| *name != ROPE_DIVISORS);
        let entries = tensors.map(|(name, Placed { dtype, shape, bytes })| {
            let coding = match dtype {
                GgmlDType::F32 => Coding::Plain(Dtype::F32),
                GgmlDType::F16 => Coding::Plain(Dtype::F16),
                GgmlDType::BF16 => Coding::Plain(Dtype::BF16),
                _ => Coding::Blocks(BlockType(*dtype)),
            };
            let mut entry = Entry::new(coding, shape.clone(), bytes.clone());
            if self.architecture == "llama" && [".attn_q.", ".attn_k."].iter().any(|part| name.contains(part)) {
                entry.rows = Rows::Interleaved(self.head_size().context("it gives no head size")? as usize);
            }
            Ok((usual_name(name).with_context(|| format!("its tensor `{name}` is not implemented"))?, entry))
        });
        entries.collect()
    }
}

fn usual_name(name: &str) -> Option<String> {
    let find =
        |names: &[(&str, &'static str)], own: &str| names.iter().find(|(name, _)| *name == own).map(|names| names.1);
    match name.split('.').collect::<Vec<_>>()[..] {
        ["blk", layer, module, part] => Some(format!("model.layers.{layer}.{}.{part}", find(&LAYER_NAMES, module)?)),
        [module, part] => Some(format!("{}.{part}", find(&OUTER_NAMES, module)?)),
        _ => None,
    }
}
