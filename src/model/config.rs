//! A decoder's `config.json`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::rope::Rope;
use crate::files::read_json;
use crate::kernels::attention::Heads;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Baichuan,
}

impl Family {
    fn of(json: &Value) -> Option<Self> {
        match json["model_type"].as_str()? {
            "llama" => Some(Self::Llama),
            "mistral" => Some(Self::Mistral),
            "qwen2" => Some(Self::Qwen2),
            "qwen3" => Some(Self::Qwen3),
            "baichuan" => Some(Self::Baichuan),
            _ => None,
        }
    }
}

#[derive(Deserialize)]
struct Fields {
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    hidden_act: Option<String>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
}

/// What every architecture's config says.
#[derive(Clone, Copy, Debug)]
pub struct Outline {
    pub vocabulary: usize,
    pub layers: usize,
    pub context: usize,
    /// What a GPU computes in.
    pub dtype: DType,
    pub is_quantized: bool,
}

impl Outline {
    pub(super) fn parse(json: &Value) -> Result<Self> {
        const MOST_LAYERS: u64 = 1024;
        let count = |name: &str, most: u64| {
            let count = json[name].as_u64().filter(|count| (1..=most).contains(count));
            count.map(|count| count as usize).with_context(|| format!("`{name}` must be a number from 1 to {most}"))
        };
        Ok(Self {
            vocabulary: count("vocab_size", u32::MAX.into())?,
            layers: count("num_hidden_layers", MOST_LAYERS)?,
            context: count("max_position_embeddings", u32::MAX.into())?,
            dtype: match json["dtype"].as_str().or(json["torch_dtype"].as_str()) {
                Some("float32") => DType::F32,
                Some("float16") => DType::F16,
                _ => DType::BF16,
            },
            is_quantized: is_set(&json["quantization_config"]),
        })
    }
}

#[derive(Clone, Debug)]
pub struct DecoderConfig {
    pub outline: Outline,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: Heads,
    pub norm_epsilon: f32,
    pub tied_head: bool,
    pub normalizes_heads: bool,
    /// Whether queries, keys and values come from one module.
    pub packs_attention: bool,
    /// Whether the head's rows count only by their direction.
    pub has_unit_head: bool,
    /// The settings of a GPTQ, AWQ or FP8 checkpoint.
    pub quantization: Option<Value>,
    pub rope: Rope,
    /// Each layer's sliding window.
    pub windows: Vec<Option<usize>>,
}

impl DecoderConfig {
    pub fn load(folder: &Path) -> Result<Self> {
        Self::parse(&read_json(&folder.join("config.json"))?)
    }

    pub fn layers(&self) -> usize {
        self.outline.layers
    }

    pub fn has_architecture(json: &Value) -> bool {
        Family::of(json).is_some()
    }

    pub fn parse(json: &Value) -> Result<Self> {
        let family = Family::of(json).with_context(|| {
            format!("`model_type` {} is not native; llama, mistral, qwen2, qwen3 and baichuan are", json["model_type"])
        })?;
        ensure!(
            family != Family::Baichuan || json["hidden_size"] != 5120,
            "Baichuan's 13B layout, with ALiBi, is not implemented"
        );
        let outline = Outline::parse(json)?;
        refuse_settings(json, &["rope_interleaved", "attn_logit_softcapping"])?;
        refuse_settings(json, &["final_logit_softcapping", "dual_chunk_attention_config", "attention_chunk_size"])?;
        let fields: Fields = serde_path_to_error::deserialize(json)?;
        let activation = fields.hidden_act.as_deref().unwrap_or("silu");
        ensure!(matches!(activation, "silu" | "swish"), "`hidden_act` \"{activation}\" is not implemented");
        for name in ["hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"] {
            ensure!(json[name] != 0, "`{name}` must be above 0");
        }

        let usual_head_size =
            if family == Family::Qwen3 { 128 } else { fields.hidden_size / fields.num_attention_heads };
        let heads = Heads {
            queries: fields.num_attention_heads,
            key_values: fields.num_key_value_heads.unwrap_or(fields.num_attention_heads),
            size: fields.head_dim.unwrap_or(usual_head_size),
        };
        ensure!(heads.is_supported(), "`head_dim` and `num_key_value_heads` give {heads:?}, which is not implemented");
        let mut rope = rope_settings(json);
        rope.entry("rope_theta").or_insert(10_000.into());
        Ok(Self {
            outline,
            hidden: fields.hidden_size,
            intermediate: fields.intermediate_size,
            heads,
            norm_epsilon: fields.rms_norm_eps.unwrap_or(1e-6),
            tied_head: fields.tie_word_embeddings.unwrap_or(false),
            normalizes_heads: family == Family::Qwen3,
            packs_attention: family == Family::Baichuan,
            // Only its vocabulary tells the first Baichuan, whose head is plain, from the second.
            has_unit_head: family == Family::Baichuan && outline.vocabulary != 64_000,
            quantization: quantization(&json["quantization_config"]).context("`quantization_config`")?,
            rope: Rope::from_settings(&rope.into(), heads.size).context("`rope_scaling` or `rope_parameters`")?,
            windows: windows(family, outline.layers, &fields, json)?,
        })
    }
}

