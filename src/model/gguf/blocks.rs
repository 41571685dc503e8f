//! GGUF's quantized blocks, as groups that our kernels multiply without rounding a level again.

use candle_core::quantized::GgmlDType;
use half::f16;

use crate::kernels::{GROUP, Group, Quantized};

#[derive(Clone, Copy, PartialEq)]
pub struct BlockType(pub(super) GgmlDType);

impl BlockType {
    pub fn form(self) -> Quantized {
        use GgmlDType::*;
        Quantized {
            bytes: !matches!(self.0, Q4_0 | Q4_1 | Q4K),
            two_scales: self.0 == Q6K,
            offset: matches!(self.0, Q4_1 | Q5_1 | Q4K | Q5K),
        }
    }

    pub fn groups(self, bytes: &[u8]) -> impl Iterator<Item = Group> {
        let groups = self.0.block_size() / GROUP;
        bytes.chunks_exact(self.0.type_size()).flat_map(move |block| (0..groups).map(move |at| self.group(block, at)))
    }

    fn group(self, block: &[u8], index: usize) -> Group {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        // In the small blocks, sixteen bytes hold the low halves and then the high ones.
        let nibble = |start: usize, at: usize| block[start + at % 16] >> (at / 16 * 4) & 15;
        let fifth = |start: usize, at: usize| (block[start + at / 8] >> (at % 8) & 1) << 4;
        let paired = |start: usize, at: usize| block[start + index / 2 * GROUP + at] >> (index % 2 * 4) & 15;
        let six_bit_scales = || {
            let packed = &block[4..16];
            let field = |at: usize, shift: usize| match index {
                ..4 => packed[at] & 63,
                _ => packed[index + 4] >> shift & 15 | packed[at - 4] >> 6 << 4,
            };
            (half(0) * f32::from(field(index, 0)), -half(2) * f32::from(field(index + 4, 4)))
        };
        match self.0 {
            GgmlDType::Q8_0 => signed(|at| block[2 + at], 0, [half(0); 2]),
            GgmlDType::Q4_0 => signed(|at| nibble(2, at), 8, [half(0); 2]),
            GgmlDType::Q5_0 => signed(|at| nibble(6, at) | fifth(2, at), 16, [half(0); 2]),
            GgmlDType::Q4_1 => shifted(|at| nibble(4, at), 8, (half(0), half(2))),
            GgmlDType::Q5_1 => shifted(|at| nibble(8, at) | fifth(4, at), 16, (half(0), half(2))),
            GgmlDType::Q4K => shifted(|at| paired(16, at), 8, six_bit_scales()),
            GgmlDType::Q5K => shifted(|at| paired(48, at) | (block[16 + at] >> index & 1) << 4, 16, six_bit_scales()),
            _ => {
                let (part, quarter) = (index / 4, index % 4);
                let low = |at: usize| block[64 * part + quarter % 2 * GROUP + at] >> (quarter / 2 * 4) & 15;
                let high = |at: usize| block[128 + part * GROUP + at] >> (2 * quarter) & 3;
                let scales = [0, 1].map(|side| half(208) * f32::from(block[192 + 2 * index + side] as i8));
                signed(|at| low(at) | high(at) << 4, 32, scales)
            }
        }
    }
}

/// Weights that are a level, less `middle`, times a scale.
fn signed(level: impl Fn(usize) -> u8, middle: u8, scales: [f32; 2]) -> Group {
    Group { levels: std::array::from_fn(|at| level(at).wrapping_sub(middle) as i8), scales, offset: 0.0 }
}

/// Weights that are a level times a scale, plus the lowest weight.
fn shifted(level: impl Fn(usize) -> u8, middle: u8, (scale, lowest): (f32, f32)) -> Group {
    Group { offset: lowest + f32::from(middle) * scale, ..signed(level, middle, [scale; 2]) }
}
