//! Where mistral.rs computes something other than transformers does: what we refuse, and what we repair.

use anyhow::{Context, Result, bail, ensure};
use candle_core::Tensor;
use serde_json::Value;

use crate::model::config::refuse_settings;

/// The others drop `rope_scaling`.
const SCALE_ROPE: [&str; 5] = ["deepseek_v2", "deepseek_v3", "llama", "phi3", "smollm3"];

/// Fails for a model that it would run wrongly, most often with no complaint.
pub fn refuse(kind: &str, json: &Value) -> Result<()> {
    refuse_settings(json, &["quantization_config", "rope_interleaved"])?;
    if !SCALE_ROPE.contains(&kind) {
        refuse_settings(json, &["rope_scaling"])?;
    }
    let require = |name: &str, value: Value| {
        ensure!(json[name].is_null() || json[name] == value, "mistral.rs runs {kind} only with `{name}` {value}");
        Ok(())
    };
    match kind {
        "phi" => bail!("mistral.rs cannot rotate a part of Phi-2's heads, and drops its head's bias"),
        "phimoe" => bail!("mistral.rs routes PhiMoE's tokens to the wrong experts"),
        "gpt_oss" => bail!("mistral.rs needs GPT-OSS's experts in MXFP4, which is not implemented"),
        "deepseek_v2" => require("topk_method", "greedy".into()).and(require("norm_topk_prob", false.into())),
        "deepseek_v3" | "glm4_moe_lite" => {
            require("norm_topk_prob", true.into()).and(require("rope_interleave", true.into()))
        }
        "qwen3_next" => {
            ensure!(json["partial_rotary_factor"] == 1.0, "mistral.rs cannot rotate a part of Qwen3-Next's heads");
            Ok(())
        }
        "granitemoehybrid" => require("mamba_n_groups", 1.into()).and(refuse_settings(json, &["attention_bias"])),
        "llama" | "mistral" | "qwen3" | "qwen3_moe" | "smollm3" => {
            refuse_settings(json, &["attention_bias", "mlp_bias"])
        }
        _ => Ok(()),
    }
}

/// A change to some tensors that makes it compute what transformers does from the originals.
#[derive(Clone, Copy)]
pub enum Repair {
    /// It rotates neighbouring channels of GLM4-MoE's heads, where transformers pairs the two halves.
    Interleave { head: usize, rotated: usize },
    /// Its attention needs values as wide as queries, so each head's values get zeros after them.
    WidenValues { heads: usize, zeros: usize },
}

impl Repair {
    /// It makes `json` describe the repaired tensors.
    pub fn find(kind: &str, json: &mut Value) -> Result<Option<Self>> {
        let size = |name: &str| {
            let size = json[name].as_u64().filter(|size| (1..1 << 16).contains(size));
            size.map(|size| size as usize).with_context(|| format!("`{name}` must be a size"))
        };
        Ok(match kind {
            "glm4_moe" => {
                let head = size("head_dim")?;
                let share = json["partial_rotary_factor"].as_f64().context("it has no `partial_rotary_factor`")?;
                Some(Self::Interleave { head, rotated: (head as f64 * share) as usize })
            }
            "deepseek_v2" | "deepseek_v3" | "glm4_moe_lite" => {
                let (heads, width) =
                    (size("num_attention_heads")?, size("qk_nope_head_dim")? + size("qk_rope_head_dim")?);
                let zeros = width.checked_sub(size("v_head_dim")?).context("`v_head_dim` is wider than a query")?;
                json["v_head_dim"] = width.into();
                (zeros > 0).then_some(Self::WidenValues { heads, zeros })
            }
            _ => None,
        })
    }

    /// The dimension of the tensor of this name that it changes, if any.
    pub fn dimension(self, name: &str) -> Option<usize> {
        match (self, name.split_once(".self_attn.")?.1.split('.').collect::<Vec<_>>().as_slice()) {
            (Self::Interleave { .. }, ["q_proj" | "k_proj" | "q_norm" | "k_norm", _]) => Some(0),
            (Self::WidenValues { .. }, ["kv_b_proj", "weight"]) => Some(0),
            (Self::WidenValues { .. }, ["o_proj", "weight"]) => Some(1),
            _ => None,
        }
    }

    pub fn apply(self, tensor: &Tensor, dimension: usize) -> candle_core::Result<Tensor> {
        let length = tensor.dim(dimension)?;
        match self {
            Self::Interleave { head, rotated } => {
                let source = |at: usize| match at % head {
                    channel if channel < rotated => at - channel + channel / 2 + channel % 2 * (rotated / 2),
                    _ => at,
                };
                tensor.index_select(
                    &Tensor::from_iter((0..length).map(|at| source(at) as u32), tensor.device())?,
                    dimension,
                )
            }
            Self::WidenValues { heads, zeros } => {
                let widened =
                    tensor.chunk(heads, dimension)?.into_iter().map(|head| head.pad_with_zeros(dimension, 0, zeros));
                Tensor::cat(&widened.collect::<Result<Vec<_>, _>>()?, dimension)
            }
        }
    }
}
