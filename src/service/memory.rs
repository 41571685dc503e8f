//! Whether the networks fit, and how much is left for their KV cache.

use anyhow::{Context, Result, ensure};

use crate::cache::BLOCK_TOKENS;
use crate::config::{ModelSettings, Quant};
use crate::engine::BatchLimits;
use crate::model::{PagedModel, Placement};

pub const MIB: usize = 1 << 20;
const LARGEST_DEFAULT_CACHE: usize = 4096 * MIB;
const FEWEST_BLOCKS: usize = 4;
/// Of a GPU's free memory after the warm-up, one part in this many is left for mixed steps and a detector's passes.
const GPU_SPARE_PARTS: usize = 16;

fn gib(bytes: usize) -> String {
    format!("{:.1} GiB", bytes as f64 / (1024 * MIB) as f64)
}

fn shares_memory(a: &Placement, b: &Placement) -> bool {
    a.device.location() == b.device.location()
}

/// The memory that a network's weights will take.
pub struct Need<'a> {
    pub name: &'a str,
    pub bytes: usize,
    pub copies: usize,
    pub placement: &'a Placement,
}

impl Need<'_> {
    pub fn total(&self) -> usize {
        self.bytes * self.copies
    }

    fn describe(&self) -> String {
        let copies = (self.copies > 1).then(|| format!(" for the {} copies that mistral.rs holds", self.copies));
        format!("`{}` needs {}{}", self.name, gib(self.total()), copies.unwrap_or_default())
    }
}

/// Refuses, before any weights are read, networks that cannot fit.
pub fn require_room(needs: &[Need]) -> Result<()> {
    for Need { placement, .. } in needs {
        let together: Vec<_> = needs.iter().filter(|other| shares_memory(placement, other.placement)).collect();
        let free = placement.free_bytes()?;
        let sizes: Vec<_> = together.iter().map(|need| need.describe()).collect();
        let remedies = [
            (placement.quant == Quant::None, "--quant q8"),
            (placement.quant != Quant::Q4, "--quant q4"),
            (together.len() > 1 && placement.is_gpu(), "--weak-device on another GPU"),
            (together.len() > 1, "--weak-adapter in place of --weak-model"),
            (true, "a smaller model"),
        ];
        let remedies: Vec<_> = remedies.iter().filter(|(helps, _)| *helps).map(|(_, remedy)| *remedy).collect();
        ensure!(
            together.iter().map(|need| need.total()).sum::<usize>() <= free,
            "{}, but {} has {} free; try {}",
            sizes.join(" and "),
            placement.describe()?,
            gib(free),
            remedies.join(", or "),
        );
    }
    Ok(())
}

/// The most tokens that a request may have, if both its streams must fit in `blocks`.
pub fn longest_request(blocks: usize) -> usize {
    blocks / 2 * BLOCK_TOKENS
}

/// Gives every model a store of the same number of blocks, and returns it.
pub fn size_caches(
    models: &mut [&mut PagedModel],
    settings: &ModelSettings,
    limits: BatchLimits,
    context: usize,
) -> Result<usize> {
    if models.is_empty() {
        // mistral.rs holds its own cache, so the blocks only count one request's tokens.
        return Ok(2 * context.div_ceil(BLOCK_TOKENS));
    }
    // What would fit now bounds the context that a warm-up need try.
    let context = context.min(longest_request(affordable_blocks(models, settings)?));
    for model in models.iter_mut().filter(|model| model.decoder().placement.is_gpu()) {
        model
            .warm_up(limits.tokens, 2 * limits.running, context)
            .context("the largest step failed; if memory ran out, lower --max-batch-tokens or --max-context")?;
    }
    let blocks = affordable_blocks(models, settings)?;
    models.iter_mut().try_for_each(|model| model.resize(blocks)).map(|()| blocks)
}

fn affordable_blocks(models: &[&mut PagedModel], settings: &ModelSettings) -> Result<usize> {
    let mut blocks = usize::MAX;
    for placement in models.iter().map(|model| &model.decoder().placement) {
        let free = placement.free_bytes()?;
        let budget = match settings.kv_cache_mb {
            Some(mib) => mib.get().saturating_mul(MIB),
            None if placement.is_gpu() => free - free / GPU_SPARE_PARTS,
            None => (free / 4).min(LARGEST_DEFAULT_CACHE),
        };
        let together = models.iter().filter(|model| shares_memory(placement, &model.decoder().placement));
        blocks = blocks.min(budget / together.map(|model| model.block_bytes()).sum::<usize>());
        let remedy = if settings.kv_cache_mb.is_some() {
            "raise --kv-cache-mb"
        } else {
            "free some memory, or try a smaller model"
        };
        ensure!(blocks >= FEWEST_BLOCKS, "a KV cache of {} MiB is too small for this model; {remedy}", budget / MIB);
    }
    Ok(blocks)
}
