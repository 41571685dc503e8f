//! The Hugging Face folders that a detector starts from and ends in.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::detect::classifier::{RECORD_KEY, Record, first_label_is_bad};
use crate::files::{copy_atomically, read_json, write_atomically};
use crate::model::encoder::{Encoder, Family, LABELS, count};
use crate::model::hub;
use crate::model::weights::Weights;

const TOKENIZER_FILES: [&str; 3] = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"];
/// Uniform values up to this have the spread that transformers starts a head with.
const INITIAL_BOUND: f32 = 0.035;

/// A pretrained encoder, or a detector to train further.
pub struct Base {
    pub folder: PathBuf,
    pub config: Value,
    pub weights: Weights,
    family: Family,
}

impl Base {
    pub fn open(name: &str, seed: u64) -> Result<Self> {
        let folder = hub::model_folder(name)?;
        let mut config: Value = read_json(&folder.join("config.json"))?;
        let family = Family::of(&config)?;
        let (mut weights, hidden) =
            (Weights::of_model(&folder)?.under(family.prefix()), count(&config, "hidden_size")?);
        if weights.get("classifier.weight", &[LABELS, hidden]).is_err() {
            let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
            let values = (0..LABELS * hidden).map(|_| rng.random_range(-INITIAL_BOUND..INITIAL_BOUND));
            let weight = Tensor::from_iter(values, &Device::Cpu)?.reshape((LABELS, hidden))?;
            weights = with_classifier(weights, &weight, &Tensor::zeros(LABELS, DType::F32, &Device::Cpu)?)?;
            config["id2label"] = Value::Null;
        }
        if !first_label_is_bad(&config) {
            config["id2label"] = json!({"0": "supported", "1": "hallucinated"});
            config["label2id"] = json!({"supported": 0, "hallucinated": 1});
        }
        Ok(Self { folder, config, weights, family })
    }

    /// Writes the classifier, with what `encoder` has learnt. The config comes last, so it marks a whole folder.
    pub fn write(&self, out: &Path, encoder: &Encoder, record: &Record) -> Result<()> {
        let mut tensors = BTreeMap::new();
        for parameter in &encoder.parameters {
            tensors.extend(parameter.split(&parameter.variable)?);
        }
        let is_classifier_s = |name: &str| {
            let in_network = [self.family.prefix(), "head.", "classifier."].iter().any(|start| name.starts_with(start));
            in_network && !name.contains(".pooler.") && !name.ends_with("position_ids")
        };
        for name in self.weights.names().filter(|name| is_classifier_s(name)) {
            if !tensors.contains_key(name) {
                tensors.insert(name.to_owned(), self.weights.raw(name, &Device::Cpu)?.to_dtype(DType::F32)?);
            }
        }
        tensors.retain(|name, _| is_classifier_s(name));
        let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        write_atomically(&out.join("model.safetensors"), &safetensors::serialize(&tensors, Some(format))?)?;
        for file in TOKENIZER_FILES {
            match File::open(self.folder.join(file)) {
                Ok(own) => copy_atomically(&out.join(file), own)?,
                // Ours and transformers' loaders need nothing from it, but an earlier model's must not stay.
                Err(_) => write_atomically(&out.join(file), b"{}\n")?,
            }
        }
        let mut config = self.config.clone();
        let fields = config.as_object_mut().context("config.json is not an object")?;
        fields.retain(|name, _| !["torch_dtype", "_name_or_path"].contains(&name.as_str()));
        fields.extend([
            ("architectures".into(), json!([self.family.classifier_architecture()])),
            ("dtype".into(), json!("float32")),
            (RECORD_KEY.into(), serde_json::from_str(&serde_json::to_string(record)?)?),
        ]);
        write_atomically(&out.join("config.json"), format!("{config:#}\n").as_bytes())
    }

    /// Fails if writing to `out` would replace this model, or one that is not a detector of ours.
    pub fn require_spare_folder(&self, out: &Path) -> Result<()> {
        ensure!(out.canonicalize().ok() != self.folder.canonicalize().ok(), "--out must not be the folder of --model");
        let is_spare = !out.join("config.json").exists() || earlier_record(out).is_some();
        ensure!(is_spare, "{} holds another model; name another --out", out.display());
        Ok(())
    }
}

pub fn with_classifier(weights: Weights, weight: &Tensor, bias: &Tensor) -> Result<Weights> {
    weights.with_bytes(safetensors::serialize([("classifier.weight", weight), ("classifier.bias", bias)], None)?)
}

/// What an earlier run recorded in `out`, if anything.
pub fn earlier_record(out: &Path) -> Option<Record> {
    Record::of(&read_json(&out.join("config.json")).ok()?).ok()?
}
