//! Loads the models that the settings name, and sizes their KV cache.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::detection::Detectors;
use super::options::GenerationDefaults;
use super::prompt::{Prompter, Reader};
use super::weak::{BUNDLED_ADAPTER, WeakRecipe};
use crate::cache::BLOCK_TOKENS;
use crate::config::{ModelSettings, Quant};
use crate::engine::Models;
use crate::kernels::{Isa, pool};
use crate::model::adapter::{Adapter, peft};
use crate::model::config::DecoderConfig;
use crate::model::decoder::Decoder;
use crate::model::{LanguageModel, PagedModel, cache_precision, hub};

const MIB: usize = 1 << 20;
const LARGEST_DEFAULT_CACHE: usize = 4096 * MIB;

pub struct Loaded {
    pub models: Models,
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
            let files = name.iter().flat_map(std::fs::read_dir).flatten().flatten();
            (name.clone(), files.filter_map(|file| file.metadata().ok()?.modified().ok()).max())
        };
        Self {
            original: format!(
                "{:?}",
                (stamp(&Some(settings.model.clone())), stamp(&settings.adapter), settings.quant == Quant::None)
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
    folder: PathBuf,
    pub config: DecoderConfig,
}

impl<'a> Checkpoint<'a> {
    pub fn open(name: &'a str) -> Result<(Self, Reader)> {
        let folder = hub::model_folder(name)?;
        let read = |folder: &Path| anyhow::Ok((DecoderConfig::load(folder)?, Reader::load(folder)?));
        let (config, reader) = read(&folder).with_context(|| format!("cannot load the model `{name}`"))?;
        Ok((Self { name, folder, config }, reader))
    }

    fn adapter(&self, name: Option<&str>) -> Result<Option<Adapter>> {
        let load = |name: &str| {
            let factors = peft::read(&hub::adapter_folder(name)?, &self.folder, &self.config);
            factors
                .and_then(|factors| Adapter::new(&self.config, &factors))
                .context(format!("cannot load the adapter `{name}`"))
        };
        name.map(load).transpose()
    }

    pub fn decoder(&self, adapter: Option<&str>, settings: &ModelSettings) -> Result<Decoder> {
        Decoder::load(&self.folder, self.config.clone(), settings.quant, self.adapter(adapter)?)
            .with_context(|| format!("cannot load the model `{}`", self.name))
    }
}

pub fn load(settings: &ModelSettings) -> Result<Loaded> {
    let threads = pool::start(settings.threads.map(Into::into));
    let (original, reader) = Checkpoint::open(&settings.model)?;
    let (weak, weak_reader) = settings.weak_model.as_deref().map(Checkpoint::open).transpose()?.unzip();
    let vocabulary = reader.tokenizer.pieces().len().min(original.config.vocabulary);
    if let Some((weak, weak_reader)) = weak.as_ref().zip(weak_reader.as_ref()) {
        let pair = || format!("`{}` cannot be the weak model of `{}`", weak.name, original.name);
        reader.tokenizer.require_same_ids(&weak_reader.tokenizer).with_context(pair)?;
        ensure!(weak.config.vocabulary >= vocabulary, "{}: its `vocab_size` is below {vocabulary}", pair());
    }
    if reader.template.is_stand_in() {
        tracing::warn!("{} has no chat template, so chats are laid out as `User:` and `Assistant:`", original.name);
    }
    let defaults = GenerationDefaults::load(&original.folder, &reader, vocabulary)?;

    let detectors = Detectors::load(settings)?;
    let recipe = WeakRecipe::new(settings);
    let weak_adapter = match recipe.is_bundled {
        true => Some(Adapter::new(
            &original.config,
            &peft::read_embedded(BUNDLED_ADAPTER, &original.folder, &original.config)?,
        )?),
        false => original.adapter(settings.weak_adapter.as_deref().filter(|_| weak.is_none()))?,
    };
    let mut networks = vec![(original.decoder(settings.adapter.as_deref(), settings)?, weak_adapter)];
    if let Some(weak) = &weak {
        networks.push((weak.decoder(settings.weak_adapter.as_deref(), settings)?, None));
    }

    let precision = cache_precision(settings.quant);
    let block_bytes =
        |(decoder, adapter): &(_, Option<_>)| PagedModel::block_bytes(decoder, adapter.as_ref(), precision);
    let budget = settings.kv_cache_mb.map_or_else(default_cache_bytes, |mib| mib.get().saturating_mul(MIB));
    let blocks = budget / networks.iter().map(block_bytes).sum::<usize>();
    ensure!(blocks >= 4, "a KV cache of {} MiB is too small for this model; raise --kv-cache-mb", budget / MIB);
    let trained = networks.iter().map(|(decoder, _)| decoder.config.context);
    let wanted = trained.chain(settings.max_context.map(Into::into)).min().unwrap_or_default();
    // Any one request must fit, with both its streams.
    let context = wanted.min(blocks / 2 * BLOCK_TOKENS);
    if context < wanted {
        tracing::warn!("the KV cache limits the context to {context} of {wanted} tokens; raise --kv-cache-mb for more");
    }
    tracing::info!(
        weights_mib = networks.iter().map(|(decoder, _)| decoder.weight_bytes()).sum::<usize>() / MIB,
        kv_cache_mib = budget / MIB,
        kv_cache_tokens = blocks * BLOCK_TOKENS,
        context,
        weak = recipe.label,
        threads,
        kernels = Isa::best().name(),
        "loaded {} on the CPU",
        settings.model,
    );

    let mut models = networks.into_iter().map(|(decoder, adapter)| {
        PagedModel::new(decoder, adapter, blocks, precision).map(|model| Box::new(model) as Box<dyn LanguageModel>)
    });
    let original = models.next().context("there is always an original")??;
    let models = Models { original, checkpoint: models.next().transpose()?, blocks, vocabulary };
    let checkpoint = weak_reader.filter(|reader| !reader.template.is_stand_in());
    let prompter = Prompter { original: reader, checkpoint, recipe, context, vocabulary };
    Ok(Loaded { models, detectors, identity: Identity::of(settings), prompter, defaults })
}

fn default_cache_bytes() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A container's page cache counts as used, so its own free figure would be too low.
    let in_container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    (system.available_memory().min(in_container) as usize / 4).min(LARGEST_DEFAULT_CACHE)
}
