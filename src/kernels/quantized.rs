//! Quantized weights: groups of 32 small integers with `f16` scales, multiplied by 16-bit activations.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::tile::Registers;
use super::vector::{largest_magnitude, round};
use super::{Element, Isa, LANES, pool};

/// Weights of one column that are quantized together.
pub const GROUP: usize = 32;
pub(super) const PAIRS: usize = GROUP / 2;

/// A weight is its level times the scale of its half of the group, plus the offset.
#[derive(Clone, Copy, Default)]
pub struct Group {
    pub levels: [i8; GROUP],
    pub scales: [f32; 2],
    pub offset: f32,
}

impl Group {
    /// Dividing by the scale as it will be stored keeps its rounding out of the weights.
    #[inline(always)]
    fn at_scale(weights: &[f32; GROUP], scale: f32, (lowest, highest): (i32, i32)) -> Self {
        let scale = f16::narrow(scale).widen();
        let inverse = inverse_or_zero(scale);
        let mut levels = [0; GROUP];
        for (level, weight) in levels.iter_mut().zip(weights) {
            *level = round(weight * inverse).clamp(lowest, highest) as i8;
        }
        Self { levels, scales: [scale; 2], offset: 0.0 }
    }

    #[inline(always)]
    pub(super) fn of_8_bits(weights: &[f32; GROUP]) -> Self {
        Self::at_scale(weights, largest_magnitude(weights) / 127.0, (-127, 127))
    }

    /// The largest weight goes near the level -8. Where exactly is searched, since four bits leave no error to spare.
    #[inline(always)]
    pub(super) fn of_4_bits(weights: &[f32; GROUP]) -> Self {
        let largest = largest_magnitude(weights);
        let extreme = if weights.contains(&largest) { largest } else { -largest };
        let (mut best, mut least) = (Self::default(), f32::INFINITY);
        for level in [-7.0, -7.4, -7.7, -8.0, -8.3, -8.7] {
            let group = Self::at_scale(weights, extreme / level, (-8, 7));
            let errors: [f32; GROUP] =
                std::array::from_fn(|at| f32::from(group.levels[at]) * group.scales[0] - weights[at]);
            let error: f32 = errors.iter().map(|error| error * error).sum();
            if error < least {
                (best, least) = (group, error);
            }
        }
        best
    }

    pub fn weights(self) -> [f32; GROUP] {
        std::array::from_fn(|at| f32::from(self.levels[at]) * self.scales[at / PAIRS] + self.offset)
    }
}

/// The levels of one group of a panel's columns. Neighbouring inputs are paired, as `vpmaddwd` consumes them.
pub trait Levels: Pod + Send + Sync {
    fn pair(&self, pair: usize, lane: usize) -> [i8; 2];
    fn set_pair(&mut self, pair: usize, lane: usize, levels: [i8; 2]);

    /// A pair of every column, as 16-bit integers.
    fn widen<V: Registers>(&self, registers: V, pair: usize) -> V::Integers;
}

pub type Bytes = [[[i8; 2]; LANES]; PAIRS];
/// A word holds the levels of four pairs, so two shifts widen a pair.
pub type Nibbles = [[[i16; 2]; LANES]; PAIRS / 4];

impl Levels for Bytes {
    #[inline(always)]
    fn pair(&self, pair: usize, lane: usize) -> [i8; 2] {
        self[pair][lane]
    }

    #[inline(always)]
    fn set_pair(&mut self, pair: usize, lane: usize, levels: [i8; 2]) {
        self[pair][lane] = levels;
    }

    #[inline(always)]
    fn widen<V: Registers>(&self, registers: V, pair: usize) -> V::Integers {
        registers.widen_bytes(&self[pair])
    }
}

impl Levels for Nibbles {
    #[inline(always)]
    fn pair(&self, pair: usize, lane: usize) -> [i8; 2] {
        self[pair / 4][lane].map(|word| (word << (pair % 4 * 4) >> 12) as i8)
    }

    #[inline(always)]
    fn set_pair(&mut self, pair: usize, lane: usize, levels: [i8; 2]) {
        for (word, level) in self[pair / 4][lane].iter_mut().zip(levels) {
            *word |= (i16::from(level) & 15) << (12 - pair % 4 * 4);
        }
    }

    #[inline(always)]
    fn widen<V: Registers>(&self, registers: V, pair: usize) -> V::Integers {
        registers.widen_nibbles(&self[pair / 4], pair as i32 % 4 * 4)
    }
}

/// One group of a panel's columns, with one scale or two, and an offset or none.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Block<L, const SCALES: usize, const OFFSETS: usize> {
    pub levels: L,
    pub scales: [[f16; LANES]; SCALES],
    pub offsets: [[f16; LANES]; OFFSETS],
}

// SAFETY: each field is plain data whose size is a multiple of the widest alignment, so there is no padding.
unsafe impl<L: Levels, const SCALES: usize, const OFFSETS: usize> Zeroable for Block<L, SCALES, OFFSETS> {}
unsafe impl<L: Levels, const SCALES: usize, const OFFSETS: usize> Pod for Block<L, SCALES, OFFSETS> {}

impl<L: Levels, const SCALES: usize, const OFFSETS: usize> Block<L, SCALES, OFFSETS> {
    /// The column must still be zero.
    #[inline(always)]
    pub fn set_column(&mut self, lane: usize, group: &Group) {
        for (pair, levels) in group.levels.as_chunks().0.iter().enumerate() {
            self.levels.set_pair(pair, lane, *levels);
        }
        self.scales.iter_mut().zip(group.scales).for_each(|(scales, scale)| scales[lane] = f16::narrow(scale));
        self.offsets.iter_mut().for_each(|offsets| offsets[lane] = f16::narrow(group.offset));
    }

    pub fn column(&self, lane: usize) -> Group {
        Group {
            levels: std::array::from_fn(|at| self.levels.pair(at / 2, lane)[at % 2]),
            scales: [0, SCALES - 1].map(|half| self.scales[half][lane].widen()),
            offset: self.offsets.first().map_or(0.0, |offsets| offsets[lane].widen()),
        }
    }
}

/// Rows of activations, each with one scale and padded to whole groups. Sixteen bits leave room for outliers.
pub struct Activations {
    pub levels: Vec<i16>,
    pub scales: Vec<f32>,
    pub stride: usize,
    /// Of each group's levels, if the weights have offsets.
    pub sums: Vec<f32>,
}

impl Activations {
    pub fn quantize(isa: Isa, x: &[f32], width: usize, with_sums: bool) -> Self {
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
        let sum = |group: &[i16; GROUP]| group.iter().map(|&level| i32::from(level)).sum::<i32>() as f32;
        let sums = if with_sums { levels.as_chunks().0.iter().map(sum).collect() } else { Vec::new() };
        Self { levels, scales, stride, sums }
    }
}

#[inline(always)]
fn inverse_or_zero(scale: f32) -> f32 {
    if scale.abs() >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 }
}