/// All of them together, as transformers 5 holds them. Before, two stood outside.
pub(super) fn rope_settings(json: &Value) -> Map<String, Value> {
    let inner = ["rope_scaling", "rope_parameters"].into_iter().find_map(|name| json[name].as_object());
    let outer = ["rope_theta", "partial_rotary_factor"].map(|name| (name.to_owned(), json[name].clone()));
    outer.into_iter().chain(inner.cloned().unwrap_or_default()).filter(|(_, value)| !value.is_null()).collect()
}

fn quantization(settings: &Value) -> Result<Option<Value>> {
    match settings["quant_method"].as_str() {
        _ if !is_set(settings) => return Ok(None),
        // The kernels would run other layouts without complaint, and give wrong logits.
        Some("gptq" | "awq") => {
            refuse_settings(settings, &["desc_act"])?;
            let is_gemm = settings["version"].as_str().is_none_or(|version| version.eq_ignore_ascii_case("gemm"));
            for (name, is_implemented) in [
                ("bits", settings["bits"] == 4),
                ("group_size", settings["group_size"] == 64 || settings["group_size"] == 128),
                ("sym", settings["sym"] != false || settings["quant_method"] == "awq"),
                ("version", is_gemm || settings["quant_method"] == "gptq"),
                ("zero_point", settings["zero_point"] != false),
            ] {
                ensure!(is_implemented, "`{name}` {} is not implemented", settings[name]);
            }
        }
        Some("fp8") => {
            ensure!(is_set(&settings["weight_block_size"]), "FP8 with no `weight_block_size` is not implemented")
        }
        _ => bail!("`quant_method` {} is not implemented; gptq, awq and fp8 are", settings["quant_method"]),
    }
    Ok(Some(settings.clone()))
}

fn windows(family: Family, layers: usize, fields: &Fields, json: &Value) -> Result<Vec<Option<usize>>> {
    // As in transformers, an absent window is 4096 and a null one is none.
    let stated = if json.get("sliding_window").is_some() { fields.sliding_window } else { Some(4096) };
    let (window, first_windowed) = match family {
        Family::Llama | Family::Baichuan => (refuse_settings(json, &["sliding_window"]).map(|()| None)?, 0),
        Family::Mistral => (stated, 0),
        Family::Qwen2 | Family::Qwen3 => {
            (stated.filter(|_| fields.use_sliding_window == Some(true)), fields.max_window_layers.unwrap_or(28))
        }
    };
    ensure!(window != Some(0), "`sliding_window` must be above 0");
    let window_of = |layer: usize| match fields.layer_types.as_ref().map(|types| types.get(layer).map(String::as_str)) {
        None => Ok(window.filter(|_| layer >= first_windowed)),
        Some(Some("full_attention")) => Ok(None),
        Some(Some("sliding_attention")) => Ok(window),
        Some(other) => bail!("`layer_types` gives layer {layer} {other:?}, which is not implemented"),
    };
    (0..layers).map(window_of).collect()
}

/// Whether a setting is switched on: not null, false, empty or "none".
pub(super) fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::String(text) => !matches!(text.as_str(), "" | "none"),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

pub(super) fn refuse_settings(json: &Value, names: &[&str]) -> Result<()> {
    match names.iter().find(|&&name| is_set(&json[name])) {
        Some(name) => bail!("`{name}` is not implemented"),
        None => Ok(()),
    }
}
