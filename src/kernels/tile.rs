//! The inner loops of every product: a few rows times `P` panels, with the sums held in registers.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::layout::Streaming;
use super::memory::{CACHE_LINE, prefetch_line};
use super::quantized::{Block, Levels, PAIRS};
use super::{Element, LANES, Lanes};

/// The operations of one instruction set on [`LANES`] values. Holding one proves that the processor has them.
pub trait Registers: Copy {
    /// The most rows in a tile.
    const TILE_ROWS: usize;
    const STREAMING: Streaming;
    type Floats: Pod;
    /// A lane holds a sum, or two 16-bit factors.
    type Integers: Pod;

    /// Runs `work` compiled for this instruction set. Mark the closure and what it calls `#[inline(always)]`.
    fn run<T>(self, work: impl FnOnce() -> T) -> T;

    fn widen_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn widen_bf16(self, values: &[bf16; LANES]) -> Self::Floats;
    fn widen_bytes(self, pairs: &[[i8; 2]; LANES]) -> Self::Integers;
    /// The four bits of each word that lie `skipped` below its top.
    fn widen_nibbles(self, pairs: &[[i16; 2]; LANES], skipped: i32) -> Self::Integers;
    fn to_floats(self, sums: Self::Integers) -> Self::Floats;

    fn repeat(self, value: f32) -> Self::Floats;
    fn add_product(self, sums: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Adds to each lane the dot product of its two `levels` with `inputs`.
    fn add_pair(self, sums: Self::Integers, levels: Self::Integers, inputs: [i16; 2]) -> Self::Integers;
}

/// The same inputs' weights in each of `P` panels.
pub struct Piece<'a, T: ?Sized, const P: usize> {
    pub of_panels: [&'a T; P],
    /// As many bytes as the piece has are fetched meanwhile, from this far past its first panel. They are asked for in
    /// order, or the processor's own prefetcher would lose the stream.
    pub ahead: usize,
}

/// Multiplies `R` rows of `x`, `stride` apart, by panels of floats.
#[inline(always)]
pub fn floats<'a, V: Registers, const R: usize, const P: usize, E: Element>(
    registers: V,
    mut x: &[f32],
    stride: usize,
    pieces: impl Iterator<Item = Piece<'a, [[E; LANES]], P>>,
) -> [[Lanes; P]; R] {
    registers.run(
        #[inline(always)]
        move || {
            let mut sums = [[V::Floats::zeroed(); P]; R];
            for Piece { of_panels, ahead } in pieces {
                let len = of_panels[0].len();
                assert!((R - 1) * stride + len <= x.len() && of_panels.iter().all(|piece| piece.len() == len));
                for k in 0..len {
                    for line in (0..size_of::<[[E; LANES]; P]>()).step_by(CACHE_LINE) {
                        prefetch_line(&of_panels[0][0], ahead + k * size_of::<[[E; LANES]; P]>() + line);
                    }
                    let mut weights = [V::Floats::zeroed(); P];
                    for panel in 0..P {
                        weights[panel] = E::load(registers, &of_panels[panel][k]);
                    }
                    for (row, sums) in sums.iter_mut().enumerate() {
                        // SAFETY: asserted above.
                        let input = registers.repeat(unsafe { *x.get_unchecked(row * stride + k) });
                        for panel in 0..P {
                            sums[panel] = registers.add_product(sums[panel], input, weights[panel]);
                        }
                    }
                }
                x = &x[len..];
            }
            bytemuck::cast(sums)
        },
    )
}

/// Multiplies `R` consecutive rows of quantized activations by quantized panels.
#[inline(always)]
pub fn quantized<'a, V, const R: usize, const P: usize, L, const SCALES: usize, const OFFSETS: usize>(
    registers: V,
    x: &[i16],
    group_sums: &[f32],
    pieces: impl ExactSizeIterator<Item = Piece<'a, Block<L, SCALES, OFFSETS>, P>>,
) -> [[Lanes; P]; R]
where
    V: Registers,
    L: Levels,
{
    let (groups, x) = (pieces.len(), x.as_chunks::<2>().0);
    assert!(R * groups * PAIRS <= x.len());
    registers.run(
        #[inline(always)]
        move || {
            let mut totals = [[V::Floats::zeroed(); P]; R];
            for (group, Piece { of_panels: blocks, ahead }) in (0..groups).zip(pieces) {
                let mut sums = [[V::Integers::zeroed(); P]; R];
                // Unrolled by hand, so that every address is a register plus a constant.
                macro_rules! add_pairs {
                    ($($pair:literal)*) => {$(
                        let levels = widen_pair(registers, blocks, $pair, ahead);
                        for (row, sums) in sums.iter_mut().enumerate() {
                            // SAFETY: asserted above.
                            let inputs = unsafe { *x.get_unchecked((row * groups + group) * PAIRS + $pair) };
                            for panel in 0..P {
                                sums[panel] = registers.add_pair(sums[panel], levels[panel], inputs);
                            }
                        }
                    )*};
                }
                add_pairs!(0 1 2 3 4 5 6 7);
                if SCALES == 2 {
                    add_scaled(registers, &mut totals, blocks.map(|block| &block.scales[0]), sums);
                    sums = [[V::Integers::zeroed(); P]; R];
                }
                add_pairs!(8 9 10 11 12 13 14 15);
                add_scaled(registers, &mut totals, blocks.map(|block| &block.scales[SCALES - 1]), sums);
                for (panel, block) in blocks.iter().enumerate() {
                    for offsets in &block.offsets {
                        let offsets = registers.widen_f16(offsets);
                        for (row, totals) in totals.iter_mut().enumerate() {
                            let sum = registers.repeat(group_sums[row * groups + group]);
                            totals[panel] = registers.add_product(totals[panel], sum, offsets);
                        }
                    }
                }
            }
            bytemuck::cast(totals)
        },
    )
}

#[inline(always)]
fn widen_pair<V: Registers, const P: usize, L: Levels, const SCALES: usize, const OFFSETS: usize>(
    registers: V,
    blocks: [&Block<L, SCALES, OFFSETS>; P],
    pair: usize,
    ahead: usize,
) -> [V::Integers; P] {
    let lines = size_of::<[Block<L, SCALES, OFFSETS>; P]>().div_ceil(CACHE_LINE);
    for line in pair * lines / PAIRS..(pair + 1) * lines / PAIRS {
        prefetch_line(blocks[0], ahead + line * CACHE_LINE);
    }
    let mut levels = [V::Integers::zeroed(); P];
    for panel in 0..P {
        levels[panel] = blocks[panel].levels.widen(registers, pair);
    }
    levels
}

#[inline(always)]
fn add_scaled<V: Registers, const R: usize, const P: usize>(
    registers: V,
    totals: &mut [[V::Floats; P]; R],
    scales: [&[f16; LANES]; P],
    sums: [[V::Integers; P]; R],
) {
    for panel in 0..P {
        let scales = registers.widen_f16(scales[panel]);
        for row in 0..R {
            let sums = registers.to_floats(sums[row][panel]);
            totals[row][panel] = registers.add_product(totals[row][panel], sums, scales);
        }
    }
}
