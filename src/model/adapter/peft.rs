//! PEFT's folder format for LoRA adapters.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Factors, FactorsByModule};
use crate::files::{read_json, write_atomically};
use crate::model::config::{DecoderConfig, is_set};
use crate::model::decoder::Site;
use crate::model::hub::{ADAPTER_FILES, adapter_weights};
use crate::model::weights::Weights;

const PREFIX: &str = "base_model.model.";

/// Settings that we implement, or that leave no mark on the saved weights. Any other that is switched on is refused,
/// so a feature that PEFT adds later cannot be ignored. Which modules are adapted is read from the tensors' names.
const UNDERSTOOD: [&str; 22] = [
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "init_lora_weights",
    "eva_config",
    "lora_dropout",
    "task_type",
    "inference_mode",
    "base_model_name_or_path",
    "revision",
    "auto_mapping",
    "peft_version",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
];

#[derive(Deserialize)]
struct Settings {
    r: usize,
    lora_alpha: f64,
    use_rslora: Option<bool>,
    rank_pattern: Option<Patterns>,
    alpha_pattern: Option<Patterns>,
}

/// Numbers for the modules that have a whole dotted ending that a pattern matches.
#[derive(Deserialize)]
#[serde(try_from = "Map<String, Value>")]
struct Patterns(Vec<(Regex, f64)>);

impl TryFrom<Map<String, Value>> for Patterns {
    type Error = anyhow::Error;

    fn try_from(patterns: Map<String, Value>) -> Result<Self> {
        let compile = |(pattern, number): (String, Value)| {
            let number = number.as_f64().with_context(|| format!("the pattern `{pattern}` needs a number"))?;
            Ok((Regex::new(&format!(r"^(.*\.)?({pattern})$"))?, number))
        };
        patterns.into_iter().map(compile).collect::<Result<_>>().map(Self)
    }
}

const EMBEDDING: &str = "model.embed_tokens";

/// The model that an adapter is for.
pub struct Host<'a> {
    path: &'a Path,
    /// Those that can be adapted, each with its `[outputs, inputs]`.
    modules: Vec<(String, [usize; 2])>,
    tied_head: bool,
}

impl<'a> Host<'a> {
    pub fn decoder(path: &'a Path, config: &DecoderConfig) -> Self {
        let modules = Site::all(config).flat_map(|site| {
            let (modules, inputs) = site.modules(config);
            modules.into_iter().map(move |(name, outputs)| (name, [outputs, inputs]))
        });
        Self { path, modules: modules.collect(), tied_head: config.tied_head }
    }

    /// Every matrix inside the layers of a checkpoint of any architecture.
    pub fn layers_of(path: &'a Path, weights: &Weights) -> Self {
        let inside = weights.shapes().filter(|(name, _)| name.contains(".layers."));
        let modules =
            inside.filter_map(|(name, shape)| Some((name.strip_suffix(".weight")?.into(), shape.try_into().ok()?)));
        Self { path, modules: modules.collect(), tied_head: false }
    }
}

pub fn read(folder: &Path, host: &Host) -> Result<FactorsByModule> {
    let weights = Weights::default().with_file(&folder.join(adapter_weights(&|name| folder.join(name).exists())))?;
    factors(&read_json(&folder.join(ADAPTER_FILES[0]))?, &weights, host)
}

/// Like [`read`], for an adapter whose two files are part of the binary.
pub fn read_embedded(files: (&str, &'static [u8]), host: &Host) -> Result<FactorsByModule> {
    factors(&serde_json::from_str(files.0)?, &Weights::default().with_bytes(files.1)?, host)
}

/// Writes factors of one rank and scale, for modules inside layers, as PEFT would.
pub fn write(folder: &Path, base_model: &str, factors: &FactorsByModule) -> Result<()> {
    let any = factors.values().next().context("the adapter is empty")?;
    let rank = any.down.dim(0)?;
    let layers: BTreeSet<usize> = factors.keys().filter_map(|name| name.split('.').nth(2)?.parse().ok()).collect();
    let config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": (any.scale * rank as f64).round() as u64,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": factors.keys().filter_map(|name| name.rsplit('.').next()).collect::<BTreeSet<_>>(),
        "layers_to_transform": layers,
    });
    let tensors =
        factors.iter().flat_map(|(module, Factors { down, up, .. })| tensor_names(module).into_iter().zip([down, up]));
    let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    write_atomically(&folder.join(ADAPTER_FILES[1]), &safetensors::serialize(tensors, Some(format))?)?;
    write_atomically(&folder.join(ADAPTER_FILES[0]), format!("{config:#}\n").as_bytes())
}

