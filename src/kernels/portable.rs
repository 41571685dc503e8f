//! Sixteen lanes as plain arrays, which the compiler vectorises for any processor.

use std::array::from_fn;

use bytemuck::cast;
use half::{bf16, f16};

use super::layout::Streaming;
use super::tile::Registers;
use super::{Element, LANES, Lanes};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Registers for Portable {
    const TILE_ROWS: usize = 6;
    const STREAMING: Streaming = Streaming::FOUR_RUNS;
    type Floats = Lanes;
    type Integers = [i32; LANES];

    #[inline(never)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    fn widen_f16(self, values: &[f16; LANES]) -> Lanes {
        let mut widened = [0.0; LANES];
        Element::widen_all(values, &mut widened);
        widened
    }

    #[inline]
    fn widen_bf16(self, values: &[bf16; LANES]) -> Lanes {
        values.map(Element::widen)
    }

    #[inline]
    fn widen_bytes(self, pairs: &[[i8; 2]; LANES]) -> Self::Integers {
        cast(pairs.map(|pair| pair.map(i16::from)))
    }

    #[inline]
    fn widen_nibbles(self, pairs: &[[i16; 2]; LANES], skipped: i32) -> Self::Integers {
        cast(pairs.map(|pair| pair.map(|word| word << skipped >> 12)))
    }

    #[inline]
    fn to_floats(self, sums: Self::Integers) -> Lanes {
        sums.map(|sum| sum as f32)
    }

    #[inline]
    fn repeat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    #[inline]
    fn add_product(self, sums: Lanes, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|lane| sums[lane] + a[lane] * b[lane])
    }

    #[inline]
    fn add_pair(self, sums: Self::Integers, levels: Self::Integers, inputs: [i16; 2]) -> Self::Integers {
        let levels: [[i16; 2]; LANES] = cast(levels);
        let product = |lane: usize, at: usize| i32::from(levels[lane][at]) * i32::from(inputs[at]);
        from_fn(|lane| sums[lane] + product(lane, 0) + product(lane, 1))
    }
}
