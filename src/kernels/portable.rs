//! Register tiles in plain Rust, shaped so that the compiler can vectorise them for any processor.

use super::q8::{Block, GROUP};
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

pub fn q8_tile<const R: usize>(x: &[i16], panel: &[Block]) -> [Lanes; R] {
    let mut totals = [[0.0; LANES]; R];
    for (group, block) in panel.iter().enumerate() {
        let mut scales = [0.0; LANES];
        Element::widen_all(&block.scales, &mut scales);
        for (row, totals) in totals.iter_mut().enumerate() {
            let inputs = x[(row * panel.len() + group) * GROUP..][..GROUP].as_chunks::<2>().0;
            let mut sums = [0i32; LANES];
            for (input, weights) in inputs.iter().zip(&block.pairs) {
                for (sum, weight) in sums.iter_mut().zip(weights) {
                    *sum += i32::from(input[0]) * i32::from(weight[0]) + i32::from(input[1]) * i32::from(weight[1]);
                }
            }
            for lane in 0..LANES {
                totals[lane] += sums[lane] as f32 * scales[lane];
            }
        }
    }
    totals
}
