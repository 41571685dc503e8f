//! Keys and values on a GPU, in the layout of paged attention.
//!
//! That kernel reads the pages in place for one query at a time, which suits decoding. Longer chunks go to our prefill
//! kernel or, in the types and sizes that it lacks, gather their sequence and multiply matrices.

use anyhow::ensure;
use candle_core::{Result, Tensor};

use super::library;
use crate::kernels::attention::{BLOCK_TOKENS, Heads, Reach, Span};
use crate::kernels::cuda::{self, Grid, Prefill};
use crate::model::{Placement, ops};

/// Keys are stored in runs of this many bytes.
const RUN_BYTES: usize = 16;
const PAGED_HEAD_SIZES: [usize; 8] = [64, 80, 96, 112, 128, 192, 256, 512];
/// Above this, reading the pages again for each query costs more than the other routes.
const MOST_PAGED_QUERIES: usize = 8;
/// The kernel keeps a sequence's scores in shared memory.
const LONGEST_PAGED: usize = 16384;

pub struct Store {
    /// Keys, and values. A layer's blocks follow those of the one below.
    pages: [Tensor; 2],
    heads: Heads,
    blocks: usize,
    /// Most layers repeat the last one's spans, so their tables are uploaded once a step.
    slots: Option<(Outline, Tensor)>,
    route: Option<((Outline, Reach), Route)>,
}

/// Spans without their layer: each one's first row, start and number of queries, and its blocks.
type Outline = Vec<([usize; 4], Vec<u32>)>;

struct Route {
    paged: Option<PagedQueries>,
    prefill: Option<Prefill>,
    /// For each span that has queries, in order.
    ways: Vec<Way>,
}

enum Way {
    Paged,
    Prefill,
    /// From these blocks.
    Gathered(Tensor),
}

/// Queries that each count as a sequence of their own.
struct PagedQueries {
    rows: Tensor,
    tables: Tensor,
    lengths: Tensor,
    longest: usize,
}

impl Store {
    pub fn new(heads: Heads, layers: usize, blocks: usize, placement: &Placement) -> anyhow::Result<Self> {
        let Placement { device, dtype, .. } = placement;
        let (run, all) = (RUN_BYTES / dtype.size_in_bytes(), layers * blocks);
        ensure!(heads.size.is_multiple_of(run), "a head size of {} is not implemented on a GPU", heads.size);
        let keys = Tensor::zeros((all, heads.key_values, heads.size / run, BLOCK_TOKENS, run), *dtype, device)?;
        let values = Tensor::zeros((all, heads.key_values, heads.size, BLOCK_TOKENS), *dtype, device)?;
        Ok(Self { pages: [keys, values], heads, blocks, slots: None, route: None })
    }

    /// The pages from the lowest layer of `spans` up, and the spans with their blocks counted from there.
    fn locate(&self, spans: &[Span]) -> Result<([Tensor; 2], Outline)> {
        let lowest = spans.iter().map(|span| span.layer).min().unwrap_or_default();
        let outline = |span: &Span| {
            let (skipped, used) = ((span.layer - lowest) * self.blocks, span.end().div_ceil(BLOCK_TOKENS));
            let blocks = span.blocks[..used].iter().map(|block| block + skipped as u32).collect();
            ([span.rows.start, span.rows.end, span.start, span.queries], blocks)
        };
        let upper = |pages: &Tensor| pages.narrow(0, lowest * self.blocks, pages.dim(0)? - lowest * self.blocks);
        Ok(([upper(&self.pages[0])?, upper(&self.pages[1])?], spans.iter().map(outline).collect()))
    }

    /// `spans` must cover the rows of `fused`, in order.
    pub fn write(&mut self, fused: &Tensor, spans: &[Span]) -> Result<()> {
        let (pages, outline) = self.locate(spans)?;
        let slots = remembered(&mut self.slots, outline, |outline| {
            let slots = spans.iter().zip(outline).flat_map(|(span, (_, blocks))| {
                (span.start..span.end())
                    .map(|at| blocks[at / BLOCK_TOKENS] as i64 * BLOCK_TOKENS as i64 + (at % BLOCK_TOKENS) as i64)
            });
            Tensor::from_iter(slots, fused.device())
        })?;
        let Heads { queries, key_values, size } = self.heads;
        let by_head = fused.reshape((fused.dim(0)?, (), size))?;
        let part = |first: usize| by_head.narrow(1, first, key_values);
        library::write_pages([&part(queries)?, &part(queries + key_values)?], &pages, slots)
    }

