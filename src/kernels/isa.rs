//! Run-time choice of instruction set.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

#[cfg(target_arch = "x86_64")]
use super::avx2;
use super::quantized::{Block, Levels};
use super::{LANES, Lanes, portable};

/// An instruction set that this processor has. Holding one is the proof, so callers need no `unsafe`.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    avx2: bool,
}

/// Calls the AVX2 kernel of this name where the processor has it, else its portable twin.
macro_rules! dispatch {
    ($isa:expr, $kernel:ident($($argument:expr),*)) => {{
        #[cfg(target_arch = "x86_64")]
        if $isa.avx2 {
            // SAFETY: only `Isa::best` sets the flag, after asking the processor.
            return unsafe { avx2::$kernel($($argument),*) };
        }
        portable::$kernel($($argument),*)
    }};
}

impl Isa {
    pub const PORTABLE: Self = Self { avx2: false };

    #[inline]
    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
            return Self { avx2: true };
        }
        Self::PORTABLE
    }

    pub fn name(self) -> &'static str {
        if self.avx2 { "avx2" } else { "portable" }
    }

    /// Runs `work` compiled for this instruction set. Mark the closure and what it calls `#[inline(always)]`.
    #[inline(always)]
    pub(super) fn vectorized<T>(self, work: impl FnOnce() -> T) -> T {
        dispatch!(self, vectorized(work))
    }

    /// Multiplies `R` rows of `x`, `stride` apart, by a panel that comes in `pieces`.
    #[inline(always)]
    pub(super) fn float_tile<'a, const R: usize, E: Element>(
        self,
        x: &[f32],
        stride: usize,
        pieces: impl Iterator<Item = &'a [[E; LANES]]>,
    ) -> [Lanes; R] {
        dispatch!(self, float_tile(x, stride, pieces))
    }

    /// Multiplies `R` consecutive rows of quantized activations by a quantized panel.
    #[inline(always)]
    pub(super) fn quantized_tile<'a, const R: usize, L: Levels, const SCALES: usize, const OFFSETS: usize>(
        self,
        x: &[i16],
        group_sums: &[f32],
        panel: impl ExactSizeIterator<Item = &'a Block<L, SCALES, OFFSETS>>,
    ) -> [Lanes; R] {
        dispatch!(self, quantized_tile(x, group_sums, panel))
    }
}

/// A float type that weights, keys and values are stored in.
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

    /// # Safety
    /// The processor must have AVX2 and F16C, and eight values must be readable at `from`.
    #[cfg(target_arch = "x86_64")]
    unsafe fn load8(from: *const Self) -> std::arch::x86_64::__m256;
}

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

impl Element for f32 {
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn load8(from: *const Self) -> __m256 {
        unsafe { _mm256_loadu_ps(from) }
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

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn load8(from: *const Self) -> __m256 {
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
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

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn load8(from: *const Self) -> __m256 {
        unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())))) }
    }
}
