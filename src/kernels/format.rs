//! The forms that a packed matrix holds its weights in.

use super::quantized::{GROUP, Group};
use super::{Element, Isa, LANES};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    F16,
    Bf16,
    Quantized(Quantized),
}

/// What the groups of a quantized matrix hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantized {
    /// Levels of eight bits, and not of four.
    pub bytes: bool,
    pub two_scales: bool,
    pub offset: bool,
}

impl Quantized {
    pub const Q4: Self = Self { bytes: false, two_scales: false, offset: false };
    pub const Q8: Self = Self { bytes: true, ..Self::Q4 };

    /// The smallest form that holds the groups of both.
    pub fn or(self, other: Self) -> Self {
        Self {
            bytes: self.bytes | other.bytes,
            two_scales: self.two_scales | other.two_scales,
            offset: self.offset | other.offset,
        }
    }

    #[inline(always)]
    pub fn group(self, weights: &[f32; GROUP]) -> Group {
        if self.bytes { Group::of_8_bits(weights) } else { Group::of_4_bits(weights) }
    }
}

/// Evaluates `$float` with `$element` as the format's float type, or `$quantized` with `$block` as its block.
macro_rules! by_format {
    ($format:expr, $element:ident => $float:expr, $block:ident => $quantized:expr) => {
        match $format {
            Format::F32 => by_format!($element = f32, $float),
            Format::F16 => by_format!($element = half::f16, $float),
            Format::Bf16 => by_format!($element = half::bf16, $float),
            Format::Quantized(Quantized { bytes, two_scales, offset }) => {
                use super::quantized::{Block, Bytes, Nibbles};
                match (bytes, two_scales, offset) {
                    (false, false, false) => by_format!($block = Block<Nibbles, 1, 0>, $quantized),
                    (false, false, true) => by_format!($block = Block<Nibbles, 1, 1>, $quantized),
                    (true, false, false) => by_format!($block = Block<Bytes, 1, 0>, $quantized),
                    (true, false, true) => by_format!($block = Block<Bytes, 1, 1>, $quantized),
                    (_, true, false) => by_format!($block = Block<Bytes, 2, 0>, $quantized),
                    (_, true, true) => by_format!($block = Block<Bytes, 2, 1>, $quantized),
                }
            }
        }
    };
    ($name:ident = $type:ty, $body:expr) => {{
        #[allow(dead_code)]
        type $name = $type;
        $body
    }};
}
pub(super) use by_format;

impl Format {
    pub const Q4: Self = Self::Quantized(Quantized::Q4);
    pub const Q8: Self = Self::Quantized(Quantized::Q8);

    /// Of up to [`GROUP`] inputs of a panel.
    pub(super) fn part_bytes(self, inputs: usize) -> usize {
        by_format!(self, E => inputs.min(GROUP) * size_of::<[E; LANES]>(), B => size_of::<B>())
    }

    pub fn panel_bytes(self, inputs: usize) -> usize {
        inputs.div_ceil(GROUP) * self.part_bytes(inputs)
    }
}

/// Writes a column of a panel: from `weights` if there are any, else from `groups`.
pub(super) fn set_column(
    isa: Isa,
    format: Format,
    (panel, lane): (&mut [u8], usize),
    weights: Option<&[f32]>,
    groups: &mut [Group],
) {
    let weights = weights.unwrap_or_default();
    isa.vectorized(
        #[inline(always)]
        || {
            if let Format::Quantized(form) = format {
                for (group, weights) in groups.iter_mut().zip(weights.as_chunks().0) {
                    *group = form.group(weights);
                }
            }
            by_format!(format,
                E => for (row, &weight) in bytemuck::cast_slice_mut::<_, [E; LANES]>(panel).iter_mut().zip(weights) {
                    row[lane] = E::narrow(weight);
                },
                B => for (block, group) in bytemuck::cast_slice_mut::<_, B>(panel).iter_mut().zip(&*groups) {
                    block.set_column(lane, group);
                }
            );
        },
    );
}
