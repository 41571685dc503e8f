//! A checkpoint whose small files have been read. Faults in those show before any weights are packed.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use serde_json::Value;

use super::memory::{self, Need};
use super::prompt::Reader;
use crate::config::{Dtype, EngineKind, Quant};
use crate::files::Papers;
use crate::model::adapter::{Adapter, FactorsByModule, peft};
use crate::model::config::{DecoderConfig, Outline};
use crate::model::decoder::Decoder;
use crate::model::foreign::{ForeignConfig, ForeignModel};
use crate::model::weights::Weights;
use crate::model::{LanguageModel, PagedModel, Placement, hub, papers};

pub struct Checkpoint<'a> {
    pub name: &'a str,
    /// A folder, or a GGUF file.
    path: PathBuf,
    pub(super) papers: Papers,
    config: Config,
    weights: Weights,
    pub placement: Placement,
}

enum Config {
    Native(DecoderConfig),
    Foreign(ForeignConfig),
}

impl Config {
    fn parse(json: &Value, engine: EngineKind) -> Result<Self> {
        match engine {
            EngineKind::Auto if DecoderConfig::has_architecture(json) => DecoderConfig::parse(json).map(Self::Native),
            EngineKind::Native => DecoderConfig::parse(json).map(Self::Native),
            EngineKind::Auto | EngineKind::Mistralrs => ForeignConfig::parse(json).map(Self::Foreign),
        }
    }

    fn outline(&self) -> Outline {
        match self {
            Self::Native(config) => config.outline,
            Self::Foreign(config) => config.outline,
        }
    }
}

pub(super) enum Network {
    Native(Box<PagedModel>),
    Foreign(ForeignModel),
}

impl Network {
    pub fn paged(&mut self) -> Option<&mut PagedModel> {
        if let Self::Native(model) = self { Some(model) } else { None }
    }

    pub fn into_model(self) -> Box<dyn LanguageModel> {
        match self {
            Self::Native(model) => model,
            Self::Foreign(model) => Box::new(model),
        }
    }
}

/// What a checkpoint is loaded with.
pub(super) struct Role {
    /// Applies to every stream.
    pub adapter: Option<FactorsByModule>,
    pub weak_adapter: Option<FactorsByModule>,
    /// How many streams of one request may read it without the weak adapter.
    pub streams: usize,
}

impl Role {
    /// The adapters in each copy of the weights that mistral.rs needs.
    fn copies(&self) -> Vec<Vec<&FactorsByModule>> {
        let plain = vec![self.adapter.iter().collect(); self.streams];
        plain
            .into_iter()
            .chain(self.weak_adapter.iter().map(|weak| self.adapter.iter().chain([weak]).collect()))
            .collect()
    }
}

impl<'a> Checkpoint<'a> {
    /// `place` is told whether the network may have a GPU stream of its own.
    pub fn open(
        name: &'a str,
        (engine, dtype): (EngineKind, Dtype),
        place: impl FnOnce(bool) -> Result<Placement>,
    ) -> Result<(Self, Reader)> {
        let path = hub::language_model(name)?;
        let read = || {
            ensure!(engine != EngineKind::Mistralrs || path.is_dir(), "a GGUF file needs --engine native or auto");
            let papers = papers::read(&path)?;
            let config = Config::parse(&papers.optional_json("config.json")?, engine).context("config.json")?;
            anyhow::Ok((config, Reader::load(&papers)?, papers, Weights::of_model(&path)?))
        };
        let (config, reader, papers, mut weights) =
            read().with_context(|| format!("cannot load the model `{name}`"))?;
        let outline = config.outline();
        // Some of mistral.rs's kernels always run on the default stream.
        let may_overlap = !outline.is_quantized && matches!(config, Config::Native(_));
        let mut placement = place(may_overlap)?.computing_in(match dtype {
            Dtype::Auto => outline.dtype,
            Dtype::Bf16 => DType::BF16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
        });
        ensure!(
            !outline.is_quantized || placement.is_gpu(),
            "`{name}` has a `quantization_config`, which runs on a GPU only; name the unquantized model"
        );
        match &config {
            Config::Native(config) => {
                if [config.hidden, config.intermediate]
                    .iter()
                    .any(|&inputs| placement.quant_of(inputs) != placement.quant)
                {
                    tracing::warn!("matrices of `{name}` whose width is no multiple of 256 stay unquantized on a GPU");
                }
                if config.has_unit_head {
                    weights.normalize_rows("lm_head.weight");
                }
                weights = weights.quantized_by(config.quantization.clone());
            }
            // Its quantized kernels are slower on the CPU than its plain ones.
            Config::Foreign(_) if !placement.is_chosen => placement.quant = Quant::None,
            Config::Foreign(_) => {}
        }
        Ok((Self { name, path, papers, config, weights, placement }, reader))
    }

