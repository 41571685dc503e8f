//! Register tiles in plain Rust, shaped so that the compiler can vectorise them for any processor.

use super::quantized::{Block, GROUP, Levels, PAIRS};
use super::{Element, LANES, Lanes};

#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    work()
}

pub fn float_tile<'a, const R: usize, E: Element>(
    x: &[f32],
    stride: usize,
    pieces: impl Iterator<Item = &'a [[E; LANES]]>,
) -> [Lanes; R] {
    let mut sums = [[0.0; LANES]; R];
    for (k, stored) in pieces.flatten().enumerate() {
        let mut weights = [0.0; LANES];
        E::widen_all(stored, &mut weights);
        for (row, sums) in sums.iter_mut().enumerate() {
            let input = x[row * stride + k];
            sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += input * weight);
        }
    }
    sums
}

pub fn quantized_tile<'a, const R: usize, L: Levels, const SCALES: usize, const OFFSETS: usize>(
    x: &[i16],
    group_sums: &[f32],
    panel: impl ExactSizeIterator<Item = &'a Block<L, SCALES, OFFSETS>>,
) -> [Lanes; R] {
    let mut totals = [[0.0; LANES]; R];
    let add_scaled = |totals: &mut Lanes, scales: &[half::f16; LANES], sums: Lanes| {
        let mut widened = [0.0; LANES];
        Element::widen_all(scales, &mut widened);
        (0..LANES).for_each(|lane| totals[lane] += sums[lane] * widened[lane]);
    };
    let groups = panel.len();
    for (group, block) in panel.enumerate() {
        for (row, totals) in totals.iter_mut().enumerate() {
            let inputs = x[(row * groups + group) * GROUP..][..GROUP].as_chunks::<2>().0;
            for (part, scales) in block.scales.iter().enumerate() {
                let mut sums = [0i32; LANES];
                for (pair, input) in inputs.iter().enumerate().skip(part * PAIRS / SCALES).take(PAIRS / SCALES) {
                    for (lane, sum) in sums.iter_mut().enumerate() {
                        let weight = block.levels.pair(pair, lane);
                        *sum += i32::from(input[0]) * i32::from(weight[0]) + i32::from(input[1]) * i32::from(weight[1]);
                    }
                }
                add_scaled(totals, scales, sums.map(|sum| sum as f32));
            }
            for offsets in &block.offsets {
                add_scaled(totals, offsets, [group_sums[row * groups + group]; LANES]);
            }
        }
    }
    totals
}