    pub fn attend(&mut self, rows: &Tensor, spans: &[Span], reach: Reach) -> Result<Tensor> {
        let (heads, (pages, outline)) = (self.heads, self.locate(spans)?);
        let route = remembered(&mut self.route, (outline, reach), |(outline, _)| {
            Route::new(heads, spans, outline, reach, rows)
        })?;
        let paged = route.paged.as_ref().map(|paged| {
            let own =
                if paged.rows.dim(0)? == rows.dim(0)? { rows.clone() } else { rows.index_select(&paged.rows, 0)? };
            let queries = own.reshape((own.dim(0)?, (), heads.size))?.narrow(1, 0, heads.queries)?;
            library::attend_to_pages(&queries, &pages, [&paged.tables, &paged.lengths], paged.longest)?.flatten_from(1)
        });
        let prefill = route.prefill.as_ref().map(|prefill| prefill.attend(rows, &pages, heads, reach));
        let (results, mut taken, mut pieces) = ([paged.transpose()?, prefill.transpose()?], [0; 2], Vec::new());
        let spans: Vec<_> = spans.iter().filter(|span| span.queries > 0).zip(&route.ways).collect();
        for run in spans.chunk_by(|a, b| matches!((a.1, b.1), (Way::Paged, Way::Paged) | (Way::Prefill, Way::Prefill)))
        {
            let (span, way) = run[0];
            let kernel = usize::from(matches!(way, Way::Prefill));
            if let Way::Gathered(blocks) = way {
                let queries = rows.narrow(0, span.query_rows().start, span.queries)?;
                pieces.push(attend_gathered(&queries, &pages, blocks, span.end(), heads, reach)?);
            } else if let Some(result) = &results[kernel] {
                let count = run.iter().map(|(span, _)| span.queries).sum();
                pieces.push(result.narrow(0, taken[kernel], count)?);
                taken[kernel] += count;
            }
        }
        Tensor::cat(&pieces, 0)
    }
}

fn attend_gathered(
    rows: &Tensor,
    [keys, values]: &[Tensor; 2],
    blocks: &Tensor,
    tokens: usize,
    heads: Heads,
    reach: Reach,
) -> Result<Tensor> {
    let out = ((2, heads.key_values, tokens, heads.size), rows.dtype(), rows.device());
    let sizes = [BLOCK_TOKENS, heads.key_values, heads.size].map(cuda::Argument::from);
    let gathered = cuda::fill(
        "gather",
        out,
        Grid::by_row(tokens, heads.key_values * heads.size),
        &[[keys.into(), values.into(), blocks.into()], sizes].concat(),
    )?;
    let queries = rows.narrow(1, 0, heads.queries * heads.size)?;
    ops::attend_densely(&queries, [&gathered.get(0)?, &gathered.get(1)?], reach)
}

