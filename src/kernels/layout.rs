//! Where a packed matrix keeps its panels, and how far ahead they are fetched.
//!
//! The panels that a tile multiplies together form a band. A band is cut into pieces of up to [`GROUP`] inputs, which
//! are dealt in turn to one or more regions of memory: its planes.

use super::{GROUP, LANES};

/// How a processor reads memory fastest.
#[derive(Clone, Copy)]
pub struct Streaming {
    /// A power of two.
    pub planes: usize,
    /// How many bytes ahead a lone tile fetches weights.
    pub ahead: usize,
}

impl Streaming {
    /// A Zen 3 core reads four runs at once about a quarter faster than one. Eight are slower again.
    pub const FOUR_RUNS: Self = Self { planes: 4, ahead: 1024 };
    /// A Zen 5 core is fastest on one run, fetched far ahead.
    #[cfg(target_arch = "x86_64")]
    pub const ONE_RUN: Self = Self { planes: 1, ahead: 8192 };
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub bands: usize,
    pub panels_per_band: usize,
    pieces_per_band: usize,
    /// Of one panel's part of a piece.
    pub part_bytes: usize,
    plane_bytes: usize,
    streaming: Streaming,
}

impl Layout {
    pub fn new(
        (outputs, inputs): (usize, usize),
        panels_per_band: usize,
        part_bytes: usize,
        streaming: Streaming,
    ) -> Self {
        let (bands, pieces_per_band) = (outputs.div_ceil(LANES * panels_per_band), inputs.div_ceil(GROUP));
        let plane_bytes = (bands * pieces_per_band).div_ceil(streaming.planes) * panels_per_band * part_bytes;
        Self { bands, panels_per_band, pieces_per_band, part_bytes, plane_bytes, streaming }
    }

    pub fn bytes(self) -> usize {
        self.streaming.planes * self.plane_bytes
    }

    /// The first byte of each of a band's pieces.
    #[inline(always)]
    pub fn pieces(self, band: usize) -> impl ExactSizeIterator<Item = usize> {
        let (mask, shift) = (self.streaming.planes - 1, self.streaming.planes.trailing_zeros());
        let pieces = band * self.pieces_per_band..(band + 1) * self.pieces_per_band;
        pieces.map(move |piece| (piece & mask) * self.plane_bytes + (piece >> shift) * self.piece_bytes())
    }

    /// The first byte of a panel's part of each piece.
    pub fn parts(self, panel: usize) -> impl Iterator<Item = usize> {
        let skipped = panel % self.panels_per_band * self.part_bytes;
        self.pieces(panel / self.panels_per_band).map(move |start| start + skipped)
    }

    /// For each piece, how many bytes ahead of it the `tile`th of the `tiles` that cross a band fetches. They take turns
    /// at the next band, or memory would idle during all but the first. Out of turn, it is 0.
    #[inline(always)]
    pub fn fetches(self, tile: usize, tiles: usize) -> impl ExactSizeIterator<Item = usize> {
        let next_band = self.pieces_per_band.div_ceil(self.streaming.planes) * self.piece_bytes();
        let (distance, mut wait) = (if tiles == 1 { self.streaming.ahead } else { next_band }, tile + 1);
        (0..self.pieces_per_band).map(move |_| {
            wait = if wait == 0 { tiles } else { wait } - 1;
            if wait == 0 { distance } else { 0 }
        })
    }

    #[inline(always)]
    fn piece_bytes(self) -> usize {
        self.panels_per_band * self.part_bytes
    }
}