fn factors(json: &Value, weights: &Weights, host: &Host) -> Result<FactorsByModule> {
    let settings = Settings::parse(json).context(ADAPTER_FILES[0])?;
    let mut unread: BTreeSet<&str> = weights.names().collect();
    let mut factors = HashMap::new();
    for (module, shape @ [outputs, inputs]) in &host.modules {
        // PEFT saves a copy of the embedding and the head beside their factors.
        for copy in ["base_layer.weight", "weight"].map(|name| format!("{PREFIX}{module}.{name}")) {
            if unread.remove(copy.as_str()) {
                let own = format!("{}.weight", if module == "lm_head" && host.tied_head { EMBEDDING } else { module });
                let same =
                    weights.get(&copy, shape)?.to_vec() == Weights::of_model(host.path)?.get(&own, shape)?.to_vec();
                ensure!(same, "its `{copy}` differs from the model's, and replacing weights is not implemented");
            }
        }
        let [down, up] = tensor_names(module);
        if !(unread.remove(down.as_str()) | unread.remove(up.as_str())) {
            continue;
        }
        let (rank, scale) = settings.rank_and_scale(module)?;
        let get = |name: &str, shape: [usize; 2]| {
            weights.get(name, &shape).context("it does not fit this model; was it trained on another?")?.to_tensor()
        };
        let (down, up) = match module == EMBEDDING {
            true => (get(&down, [rank, *outputs])?.t()?, get(&up, [*inputs, rank])?),
            false => (get(&down, [rank, *inputs])?, get(&up, [*outputs, rank])?),
        };
        factors.insert(module.clone(), Factors { down, up, scale });
    }
    match unread.first() {
        Some(name) => bail!("its tensor `{name}` is not a LoRA factor of this model; was it trained on another?"),
        None if factors.is_empty() => bail!("it holds no LoRA weights"),
        None => Ok(factors),
    }
}

fn tensor_names(module: &str) -> [String; 2] {
    ["A", "B"].map(|factor| match module == EMBEDDING {
        true => format!("{PREFIX}{module}.lora_embedding_{factor}"),
        false => format!("{PREFIX}{module}.lora_{factor}.weight"),
    })
}

impl Settings {
    fn parse(json: &Value) -> Result<Self> {
        ensure!(json["peft_type"] == "LORA", "`peft_type` {} is not implemented; only LORA is", json["peft_type"]);
        let mut settings = json.as_object().into_iter().flatten();
        if let Some((name, _)) = settings.find(|(name, value)| is_set(value) && !UNDERSTOOD.contains(&name.as_str())) {
            bail!("`{name}` is not implemented");
        }
        if let Some(start) = json["init_lora_weights"].as_str() {
            let keeps_base = matches!(start, "gaussian" | "eva" | "orthogonal");
            ensure!(keeps_base, "`init_lora_weights` \"{start}\" changes the base weights, which is not implemented");
        }
        Ok(serde_path_to_error::deserialize(json)?)
    }

    fn rank_and_scale(&self, module: &str) -> Result<(usize, f64)> {
        let rank = first_match(self.rank_pattern.as_ref(), module)?.map_or(self.r, |rank| rank as usize);
        let alpha = first_match(self.alpha_pattern.as_ref(), module)?.unwrap_or(self.lora_alpha);
        ensure!(rank > 0, "`r` must be above 0");
        Ok((rank, alpha / if self.use_rslora == Some(true) { (rank as f64).sqrt() } else { rank as f64 }))
    }
}

fn first_match(patterns: Option<&Patterns>, module: &str) -> Result<Option<f64>> {
    for (pattern, number) in patterns.iter().flat_map(|patterns| &patterns.0) {
        if pattern.is_match(module)? {
            return Ok(Some(*number));
        }
    }
    Ok(None)
}