    pub fn outline(&self) -> Outline {
        self.config.outline()
    }

    pub(super) fn is_native(&self) -> bool {
        matches!(self.config, Config::Native(_))
    }

    pub(super) fn need(&self, role: &Role) -> Need<'_> {
        let bytes = self.weights.held_bytes(&self.placement, self.is_native() && !self.placement.is_gpu());
        let copies = if self.is_native() { 1 } else { role.copies().len() };
        Need { name: self.name, bytes, copies, placement: &self.placement }
    }

    fn host(&self) -> peft::Host<'_> {
        match &self.config {
            Config::Native(config) => peft::Host::decoder(&self.path, config),
            Config::Foreign(_) => peft::Host::layers_of(&self.path, &self.weights),
        }
    }

    pub(super) fn factors(&self, adapter: Option<&str>) -> Result<Option<FactorsByModule>> {
        let read = |name: &str| {
            peft::read(&hub::adapter_folder(name)?, &self.host()).context(format!("cannot load the adapter `{name}`"))
        };
        adapter.map(read).transpose()
    }

    pub(super) fn embedded_factors(&self, files: (&str, &'static [u8])) -> Result<FactorsByModule> {
        peft::read_embedded(files, &self.host())
    }

    /// The decoder alone, for training.
    pub fn into_decoder(self, adapter: Option<&str>) -> Result<Decoder> {
        let Config::Native(config) = &self.config else { bail!("mistral.rs cannot train `{}`", self.name) };
        let role = Role { adapter: self.factors(adapter)?, weak_adapter: None, streams: 1 };
        memory::require_room(&[self.need(&role)])?;
        self.load_decoder(config, &role).with_context(|| format!("cannot load the model `{}`", self.name))
    }

    fn fuse(&self, config: &DecoderConfig, factors: Option<&FactorsByModule>) -> Result<Option<Adapter>> {
        factors.map(|factors| Adapter::new(config, factors, &self.placement)).transpose()
    }

    fn load_decoder(&self, config: &DecoderConfig, role: &Role) -> Result<Decoder> {
        Decoder::load(&self.weights, config.clone(), self.placement.clone(), self.fuse(config, role.adapter.as_ref())?)
    }

    /// It lets go of the checkpoint's files.
    pub(super) fn into_network(self, role: Role) -> Result<Network> {
        let load = || match &self.config {
            Config::Native(config) => {
                let weak_adapter = self.fuse(config, role.weak_adapter.as_ref())?;
                Ok(Network::Native(PagedModel::new(self.load_decoder(config, &role)?, weak_adapter, 1)?.into()))
            }
            Config::Foreign(config) => {
                let copies = role.copies();
                tracing::warn!(
                    copies_of_the_weights = copies.len(),
                    "{} runs on mistral.rs, which serves one request at a time, and holds the weights once a stream",
                    self.name,
                );
                ForeignModel::load(&self.path, config, &self.placement, &copies).map(Network::Foreign)
            }
        };
        load().with_context(|| format!("cannot load the model `{}`", self.name))
    }
}
