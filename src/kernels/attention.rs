//! Attention over a paged KV store.
//!
//! A block's keys are stored as a weight panel with one column a token, and its values as panels with one column a
//! channel. Both products of attention therefore run on the tile that multiplies float weights.

use std::array::from_fn;
use std::cell::RefCell;
use std::io;
use std::ops::Range;

use half::f16;
use memmap2::{MmapMut, MmapOptions};

use super::isa::with_registers;
use super::pool::{self, Disjoint};
use super::tile::{self, Piece, Registers};
use super::{Element, Isa, LANES, even_runs, memory, vector, with_rows};

pub const BLOCK_TOKENS: usize = LANES;
/// Queries that cross a head's keys together, so that long contexts are read from cache.
const QUERIES_PER_TASK: usize = 24;
/// The queries of so few tokens do too little with a page to hide the wait for the next.
const FEW_TOKENS: usize = 6;
/// In bytes. A sequence's pages often follow each other.
const AHEAD: usize = 4096;
const MAX_HEAD_SIZE: usize = 512;

/// A row of fused projections holds `queries` heads, then `key_values` heads of keys, then as many of values.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub queries: usize,
    pub key_values: usize,
    pub size: usize,
}

impl Heads {
    pub fn fused_width(self) -> usize {
        (self.queries + 2 * self.key_values) * self.size
    }

    pub fn is_supported(self) -> bool {
        self.size.is_multiple_of(2) && self.size <= MAX_HEAD_SIZE && self.queries.is_multiple_of(self.key_values)
    }

    /// Panel rows in one head's page: its keys, then its values.
    fn page_rows(self) -> usize {
        self.size + self.size.next_multiple_of(LANES)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F16,
    F32,
}

/// How many positions before and after its own a token sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    pub back: usize,
    pub ahead: usize,
}

impl Reach {
    pub const EVERYWHERE: Self = Self { back: usize::MAX, ahead: usize::MAX };

    /// The positions, of `length`, that the token at `position` sees.
    pub fn visible(self, position: usize, length: usize) -> Range<usize> {
        position.saturating_sub(self.back)..length.min(position.saturating_add(self.ahead).saturating_add(1))
    }

    pub fn causal(window: Option<usize>) -> Self {
        Self { back: window.map_or(usize::MAX, |window| window - 1), ahead: 0 }
    }
}

/// Consecutive tokens of one sequence, as consecutive rows of a batch.
#[derive(Clone, Debug)]
pub struct Span<'a> {
    pub rows: Range<usize>,
    /// The position of the first row.
    pub start: usize,
    /// How many of the last rows attend. The others only leave their keys and values.
    pub queries: usize,
    /// The store's layer that holds this sequence.
    pub layer: usize,
    pub blocks: &'a [u32],
}

impl Span<'_> {
    /// How many tokens the sequence has, with these.
    pub fn end(&self) -> usize {
        self.start + self.rows.len()
    }

    pub fn query_rows(&self) -> Range<usize> {
        self.rows.end - self.queries..self.rows.end
    }
}

/// Keys and values, by layer, head and block. Pages take memory only once they are written.
pub struct KvStore {
    pages: MmapMut,
    heads: Heads,
    blocks: usize,
    precision: Precision,
    isa: Isa,
}

/// Queries of one span that share a key head. They count tokens, then the heads of the group.
struct Task<'a> {
    span: &'a Span<'a>,
    head: usize,
    queries: Range<usize>,
    first_out_row: usize,
}

impl KvStore {
    pub fn block_bytes(heads: Heads, layers: usize, precision: Precision) -> usize {
        let element = if precision == Precision::F16 { size_of::<f16>() } else { size_of::<f32>() };
        layers * heads.key_values * heads.page_rows() * LANES * element
    }

    pub fn new(heads: Heads, layers: usize, blocks: usize, precision: Precision) -> io::Result<Self> {
        let pages = MmapOptions::new().len(blocks * Self::block_bytes(heads, layers, precision)).map_anon()?;
        Ok(Self { pages, heads, blocks, precision, isa: Isa::best() })
    }

    /// Stores the keys and values of every span.
    pub fn write(&mut self, fused: &[f32], spans: &[Span]) {
        match self.precision {
            Precision::F16 => self.store::<f16>(fused, spans),
            Precision::F32 => self.store::<f32>(fused, spans),
        }
    }

