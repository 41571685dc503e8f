//! The float types that weights, keys and values are stored in.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::LANES;
use super::tile::Registers;

pub trait Element: Pod + Send + Sync {
    /// Rounds to the nearest finite value.
    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;

    #[inline(always)]
    fn narrow_all(values: &[f32], out: &mut [Self]) {
        out.iter_mut().zip(values).for_each(|(out, &value)| *out = Self::narrow(value));
    }

    #[inline(always)]
    fn widen_all(values: &[Self], out: &mut [f32]) {
        out.iter_mut().zip(values).for_each(|(out, value)| *out = value.widen());
    }

    fn load<V: Registers>(registers: V, values: &[Self; LANES]) -> V::Floats;
}

impl Element for f32 {
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn load<V: Registers>(_: V, values: &[Self; LANES]) -> V::Floats {
        bytemuck::cast(*values)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self::from_f32(value.clamp(Self::MIN.to_f32_const(), Self::MAX.to_f32_const()))
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    fn narrow_all(values: &[f32], out: &mut [Self]) {
        out.convert_from_f32_slice(values);
        // The bit pattern just below infinity is the largest finite value.
        out.iter_mut().for_each(|value| *value = Self::from_bits(value.to_bits() - u16::from(value.is_infinite())));
    }

    fn widen_all(values: &[Self], out: &mut [f32]) {
        values.convert_to_f32_slice(out);
    }

    #[inline(always)]
    fn load<V: Registers>(registers: V, values: &[Self; LANES]) -> V::Floats {
        registers.widen_f16(values)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn load<V: Registers>(registers: V, values: &[Self; LANES]) -> V::Floats {
        registers.widen_bf16(values)
    }
}
