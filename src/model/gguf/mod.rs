//! GGUF files, presented as the tensors and small files of a Hugging Face folder.

mod blocks;
mod papers;

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
pub use blocks::BlockType;
use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::{Content, Value as Field};
use safetensors::Dtype;
use serde_json::{Value, json};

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

pub struct Gguf {
    content: Content,
    file: BufReader<File>,
    architecture: String,
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = BufReader::new(File::open(path)?);
        let content = Content::read(&mut file).map_err(|error| error.to_string()).or_else(|error| {
            let cause = error.lines().next().unwrap_or_default();
            bail!("it is cut off, not GGUF, or of a tensor type that is not implemented ({cause})")
        })?;
        let mut gguf = Self { content, file, architecture: String::new() };
        gguf.architecture = gguf.field("general.architecture").as_str().unwrap_or_default().into();
        let is_implemented = matches!(&*gguf.architecture, "llama" | "qwen2" | "qwen3");
        ensure!(
            is_implemented,
            "the architecture {:?} is not implemented; llama, qwen2 and qwen3 are",
            gguf.architecture
        );
        ensure!(
            gguf.field("split.count").as_u64() <= Some(1),
            "it is one of several parts; join them with llama-gguf-split --merge"
        );
        Ok(gguf)
    }

    fn field(&self, key: &str) -> Value {
        self.content.metadata.get(key).map_or(Value::Null, to_json)
    }

    fn setting(&self, key: &str) -> Value {
        self.field(&format!("{}.{key}", self.architecture))
    }

    fn head_size(&self) -> Option<u64> {
        let even_share =
            || self.setting("embedding_length").as_u64()?.checked_div(self.setting("attention.head_count").as_u64()?);
        self.setting("attention.key_length").as_u64().or_else(even_share)
    }

    pub(super) fn entries(&self) -> Result<Vec<(String, Entry)>> {
        let tensors = self.content.tensor_infos.iter().filter(|(name, _)| *name != ROPE_DIVISORS);
        let entries = tensors.map(|(name, tensor)| {
            let (dtype, shape) = (tensor.ggml_dtype, tensor.shape.dims());
            let coding = match dtype {
                GgmlDType::F32 => Coding::Plain(Dtype::F32),
                GgmlDType::F16 => Coding::Plain(Dtype::F16),
                GgmlDType::BF16 => Coding::Plain(Dtype::BF16),
                _ => Coding::Blocks(BlockType::of(dtype).with_context(|| {
                    format!("`{name}` is {dtype:?}, which is not implemented; take Q4_K_M or larger")
                })?),
            };
            ensure!(
                shape.last().is_some_and(|width| width.is_multiple_of(dtype.block_size())),
                "`{name}` has a broken shape"
            );
            let start = self.content.tensor_data_offset.saturating_add(tensor.offset) as usize;
            let len = tensor.shape.elem_count() / dtype.block_size() * dtype.type_size();
            let mut entry = Entry::new(coding, shape.to_vec(), start..start.saturating_add(len));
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

fn to_json(field: &Field) -> Value {
    match field {
        Field::U8(value) => json!(value),
        Field::I8(value) => json!(value),
        Field::U16(value) => json!(value),
        Field::I16(value) => json!(value),
        Field::U32(value) => json!(value),
        Field::I32(value) => json!(value),
        Field::U64(value) => json!(value),
        Field::I64(value) => json!(value),
        Field::F32(value) => json!(value),
        Field::F64(value) => json!(value),
        Field::Bool(value) => json!(value),
        Field::String(value) => json!(value),
        Field::Array(items) => items.iter().map(to_json).collect(),
    }
}
