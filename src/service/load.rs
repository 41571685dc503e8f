//! Loads the models that the settings name.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::DType;

use super::detection::Detectors;
use super::memory::{self, MIB};
use super::options::GenerationDefaults;
use super::prompt::{Prompter, Reader};
use super::weak::{BUNDLED_ADAPTER, WeakRecipe};
use crate::cache::BLOCK_TOKENS;
use crate::config::{Device, Dtype, ModelSettings};
use crate::engine::{BatchLimits, Models};
use crate::files::Papers;
use crate::kernels::pool;
use crate::model::adapter::{Adapter, peft};
use crate::model::config::DecoderConfig;
use crate::model::decoder::Decoder;
use crate::model::weights::Weights;
use crate::model::{LanguageModel, PagedModel, Placement, hub, papers};

/// The default for the most tokens in a step, on the CPU and on a GPU.
const BATCH_TOKENS: [usize; 2] = [240, 2048];

pub struct Loaded {
    pub models: Models,
    pub(super) limits: BatchLimits,
    pub detectors: Detectors,
    pub(super) identity: Identity,
    pub(super) prompter: Prompter,
    pub(super) defaults: GenerationDefaults,
}

/// Text that differs whenever the networks do, for naming results that are kept.
#[derive(Debug)]
pub struct Identity {
    pub original: String,
    pub weak: String,
    pub detector: String,
}

impl Identity {
    pub fn of(settings: &ModelSettings) -> Self {
        // A folder can be trained over in place, so its files' times count too.
        let stamp = |name: &Option<String>| {
            let inside = name.iter().flat_map(std::fs::read_dir).flatten().flatten().map(|file| file.path());
            let files = inside.chain(name.iter().map(PathBuf::from).filter(|path| path.is_file()));
            (name.clone(), files.filter_map(|file| file.metadata().ok()?.modified().ok()).max())
        };
        Self {
            original: format!(
                "{:?}",
                (
                    stamp(&Some(settings.model.clone())),
                    stamp(&settings.adapter),
                    settings.quant,
                    settings.device,
                    settings.dtype
                )
            ),
            weak: format!(
                "{:?}",
                (
                    env!("CARGO_PKG_VERSION"),
                    stamp(&settings.weak_model),
                    stamp(&settings.weak_adapter),
                    &settings.weak_prompt
                )
            ),
            detector: format!("{:?}", (stamp(&settings.detector), settings.detector_layout)),
        }
    }
}

/// A checkpoint whose small files have been read. Faults in those show before any weights are packed.
pub struct Checkpoint<'a> {
    name: &'a str,
    /// A folder, or a GGUF file.
    path: PathBuf,
    papers: Papers,
    pub config: DecoderConfig,
    pub placement: Placement,
}

impl<'a> Checkpoint<'a> {
    /// `place` is told whether the checkpoint came quantized.
    pub fn open(name: &'a str, dtype: Dtype, place: impl FnOnce(bool) -> Result<Placement>) -> Result<(Self, Reader)> {
        let path = hub::language_model(name)?;
        let read = || {
            let papers = papers::read(&path)?;
            anyhow::Ok((DecoderConfig::read(&papers)?, Reader::load(&papers)?, papers))
        };
        let (config, reader, papers) = read().with_context(|| format!("cannot load the model `{name}`"))?;
        let placement = place(config.quantization.is_some())?.computing_in(match dtype {
            Dtype::Auto => config.dtype,
            Dtype::Bf16 => DType::BF16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
        });
        ensure!(
            config.quantization.is_none() || placement.is_gpu(),
            "`{name}` has a `quantization_config`, which runs on a GPU only; name the unquantized model"
        );
        if [config.hidden, config.intermediate].iter().any(|&inputs| placement.quant_of(inputs) != placement.quant) {
            tracing::warn!("matrices of `{name}` whose width is no multiple of 256 stay unquantized on a GPU");
        }
        Ok((Self { name, path, papers, config, placement }, reader))
    }

    fn weights(&self) -> Result<Weights> {
        let mut weights =
            Weights::of_model(&self.path).with_context(|| format!("cannot load the model `{}`", self.name))?;
        if self.config.has_unit_head {
            weights.normalize_rows("lm_head.weight");
        }
        Ok(weights.quantized_by(self.config.quantization.clone()))
    }

    /// The bytes that these checkpoints will take. It fails unless they fit together.
    pub fn require_room(checkpoints: &[&Self]) -> Result<usize> {
        let sizes = checkpoints.iter().map(|it| Ok((it.name, it.weights()?.held_bytes(&it.placement), &it.placement)));
        let sizes = sizes.collect::<Result<Vec<_>>>()?;
        memory::require_room(&sizes).map(|()| sizes.iter().map(|(_, bytes, _)| bytes).sum())
    }

