//! A paged KV store, on whichever device the network runs.

use anyhow::{Context, Result};
use candle_core::Tensor;

use super::{Placement, gpu, ops};
use crate::kernels::attention::{BLOCK_TOKENS, Heads, KvStore, Reach, Span};

pub enum Store {
    Host(KvStore),
    Resident(gpu::Store),
}

impl Store {
    pub fn block_bytes(heads: Heads, layers: usize, placement: &Placement) -> usize {
        match placement.is_gpu() {
            true => 2 * layers * heads.key_values * heads.size * BLOCK_TOKENS * placement.dtype.size_in_bytes(),
            false => KvStore::block_bytes(heads, layers, placement.precision()),
        }
    }

    pub fn new(heads: Heads, layers: usize, blocks: usize, placement: &Placement) -> Result<Self> {
        match placement.is_gpu() {
            true => gpu::Store::new(heads, layers, blocks, placement).map(Self::Resident),
            false => Ok(Self::Host(KvStore::new(heads, layers, blocks, placement.precision())?)),
        }
        .context("cannot make the KV cache; lower --kv-cache-mb")
    }

    /// Stores the keys and values in rows of fused projections.
    pub fn write(&mut self, fused: &Tensor, spans: &[Span]) -> candle_core::Result<()> {
        match self {
            Self::Host(store) => ops::with_values(fused, |fused| store.write(fused, spans)),
            Self::Resident(store) => store.write(fused, spans),
        }
    }

    /// Attends with the queries that open each of `rows`. There must be at least one.
    pub fn attend(&mut self, rows: &Tensor, spans: &[Span], reach: Reach) -> candle_core::Result<Tensor> {
        match self {
            Self::Host(store) => {
                let width = rows.dim(1)?;
                let attended = ops::with_values(rows, |rows| store.attend((rows, width), spans, reach))?;
                let queries: usize = spans.iter().map(|span| span.queries).sum();
                let width = attended.len() / queries;
                ops::from_rows(attended, width)
            }
            Self::Resident(store) => store.attend(rows, spans, reach),
        }
    }
}

/// Gives each sequence of these lengths blocks of its own, and counts them all.
pub fn private_blocks(lengths: impl Iterator<Item = usize>) -> (Vec<Vec<u32>>, usize) {
    let mut ids = 0..;
    let tables = lengths.map(|length| ids.by_ref().take(length.div_ceil(BLOCK_TOKENS)).collect()).collect();
    (tables, ids.start as usize)
}

/// The spans of whole sequences that lie one after another, each given as `(length, queries)`.
pub fn whole_spans<'a>(sequences: &[(usize, usize)], tables: &'a [Vec<u32>], layer: usize) -> Vec<Span<'a>> {
    let mut end = 0;
    let span = |(&(length, queries), blocks): (&(usize, usize), &'a Vec<u32>)| {
        end += length;
        Span { rows: end - length..end, start: 0, queries, layer, blocks }
    };
    sequences.iter().zip(tables).map(span).collect()
}
