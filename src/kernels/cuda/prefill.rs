//! Attention for chunks of queries, on the tensor cores, straight from the pages.

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Device, Result, Tensor};

use super::{Argument, Grid, fill, has_tensor_cores_for};
use crate::kernels::attention::{Heads, Reach, Span};

const TILE_QUERIES: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    row: u32,
    out_row: u32,
    queries: u32,
    position: u32,
    tokens: u32,
    /// Where its sequence's blocks start, among all the tables.
    table: u32,
}

/// The queries of some spans, cut into the kernel's tiles.
pub struct Prefill {
    tiles: Tensor,
    tables: Tensor,
    queries: usize,
}

impl Prefill {
    pub fn takes(heads: Heads, dtype: DType) -> bool {
        has_tensor_cores_for(dtype) && [64, 128].contains(&heads.size)
    }

    /// Each span comes with its blocks.
    pub fn new(spans: &[(&Span, &[u32])], device: &Device) -> Result<Self> {
        let (mut tiles, mut tables, mut queries) = (Vec::new(), Vec::new(), 0);
        for (span, blocks) in spans {
            tiles.extend((0..span.queries).step_by(TILE_QUERIES).map(|first| Tile {
                row: (span.query_rows().start + first) as u32,
                out_row: (queries + first) as u32,
                queries: (span.queries - first).min(TILE_QUERIES) as u32,
                position: (span.end() - span.queries + first) as u32,
                tokens: span.end() as u32,
                table: tables.len() as u32,
            }));
            tables.extend_from_slice(blocks);
            queries += span.queries;
        }
        // The longest first, so that no processor is left with one at the end.
        tiles.sort_by_key(|tile| std::cmp::Reverse(tile.position));
        let tiles = Tensor::from_slice(bytemuck::cast_slice::<_, u32>(&tiles), (tiles.len(), ()), device)?;
        Ok(Self { tiles, tables: Tensor::new(tables, device)?, queries })
    }

    /// A row for each query, from the queries that open `rows`.
    pub fn attend(&self, rows: &Tensor, [keys, values]: &[Tensor; 2], heads: Heads, reach: Reach) -> Result<Tensor> {
        let tensors = [rows, keys, values, &self.tiles, &self.tables].map(Argument::from);
        let sizes = [rows.dim(1)?, heads.queries, heads.key_values, reach.back, reach.ahead].map(Argument::from);
        let out = ((self.queries, heads.queries * heads.size), rows.dtype(), rows.device());
        let grid = Grid::by_row(self.tiles.dim(0)? * heads.queries, 2 * TILE_QUERIES);
        fill(&format!("prefill_{}", heads.size), out, grid, &[tensors, sizes].concat())
    }
}
