//! Loads the models that the settings name.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::checkpoint::{Checkpoint, Network, Role};
use super::detection::Detectors;
use super::memory::{self, MIB, Need};
use super::options::GenerationDefaults;
use super::prompt::Prompter;
use super::weak::{BUNDLED_ADAPTER, WeakRecipe};
use crate::cache::BLOCK_TOKENS;
use crate::config::{Device, ModelSettings};
use crate::engine::{BatchLimits, Models};
use crate::kernels::pool;
use crate::model::Placement;

/// The default for the most tokens in a step: for our decoder on the CPU, and for a GPU or mistral.rs.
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
                    settings.dtype,
                    settings.engine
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

pub fn load(settings: &ModelSettings) -> Result<Loaded> {
    let threads = pool::start(settings.threads.map(Into::into));
    // Before any download, so that a missing GPU shows at once.
    let placement = Placement::open(settings.device, settings.quant, false)?;
    let manner = (settings.engine, settings.dtype);
    let (original, reader) = Checkpoint::open(&settings.model, manner, |_| Ok(placement.clone()))?;
    ensure!(settings.weak_device.is_none() || settings.weak_model.is_some(), "--weak-device needs --weak-model");
    let weak_device = settings.weak_device.unwrap_or(if placement.is_gpu() { settings.device } else { Device::Cpu });
    let place_weak = |may_overlap| Placement::open(weak_device, settings.quant, may_overlap);
    let (weak, weak_reader) =
        settings.weak_model.as_deref().map(|name| Checkpoint::open(name, manner, place_weak)).transpose()?.unzip();
    let vocabulary = reader.tokenizer.pieces().len().min(original.outline().vocabulary);
    if let Some((weak, weak_reader)) = weak.as_ref().zip(weak_reader.as_ref()) {
        let pair = || format!("`{}` cannot be the weak model of `{}`", weak.name, original.name);
        reader.tokenizer.require_same_ids(&weak_reader.tokenizer).with_context(pair)?;
        ensure!(weak.outline().vocabulary >= vocabulary, "{}: its `vocab_size` is below {vocabulary}", pair());
    }
    if reader.template.is_stand_in() {
        tracing::warn!("{} has no chat template, so chats are laid out as `User:` and `Assistant:`", original.name);
    }
    let defaults = GenerationDefaults::load(&original.papers, &reader, vocabulary)?;

    let detectors = Detectors::load(settings, &placement)?;
    let recipe = WeakRecipe::new(settings);
    let weak_adapter = match recipe.is_bundled {
        true => Some(original.embedded_factors(BUNDLED_ADAPTER)?),
        false => original.factors(settings.weak_adapter.as_deref().filter(|_| weak.is_none()))?,
    };
    // Whatever the weak model is, `documents` and detection read the original twice.
    let role = Role { adapter: original.factors(settings.adapter.as_deref())?, weak_adapter, streams: 2 };
    let mut cast = vec![(original, role)];
    if let Some(weak) = weak {
        let role = Role { adapter: weak.factors(settings.weak_adapter.as_deref())?, weak_adapter: None, streams: 1 };
        cast.push((weak, role));
    }
    let needs: Vec<_> = cast.iter().map(|(checkpoint, role)| checkpoint.need(role)).collect();
    memory::require_room(&needs)?;
    let weight_bytes: usize = needs.iter().map(Need::total).sum();
    let places = needs.iter().map(|need| need.placement.describe()).collect::<Result<Vec<_>>>()?;

    let is_native = cast.iter().all(|(checkpoint, _)| checkpoint.is_native());
    let on_gpu = is_native && needs.iter().all(|need| need.placement.is_gpu());
    let limits = BatchLimits {
        tokens: settings.max_batch_tokens.map_or(BATCH_TOKENS[usize::from(on_gpu || !is_native)], Into::into),
        running: if is_native { settings.max_running.get() } else { 1 },
        waiting: settings.max_queue,
        // Only our CPU kernels give a row the same logits in any batch.
        drafts: if is_native && needs.iter().all(|need| !need.placement.is_gpu()) { settings.draft_tokens } else { 0 },
    };
    let trained = cast.iter().map(|(checkpoint, _)| checkpoint.outline().context);
    let wanted = trained.chain(settings.max_context.map(Into::into)).min().unwrap_or_default();
    let networks = cast.into_iter().map(|(checkpoint, role)| checkpoint.into_network(role));
    let mut networks = networks.collect::<Result<Vec<_>>>()?;
    let mut paged: Vec<_> = networks.iter_mut().filter_map(Network::paged).collect();
    let blocks = memory::size_caches(&mut paged, settings, limits, wanted)?;
    let context = wanted.min(memory::longest_request(blocks));
    if context < wanted {
        tracing::warn!("the KV cache limits the context to {context} of {wanted} tokens; raise --kv-cache-mb for more");
    }
    tracing::info!(
        weights_mib = weight_bytes / MIB,
        kv_cache_mib = blocks * paged.iter().map(|model| model.block_bytes()).sum::<usize>() / MIB,
        kv_cache_tokens = blocks * BLOCK_TOKENS,
        context,
        weak = recipe.label,
        weak_device = places.get(1),
        threads,
        "loaded {} on {}",
        settings.model,
        places[0],
    );

    let mut models = networks.into_iter().map(Network::into_model);
    let original = models.next().context("there is always an original")?;
    let models = Models { original, checkpoint: models.next(), blocks, vocabulary, on_gpu, is_paged: is_native };
    let checkpoint = weak_reader.filter(|reader| !reader.template.is_stand_in());
    let prompter = Prompter { original: reader, checkpoint, recipe, context, vocabulary };
    Ok(Loaded { models, limits, detectors, identity: Identity::of(settings), prompter, defaults })
}