    fn adapter(&self, name: Option<&str>) -> Result<Option<Adapter>> {
        let load = |name: &str| {
            let factors = peft::read(&hub::adapter_folder(name)?, &self.path, &self.config);
            factors
                .and_then(|factors| Adapter::new(&self.config, &factors, &self.placement))
                .context(format!("cannot load the adapter `{name}`"))
        };
        name.map(load).transpose()
    }

    pub fn decoder(&self, adapter: Option<&str>) -> Result<Decoder> {
        Decoder::load(&self.weights()?, self.config.clone(), self.placement.clone(), self.adapter(adapter)?)
            .with_context(|| format!("cannot load the model `{}`", self.name))
    }
}

pub fn load(settings: &ModelSettings) -> Result<Loaded> {
    let threads = pool::start(settings.threads.map(Into::into));
    // Before any download, so that a missing GPU shows at once.
    let placement = Placement::open(settings.device, settings.quant, false)?;
    let (original, reader) = Checkpoint::open(&settings.model, settings.dtype, |_| Ok(placement.clone()))?;
    ensure!(settings.weak_device.is_none() || settings.weak_model.is_some(), "--weak-device needs --weak-model");
    let weak_device = settings.weak_device.unwrap_or(if placement.is_gpu() { settings.device } else { Device::Cpu });
    // Some kernels for quantized checkpoints always run on the default stream.
    let place_weak = |is_quantized: bool| Placement::open(weak_device, settings.quant, !is_quantized);
    let (weak, weak_reader) = settings
        .weak_model
        .as_deref()
        .map(|name| Checkpoint::open(name, settings.dtype, place_weak))
        .transpose()?
        .unzip();
    let vocabulary = reader.tokenizer.pieces().len().min(original.config.vocabulary);
    if let Some((weak, weak_reader)) = weak.as_ref().zip(weak_reader.as_ref()) {
        let pair = || format!("`{}` cannot be the weak model of `{}`", weak.name, original.name);
        reader.tokenizer.require_same_ids(&weak_reader.tokenizer).with_context(pair)?;
        ensure!(weak.config.vocabulary >= vocabulary, "{}: its `vocab_size` is below {vocabulary}", pair());
    }
    if reader.template.is_stand_in() {
        tracing::warn!("{} has no chat template, so chats are laid out as `User:` and `Assistant:`", original.name);
    }
    let defaults = GenerationDefaults::load(&original.papers, &reader, vocabulary)?;

    let detectors = Detectors::load(settings, &placement)?;
    let checkpoints: Vec<_> = [&original].into_iter().chain(&weak).collect();
    let weight_bytes = Checkpoint::require_room(&checkpoints)?;
    let recipe = WeakRecipe::new(settings);
    let weak_adapter = match recipe.is_bundled {
        true => {
            let factors = peft::read_embedded(BUNDLED_ADAPTER, &original.path, &original.config)?;
            Some(Adapter::new(&original.config, &factors, &original.placement)?)
        }
        false => original.adapter(settings.weak_adapter.as_deref().filter(|_| weak.is_none()))?,
    };
    let mut models = vec![PagedModel::new(original.decoder(settings.adapter.as_deref())?, weak_adapter, 1)?];
    if let Some(weak) = &weak {
        models.push(PagedModel::new(weak.decoder(settings.weak_adapter.as_deref())?, None, 1)?);
    }

    let on_gpu = checkpoints.iter().all(|checkpoint| checkpoint.placement.is_gpu());
    let limits = BatchLimits {
        tokens: settings.max_batch_tokens.map_or(BATCH_TOKENS[usize::from(on_gpu)], Into::into),
        running: settings.max_running.get(),
        waiting: settings.max_queue,
    };
    let trained = checkpoints.iter().map(|checkpoint| checkpoint.config.context);
    let wanted = trained.chain(settings.max_context.map(Into::into)).min().unwrap_or_default();
    let blocks = memory::size_caches(&mut models, settings, limits, wanted)?;
    let context = wanted.min(memory::longest_request(blocks));
    if context < wanted {
        tracing::warn!("the KV cache limits the context to {context} of {wanted} tokens; raise --kv-cache-mb for more");
    }
    tracing::info!(
        weights_mib = weight_bytes / MIB,
        kv_cache_mib = blocks * models.iter().map(PagedModel::block_bytes).sum::<usize>() / MIB,
        kv_cache_tokens = blocks * BLOCK_TOKENS,
        context,
        weak = recipe.label,
        weak_device = weak.as_ref().map(|weak| weak.placement.describe()).transpose()?,
        threads,
        "loaded {} on {}",
        settings.model,
        original.placement.describe()?,
    );

    let mut models = models.into_iter().map(|model| Box::new(model) as Box<dyn LanguageModel>);
    let original = models.next().context("there is always an original")?;
    let models = Models { original, checkpoint: models.next(), blocks, vocabulary, on_gpu };
    let checkpoint = weak_reader.filter(|reader| !reader.template.is_stand_in());
    let prompter = Prompter { original: reader, checkpoint, recipe, context, vocabulary };
    Ok(Loaded { models, limits, detectors, identity: Identity::of(settings), prompter, defaults })
}
