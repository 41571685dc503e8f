//! A `config.json` in the form that mistral.rs reads, without the settings that it would silently ignore.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::model::config::{Outline, is_set, refuse_settings};

/// The others drop `rope_scaling`.
const SCALE_ROPE: [&str; 9] = [
    "deepseek_v2",
    "deepseek_v3",
    "glm4_moe_lite",
    "gpt_oss",
    "granitemoehybrid",
    "llama",
    "phi3",
    "phimoe",
    "smollm3",
];

#[derive(Clone)]
pub struct ForeignConfig {
    json: Value,
    pub outline: Outline,
}

impl ForeignConfig {
    pub fn parse(given: &Value) -> Result<Self> {
        let named = given["architectures"][0].as_str();
        let kind = given["model_type"].as_str().unwrap_or_default();
        super::engine::require_architecture(
            named.with_context(|| format!("`model_type` {kind:?} has no `architectures`"))?,
        )?;
        let mut json = given.clone();
        flatten_rope(&mut json);
        if !SCALE_ROPE.contains(&kind) {
            refuse_settings(&json, &["rope_scaling"])?;
        }
        if json["use_sliding_window"] == false && kind == "qwen3_moe" {
            json["sliding_window"] = Value::Null;
        }
        // Names that transformers has changed, or no longer writes.
        for (old, new) in [("num_experts", "num_local_experts"), ("max_window_layers", "num_hidden_layers")] {
            json[old] = given.get(old).unwrap_or(&given[new]).clone();
        }
        if is_set(&given["hidden_activation"]) {
            json["hidden_act"] = given["hidden_activation"].clone();
        }
        // Answers end in our service, and it would refuse a list.
        if let Some(first) = given["eos_token_id"].get(0) {
            json["eos_token_id"] = first.clone();
        }
        let mut outline = Outline::parse(&json)?;
        // Past a sliding window its masks are wrong. GPT-OSS's window is too short to stop at.
        let window =
            json["sliding_window"].as_u64().filter(|_| json["use_sliding_window"] != false && kind != "gpt_oss");
        outline.context = window.map_or(outline.context, |window| outline.context.min(window as usize));
        Ok(Self { outline, json })
    }

    pub(super) fn json(&self) -> &Value {
        &self.json
    }
}

/// transformers 5 moved these settings inside `rope_parameters`.
fn flatten_rope(json: &mut Value) {
    let given = [&json["rope_scaling"], &json["rope_parameters"]].into_iter().find_map(Value::as_object);
    let mut rope: Map<_, _> = given.cloned().unwrap_or_default();
    for name in ["rope_theta", "partial_rotary_factor"] {
        rope.remove(name).into_iter().for_each(|value| json[name] = value);
    }
    let kind = [rope.remove("type"), rope.remove("rope_type")].into_iter().flatten().find(|kind| kind != "default");
    // Each family reads one of the two names.
    let name = match json["model_type"].as_str() {
        Some("phi3" | "phimoe" | "deepseek_v2" | "deepseek_v3" | "glm4_moe_lite") => "type",
        _ => "rope_type",
    };
    json["rope_scaling"] = json!(kind.map(|kind| rope.into_iter().chain([(name.into(), kind)]).collect::<Map<_, _>>()));
}
