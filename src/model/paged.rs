//! The decoder over a paged KV cache, with original and weak rows in one batch.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use super::adapter::Adapter;
use super::decoder::{Decoder, WeakRows};
use super::store::Store;
use super::{Chunk, LanguageModel, Place, Readout, View, ops};
use crate::kernels::attention::{BLOCK_TOKENS, Reach, Span};

pub struct PagedModel {
    decoder: Decoder,
    weak_adapter: Option<Adapter>,
    /// The layer at which [`View::Both`] forks. The store has a second copy of each layer from there up.
    fork: Option<usize>,
    store: Store,
}

/// A chunk's rows in the batch. A chunk that forks has two lanes.
struct Lane {
    chunk: usize,
    adapted: bool,
    forked: bool,
    rows: Range<usize>,
}

impl PagedModel {
    /// Its store holds `blocks`, until [`Self::resize`].
    pub fn new(decoder: Decoder, weak_adapter: Option<Adapter>, blocks: usize) -> Result<Self> {
        let store = new_store(&decoder, weak_adapter.as_ref(), blocks)?;
        Ok(Self { fork: fork_layer(weak_adapter.as_ref()), decoder, weak_adapter, store })
    }

    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    pub fn block_bytes(&self) -> usize {
        let layers = stored_layers(&self.decoder, self.weak_adapter.as_ref());
        Store::block_bytes(self.decoder.config.heads, layers, &self.decoder.placement)
    }

    /// Replaces the store with an empty one.
    pub fn resize(&mut self, blocks: usize) -> Result<()> {
        self.store = new_store(&self.decoder, self.weak_adapter.as_ref(), blocks)?;
        Ok(())
    }

    /// Runs the largest step that there can be, at the end of the longest context, so that its memory is taken.
    pub fn warm_up(&mut self, tokens: usize, outputs: usize, context: usize) -> Result<()> {
        let (tokens, blocks) = (vec![0; tokens.min(context)], vec![0; context.div_ceil(BLOCK_TOKENS)]);
        let (outputs, view) = (outputs.min(tokens.len()), if self.shares_trunk() { View::Both } else { View::Base });
        let chunk = Chunk { tokens: &tokens, start: context - tokens.len(), blocks: &blocks, view, outputs };
        let places: Vec<_> = (0..outputs).map(|output| Place { chunk: 0, output, adapted: false }).collect();
        self.forward(&[chunk])?.logits(&places).map(drop)
    }

    fn weak_rows(&self, first: usize) -> WeakRows<'_> {
        self.weak_adapter.as_ref().map(|adapter| (adapter, first))
    }
}

fn new_store(decoder: &Decoder, weak_adapter: Option<&Adapter>, blocks: usize) -> Result<Store> {
    Store::new(decoder.config.heads, stored_layers(decoder, weak_adapter), blocks, &decoder.placement)
}

fn fork_layer(weak_adapter: Option<&Adapter>) -> Option<usize> {
    weak_adapter.map(Adapter::first_layer).filter(|&layer| layer > 0)
}

fn stored_layers(decoder: &Decoder, weak_adapter: Option<&Adapter>) -> usize {
    let layers = decoder.config.layers();
    layers + fork_layer(weak_adapter).map_or(0, |fork| layers - fork)
}

/// Appends a lane for each chunk that has one of `views`.
fn add_lanes(lanes: &mut Vec<Lane>, chunks: &[Chunk], views: &[View], adapted: bool) {
    for (index, chunk) in chunks.iter().enumerate().filter(|(_, chunk)| views.contains(&chunk.view)) {
        let start = lanes.last().map_or(0, |lane| lane.rows.end);
        let forked = adapted && chunk.view == View::Both;
        lanes.push(Lane { chunk: index, adapted, forked, rows: start..start + chunk.tokens.len() });
    }
}

fn base_rows(lanes: &[Lane]) -> usize {
    lanes.iter().filter(|lane| !lane.adapted).map(|lane| lane.rows.len()).sum()
}

impl LanguageModel for PagedModel {
    fn shares_trunk(&self) -> bool {
        self.fork.is_some()
    }

