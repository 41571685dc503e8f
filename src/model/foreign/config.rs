//! A `config.json` in the form that mistral.rs reads.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::faults::{self, Repair};
use crate::model::config::{Outline, is_set, rope_settings};

#[derive(Clone)]
pub struct ForeignConfig {
    pub(super) json: Value,
    pub(super) repair: Option<Repair>,
    pub outline: Outline,
}

impl ForeignConfig {
    pub fn parse(given: &Value) -> Result<Self> {
        let (kind, named) = (given["model_type"].as_str().unwrap_or_default(), given["architectures"][0].as_str());
        super::engine::require_architecture(
            named.with_context(|| format!("`model_type` {kind:?} has no `architectures`"))?,
        )?;
        let mut json = given.clone();
        flatten_rope(&mut json);
        respell(kind, &mut json);
        faults::refuse(kind, &json)?;
        let mut outline = Outline::parse(&json)?;
        // Past a sliding window its masks are wrong.
        outline.context =
            json["sliding_window"].as_u64().map_or(outline.context, |window| outline.context.min(window as usize));
        Ok(Self { repair: Repair::find(kind, &mut json)?, outline, json })
    }
}

/// Spells out, in its words, what transformers has renamed or takes for granted.
fn respell(kind: &str, json: &mut Value) {
    let defaults = match kind {
        "qwen3" | "qwen3_moe" => {
            json!({"num_experts": json["num_local_experts"], "max_window_layers": json["num_hidden_layers"]})
        }
        "deepseek_v3" => json!({"topk_method": "noaux_tc", "scoring_func": "sigmoid"}),
        "granitemoehybrid" => json!({"position_embedding_type": "nope"}),
        _ => json!({}),
    };
    for (name, value) in defaults.as_object().into_iter().flatten() {
        if json[name].is_null() {
            json[name] = value.clone();
        }
    }
    if json["use_sliding_window"] == false {
        json["sliding_window"] = Value::Null;
    }
    if is_set(&json["hidden_activation"]) {
        json["hidden_act"] = json["hidden_activation"].take();
    }
    if kind == "gemma" && json["hidden_act"] == "gelu" {
        json["hidden_act"] = "gelu_pytorch_tanh".into();
    }
    let layers = json.get_mut("layer_types").and_then(Value::as_array_mut).filter(|_| kind == "granitemoehybrid");
    for layer in layers.into_iter().flatten() {
        match layer.as_str() {
            Some("full_attention") => *layer = "attention".into(),
            Some("linear_attention") => *layer = "mamba".into(),
            _ => {}
        }
    }
    // Answers end in our service, and it would refuse a list.
    if let Some(first) = json["eos_token_id"].get(0).cloned() {
        json["eos_token_id"] = first;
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
        Some("phi3" | "deepseek_v2" | "deepseek_v3") => "type",
        _ => "rope_type",
    };
    json["rope_scaling"] = json!(kind.map(|kind| rope.into_iter().chain([(name.into(), kind)]).collect::<Map<_, _>>()));
}