    /// Attends with the queries that open each `width`-long row. Returns a row for each query, span by span.
    pub fn attend(&self, rows: (&[f32], usize), spans: &[Span], reach: Reach) -> Vec<f32> {
        let group = self.heads.queries / self.heads.key_values;
        let mut tasks = Vec::new();
        let mut first_out_row = 0;
        for span in spans {
            for head in 0..self.heads.key_values {
                let runs = even_runs(span.queries * group, QUERIES_PER_TASK);
                tasks.extend(runs.map(|queries| Task { span, head, queries, first_out_row }));
            }
            first_out_row += span.queries;
        }
        let mut attended = vec![0.0; first_out_row * self.heads.queries * self.heads.size];
        let out = Disjoint::new(&mut attended);
        thread_local!(static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });
        pool::for_each(tasks.len(), |task| {
            SCRATCH.with_borrow_mut(|scratch| {
                with_registers!(self.isa, V, registers, P => registers.run(#[inline(always)] || match self.precision {
                    Precision::F16 => self.run::<V, P, f16>(registers, &tasks[task], rows, reach, scratch, &out),
                    Precision::F32 => self.run::<V, P, f32>(registers, &tasks[task], rows, reach, scratch, &out),
                }));
            });
        });
        attended
    }

    fn store<E: Element>(&mut self, fused: &[f32], spans: &[Span]) {
        let (heads, blocks) = (self.heads, self.blocks);
        let pages = Disjoint::new(bytemuck::cast_slice_mut::<_, [E; LANES]>(&mut self.pages));
        let store_head = |head: usize| {
            let mut narrowed = [E::zeroed(); MAX_HEAD_SIZE];
            for span in spans {
                for (position, row) in (span.start..).zip(span.rows.clone()) {
                    let (block, slot) = (span.blocks[position / LANES], position % LANES);
                    // SAFETY: one task stores this head, a page at a time.
                    let page = unsafe { pages.slice(page_range(heads, blocks, span.layer, head, block)) };
                    let (keys, values) = page.split_at_mut(heads.size);
                    let of_head = |head| &fused[row * heads.fused_width() + head * heads.size..][..heads.size];
                    E::narrow_all(of_head(heads.queries + head), &mut narrowed[..heads.size]);
                    keys.iter_mut().zip(&narrowed).for_each(|(channel, key)| channel[slot] = *key);
                    E::narrow_all(of_head(heads.queries + heads.key_values + head), &mut narrowed[..heads.size]);
                    for (panel, channels) in values.chunks_mut(LANES).zip(narrowed.as_chunks().0) {
                        panel[slot] = *channels;
                    }
                }
            }
        };
        pool::for_each(heads.key_values, store_head);
    }

    #[inline(always)]
    fn run<V: Registers, const P: usize, E: Element>(
        &self,
        registers: V,
        task: &Task,
        (rows, width): (&[f32], usize),
        reach: Reach,
        scratch: &mut Vec<f32>,
        out: &Disjoint<f32>,
    ) {
        let Task { span, head, .. } = *task;
        let (heads, size, count) = (self.heads, self.heads.size, task.queries.len());
        let group = heads.queries / heads.key_values;
        let silent = span.rows.len() - span.queries;
        let token_and_head =
            |query: usize| ((task.queries.start + query) / group, head * group + (task.queries.start + query) % group);
        let visible = |query: usize| reach.visible(span.start + silent + token_and_head(query).0, span.end());
        // Whole blocks, so that a position keeps its lane, and its place in each sum, in any batch.
        let (first, end) = (visible(0).start / LANES * LANES, visible(count - 1).end);
        let stride = (end - first).next_multiple_of(LANES);
        let pages = bytemuck::cast_slice::<_, [E; LANES]>(&self.pages);
        let blocks = &span.blocks[first / LANES..end.div_ceil(LANES)];
        let page = |block| &pages[page_range(heads, self.blocks, span.layer, head, block)];

        scratch.resize(scratch.len().max(count * (size + stride)), 0.0);
        let (queries, scores) = scratch.split_at_mut(count * size);
        for (query, copy) in queries.chunks_mut(size).enumerate() {
            let (token, head) = token_and_head(query);
            copy.copy_from_slice(&rows[(span.rows.start + silent + token) * width + head * size..][..size]);
        }
        for (index, band) in blocks.chunks(P).enumerate() {
            if span.queries <= FEW_TOKENS {
                blocks.iter().skip((index + 1) * P).take(P).for_each(|&next| memory::prefetch(page(next)));
            }
            // A tile that has room for more pages than are left repeats the last.
            let keys: [_; P] = from_fn(|at| &page(band[at.min(band.len() - 1)])[..size]);
            for tile in even_runs(count, V::TILE_ROWS) {
                let (x, keys) = (&queries[tile.start * size..], [Piece { of_panels: keys, ahead: AHEAD }].into_iter());
                with_rows!(V, tile.len(), R => {
                    for (query, sums) in tile.zip(&tile::floats::<V, R, P, E>(registers, x, size, keys)) {
                        let scores = scores[query * stride..][..stride].as_chunks_mut().0;
                        scores[index * P..].iter_mut().zip(sums).for_each(|(scores, sums)| *scores = *sums);
                    }
                });
            }
        }

        let mut totals = [0.0; QUERIES_PER_TASK];
        for (query, scores) in scores.chunks_mut(stride).take(count).enumerate() {
            let seen = visible(query);
            scores[..seen.start - first].fill(f32::NEG_INFINITY);
            scores[seen.end - first..].fill(f32::NEG_INFINITY);
            totals[query] = vector::exponentiate(scores, (size as f32).sqrt().recip());
        }

        for channel in (0..size).step_by(P * LANES) {
            let panels: [_; P] = from_fn(|at| size + (channel + at * LANES).min((size - 1) / LANES * LANES));
            for tile in even_runs(count, V::TILE_ROWS) {
                // Slots past the sequence's end hold another request's values, and are never read.
                let values = blocks.iter().enumerate().map(
                    #[inline(always)]
                    |(index, &block)| {
                        let (page, len) = (page(block), LANES.min(end - first - index * LANES));
                        let mut of_panels = [page; P];
                        (0..P).for_each(|at| of_panels[at] = &page[panels[at]..][..len]);
                        Piece { of_panels, ahead: AHEAD }
                    },
                );
                let x = &scores[tile.start * stride..];
                with_rows!(V, tile.len(), R => {
                    for (query, sums) in tile.zip(&tile::floats::<V, R, P, E>(registers, x, stride, values)) {
                        let (token, head) = token_and_head(query);
                        let start = ((task.first_out_row + token) * heads.queries + head) * size;
                        // SAFETY: one task has this head of this token.
                        let out = unsafe { out.slice(start + channel..start + size.min(channel + P * LANES)) };
                        out.iter_mut().zip(sums.as_flattened()).for_each(|(out, sum)| *out = sum / totals[query]);
                    }
                });
            }
        }
    }
}