    fn forward(&mut self, chunks: &[Chunk]) -> Result<Box<dyn Readout + '_>> {
        let config = &self.decoder.config;
        let layers = config.layers();
        let turns_of = |lanes: &[Lane]| {
            self.decoder.turns(lanes.iter().flat_map(|lane| (chunks[lane.chunk].start..).take(lane.rows.len())))
        };
        let mut lanes = Vec::new();
        add_lanes(&mut lanes, chunks, &[View::Base, View::Both], false);
        add_lanes(&mut lanes, chunks, &[View::Adapted], true);
        let tokens: Vec<u32> = lanes.iter().flat_map(|lane| chunks[lane.chunk].tokens).copied().collect();
        let mut hidden = self.decoder.embed(&tokens, self.weak_rows(base_rows(&lanes)))?;
        let mut turns = turns_of(&lanes)?;

        for layer in 0..layers {
            if self.fork == Some(layer) {
                let forking = lanes.iter().filter(|lane| chunks[lane.chunk].view == View::Both);
                hidden =
                    ops::select_rows(&hidden, (0..tokens.len()).chain(forking.flat_map(|lane| lane.rows.clone())))?;
                add_lanes(&mut lanes, chunks, &[View::Both], true);
                turns = turns_of(&lanes)?;
            }
            let fused = self.decoder.before_attention(layer, &hidden, &turns, self.weak_rows(base_rows(&lanes)))?;
            // Of a prompt's last layer, later tokens need only the keys and values.
            let is_last = layer + 1 == layers;
            let span = |lane: &Lane| {
                let Chunk { start, blocks, outputs, .. } = chunks[lane.chunk];
                let layer = self.fork.filter(|_| lane.forked).map_or(layer, |fork| layers + layer - fork);
                let queries = if is_last { outputs } else { lane.rows.len() };
                Span { rows: lane.rows.clone(), start, queries, layer, blocks }
            };
            let spans: Vec<_> = lanes.iter().map(span).collect();
            let reach = Reach::causal(config.windows[layer]);
            self.store.write(&fused, &spans)?;
            if spans.iter().all(|span| span.queries == 0) {
                break;
            }
            let attended = self.store.attend(&fused, &spans, reach)?;
            if is_last {
                hidden = ops::select_rows(&hidden, spans.iter().flat_map(Span::query_rows))?;
                let mut end = 0;
                for (lane, span) in lanes.iter_mut().zip(&spans) {
                    lane.rows = end..end + span.queries;
                    end = lane.rows.end;
                }
            }
            hidden = self.decoder.after_attention(layer, &hidden, &attended, self.weak_rows(base_rows(&lanes)))?;
        }
        Ok(Box::new(FinalStates { model: self, hidden, lanes }))
    }
}

struct FinalStates<'a> {
    model: &'a PagedModel,
    hidden: Tensor,
    lanes: Vec<Lane>,
}

impl FinalStates<'_> {
    fn select(&self, places: &[Place]) -> Result<(Tensor, WeakRows<'_>)> {
        let row = |place: &Place| {
            let lane = self.lanes.iter().find(|lane| (lane.chunk, lane.adapted) == (place.chunk, place.adapted));
            lane.expect("a place is one of the pass's outputs").rows.start + place.output
        };
        let hidden = ops::select_rows(&self.hidden, places.iter().map(row))?;
        Ok((hidden, self.model.weak_rows(places.partition_point(|place| !place.adapted))))
    }
}

impl Readout for FinalStates<'_> {
    fn logits(&self, places: &[Place]) -> Result<Vec<Vec<f32>>> {
        Ok(self.resident_logits(places)?.to_vec2()?)
    }

    fn resident_logits(&self, places: &[Place]) -> Result<Tensor> {
        let (hidden, weak) = self.select(places)?;
        self.model.decoder.logits(&hidden, weak)
    }

    fn logits_of(&self, place: Place, tokens: &[u32]) -> Result<Vec<f32>> {
        let (hidden, weak) = self.select(&[place])?;
        self.model.decoder.logits_of(&hidden, weak, tokens)
    }
}
