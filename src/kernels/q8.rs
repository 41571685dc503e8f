//! The q8 format: 8-bit weights with an `f16` scale for each 32, multiplied by 16-bit activations.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::vector::{largest_magnitude, round};
use super::{Element, Isa, LANES, pool};

/// Weights of one column that share a scale.
pub const GROUP: usize = 32;

/// One group of a panel's columns. Neighbouring inputs are paired, as `vpmaddwd` consumes them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub pairs: [[[i8; 2]; LANES]; GROUP / 2],
    pub scales: [f16; LANES],
}

impl Block {
    #[inline(always)]
    pub fn set_column(&mut self, lane: usize, weights: &[f32; GROUP]) {
        self.scales[lane] = f16::narrow(largest_magnitude(weights) / 127.0);
        // Dividing by the scale as it is stored keeps its rounding out of the weights.
        let inverse = inverse_or_zero(self.scales[lane].widen());
        let mut levels = [0i8; GROUP];
        for (level, weight) in levels.iter_mut().zip(weights) {
            *level = round(weight * inverse).clamp(-127, 127) as i8;
        }
        for (pairs, pair) in self.pairs.iter_mut().zip(levels.as_chunks().0) {
            pairs[lane] = *pair;
        }
    }

    pub fn column(&self, lane: usize) -> impl Iterator<Item = f32> {
        let scale = self.scales[lane].widen();
        self.pairs.iter().flat_map(move |pairs| pairs[lane]).map(move |level| f32::from(level) * scale)
    }
}

/// Rows of activations, each with one scale and padded to whole groups. Sixteen bits leave room for outliers.
pub struct Activations {
    pub levels: Vec<i16>,
    pub scales: Vec<f32>,
    pub stride: usize,
}

impl Activations {
    pub fn quantize(isa: Isa, x: &[f32], width: usize) -> Self {
        let stride = width.next_multiple_of(GROUP);
        let mut levels = vec![0; x.len() / width * stride];
        let mut scales = vec![0.0; x.len() / width];
        let shared_scales = pool::Disjoint::new(&mut scales);
        pool::for_each_row(&mut levels, stride, |row, levels| {
            let x = &x[row * width..][..width];
            let scale = isa.vectorized(
                #[inline(always)]
                || {
                    let scale = largest_magnitude(x) / f32::from(i16::MAX);
                    let inverse = inverse_or_zero(scale);
                    levels.iter_mut().zip(x).for_each(|(level, x)| *level = round(x * inverse) as i16);
                    scale
                },
            );
            // SAFETY: each row has its own scale.
            unsafe { shared_scales.slice(row..row + 1)[0] = scale };
        });
        Self { levels, scales, stride }
    }
}

#[inline(always)]
fn inverse_or_zero(scale: f32) -> f32 {
    if scale >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 }
}