#[inline(always)]
fn page_range(heads: Heads, blocks: usize, layer: usize, head: usize, block: u32) -> Range<usize> {
    let start = ((layer * heads.key_values + head) * blocks + block as usize) * heads.page_rows();
    start..start + heads.page_rows()
}

#[cfg(test)]
mod tests {
    use super::super::noise;
    use super::*;
    use proptest::prelude::*;

    fn scalar_attention(fused: &[f32], heads: Heads, reach: Reach) -> Vec<f32> {
        let tokens = fused.len() / heads.fused_width();
        let at = |token: usize, head: usize| &fused[token * heads.fused_width() + head * heads.size..][..heads.size];
        let mut out = Vec::new();
        for (token, head) in (0..tokens).flat_map(|token| (0..heads.queries).map(move |head| (token, head))) {
            let key = heads.queries + head / (heads.queries / heads.key_values);
            let seen = token.saturating_sub(reach.back)..tokens.min(token + reach.ahead + 1);
            let score = |other| at(token, head).iter().zip(at(other, key)).map(|(q, k)| q * k).sum::<f32>();
            let weights: Vec<f32> =
                seen.clone().map(|other| (score(other) / (heads.size as f32).sqrt()).exp()).collect();
            out.extend((0..heads.size).map(|channel| {
                let terms = seen.clone().zip(&weights).map(|(other, w)| w * at(other, key + heads.key_values)[channel]);
                terms.sum::<f32>() / weights.iter().sum::<f32>()
            }));
        }
        out
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(48))]

        #[test]
        fn attention_matches_a_scalar_twin_in_any_chunks(
            (key_values, group, size) in (1..3usize, 1..8usize, prop::sample::select(vec![8, 16, 40, 64])),
            (tokens, chunk, back) in (1..64usize, 1..20usize, 0..80usize),
            ahead in prop::sample::select(vec![0, 0, 5, 100]),
            precision in prop::sample::select(vec![Precision::F16, Precision::F32]),
            isa in prop::sample::select(Isa::available().collect::<Vec<_>>()),
        ) {
            let (heads, reach) = (Heads { queries: key_values * group, key_values, size }, Reach { back, ahead });
            let fused = noise(tokens * heads.fused_width(), 4);
            let mut store = KvStore { isa, ..KvStore::new(heads, 2, 5, precision).unwrap() };
            let mut attend = |rows: Range<usize>, layer| {
                let span = Span { start: rows.start, queries: rows.len(), rows, layer, blocks: &[3, 0, 4, 1] };
                store.write(&fused, std::slice::from_ref(&span));
                store.attend((&fused, heads.fused_width()), &[span], reach)
            };
            let whole = attend(0..tokens, 0);
            let expected = scalar_attention(&fused, heads, reach);
            prop_assert!(whole.len() == expected.len() && whole.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-3));
            if ahead == 0 {
                let chunks = (0..tokens).step_by(chunk).flat_map(|start| attend(start..tokens.min(start + chunk), 1));
                prop_assert_eq!(chunks.collect::<Vec<_>>(), whole);
            }
        }
    }
}