impl Route {
    fn new(heads: Heads, spans: &[Span], outline: &Outline, reach: Reach, rows: &Tensor) -> Result<Self> {
        let (device, mut queries, mut long, mut ways) = (rows.device(), Vec::new(), Vec::new(), Vec::new());
        for (span, (_, blocks)) in spans.iter().zip(outline).filter(|(span, _)| span.queries > 0) {
            // The paged kernel has no sliding window.
            let sees_all = span.end().saturating_sub(1) <= reach.back;
            let suits = PAGED_HEAD_SIZES.contains(&heads.size) && span.end() <= LONGEST_PAGED && sees_all;
            ways.push(if suits && span.queries <= MOST_PAGED_QUERIES {
                let length = |row: usize| reach.visible(span.start + row - span.rows.start, span.end()).end as u32;
                queries.extend(span.query_rows().map(|row| (row as u32, length(row), blocks)));
                Way::Paged
            } else if Prefill::takes(heads, rows.dtype()) {
                long.push((span, &blocks[..]));
                Way::Prefill
            } else {
                Way::Gathered(Tensor::new(&blocks[..], device)?)
            });
        }
        let paged = queries.iter().map(|query| query.1 as usize).max().map(|longest| {
            let width = longest.div_ceil(BLOCK_TOKENS);
            let tables =
                queries.iter().flat_map(|query| query.2.iter().copied().chain([0].into_iter().cycle()).take(width));
            Ok::<_, candle_core::Error>(PagedQueries {
                rows: Tensor::from_iter(queries.iter().map(|query| query.0), device)?,
                tables: Tensor::from_iter(tables, device)?.reshape((queries.len(), width))?,
                lengths: Tensor::from_iter(queries.iter().map(|query| query.1), device)?,
                longest,
            })
        });
        let prefill = (!long.is_empty()).then(|| Prefill::new(&long, device));
        Ok(Self { paged: paged.transpose()?, prefill: prefill.transpose()?, ways })
    }
}

fn remembered<K: PartialEq, V>(last: &mut Option<(K, V)>, key: K, make: impl FnOnce(&K) -> Result<V>) -> Result<&V> {
    let entry = match last.take().filter(|(known, _)| *known == key) {
        Some(entry) => entry,
        None => make(&key).map(|value| (key, value))?,
    };
    Ok(&last.insert(entry).1)
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use candle_core::{DType, Device};

    use super::*;
    use crate::config::Quant;
    use crate::model::store::Store;

    #[test]
    fn gpu_attention_equals_the_cpu_s_by_every_route() -> anyhow::Result<()> {
        for (size, window, dtype) in [
            (64, None, DType::F32),
            (64, Some(20), DType::BF16),
            (128, None, DType::BF16),
            (128, Some(70), DType::F16),
            (16, None, DType::F16),
        ] {
            let (heads, reach) = (Heads { queries: 4, key_values: 2, size }, Reach::causal(window));
            let places = [Placement::cpu(Quant::None), Placement::for_tests(Quant::None).computing_in(dtype)];
            let mut stores = places.each_ref().map(|placement| Store::new(heads, 3, 16, placement).unwrap());
            let tables: [&[u32]; 3] = [&[5, 0, 3, 15, 9, 8, 4, 12, 11, 14, 13], &[1, 7], &[2]];
            // Each sequence's start, tokens and queries: prompts, then a mixed step, then decoding.
            for step in [
                [(0, 35, 35), (0, 3, 3), (0, 9, 0)],
                [(35, 131, 131), (3, 18, 17), (9, 2, 2)],
                [(166, 1, 1), (21, 9, 9), (11, 2, 1)],
                [(167, 1, 1), (30, 1, 1), (13, 1, 1)],
            ] {
                let mut end = 0;
                let spans = std::array::from_fn::<_, 3, _>(|at| {
                    let (start, tokens, queries) = step[at];
                    end += tokens;
                    Span { rows: end - tokens..end, start, queries, layer: 1 + at % 2, blocks: tables[at] }
                });
                let fused = ops::from_rows(crate::kernels::noise(end * heads.fused_width(), 5), heads.fused_width())?;
                let mut results = Vec::new();
                for (store, placement) in stores.iter_mut().zip(&places) {
                    let fused = fused.to_dtype(placement.dtype)?.to_device(&placement.device)?;
                    store.write(&fused, &spans)?;
                    results.push(store.attend(&fused, &spans, reach)?.to_device(&Device::Cpu)?.to_dtype(DType::F32)?);
                }
                let gap = (&results[0] - &results[1])?.sqr()?.mean(1)?.sqrt()?.to_vec1::<f32>()?;
                let gap = gap.into_iter().map(f32::abs).max_by(f32::total_cmp).unwrap();
                assert!(gap < if dtype == DType::F32 { 1e-5 } else { 4e-3 }, "{gap} in {dtype:?} at {step:?}");
            }
        }
        Ok(())
    }
}
