//! A `config.json` in the form that mistral.rs reads, without the settings that it would silently ignore.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::model::config::{Outline, is_set, refuse_settings, rope_settings};

/// The others drop `rope_scaling`.
const SCALE_ROPE: [&str; 8] =
    ["deepseek_v2", "deepseek_v3", "gpt_oss", "granitemoehybrid", "llama", "phi3", "phimoe", "smollm3"];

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
        // It runs some quantized layouts without complaint, and gives wrong logits.
        refuse_settings(&json, &["quantization_config"])?;
        refuse_settings(&json["rope_scaling"], &["short_mscale", "long_mscale"])?;
        if !SCALE_ROPE.contains(&kind) {
            refuse_settings(&json, &["rope_scaling"])?;
        }
        if json["use_sliding_window"] == false {
            json["sliding_window"] = Value::Null;
        }
        // Names that transformers has changed, or no longer writes.
        for (old, new) in [("num_experts", "num_local_experts"), ("max_window_layers", "num_hidden_layers")] {
            json[old] = given.get(old).unwrap_or(&given[new]).clone();
        }
        if is_set(&given["hidden_activation"]) {
            json["hidden_act"] = json["hidden_activation"].take();
        }
        // Answers end in our service, and it would refuse a list.
        if let Some(first) = given["eos_token_id"].get(0) {
            json["eos_token_id"] = first.clone();
        }
        let mut outline = Outline::parse(&json)?;
        // Past a sliding window its masks are wrong. GPT-OSS's window is too short to stop at.
        let window = json["sliding_window"].as_u64().filter(|_| kind != "gpt_oss");
        outline.context = window.map_or(outline.context, |window| outline.context.min(window as usize));
        Ok(Self { outline, json })
    }

    pub(super) fn json(&self) -> &Value {
        &self.json
    }
}

/// Puts the settings back where they were before transformers 5.
fn flatten_rope(json: &mut Value) {
    let mut rope = rope_settings(json);
    for name in ["rope_theta", "partial_rotary_factor"] {
        rope.remove(name).into_iter().for_each(|value| json[name] = value);
    }
    let kind = [rope.remove("type"), rope.remove("rope_type")].into_iter().flatten().find(|kind| kind != "default");
    // Each family reads one of the two names.
    let name = match json["model_type"].as_str() {
        Some("phi3" | "phimoe" | "deepseek_v2" | "deepseek_v3") => "type",
        _ => "rope_type",
    };
    json["rope_scaling"] = json!(kind.map(|kind| rope.into_iter().chain([(name.into(), kind)]).collect::<Map<_, _>>()));
}
