//! Sixteen lanes as two AVX2 registers, with FMA and F16C.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::LANES;
use super::layout::Streaming;
use super::tile::Registers;

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    #[inline]
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn run<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// Stops LLVM from regrouping sums and hoisting loads, which spills.
#[inline]
#[target_feature(enable = "avx2")]
fn pinned(mut sum: __m256i) -> __m256i {
    // SAFETY: no instruction runs.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nostack, preserves_flags)) };
    sum
}

/// Evaluates `$half` for both registers. A closure would not be compiled for AVX2.
macro_rules! halves {
    ($side:ident => $half:expr) => {
        [halves!($side = 0, $half), halves!($side = 1, $half)]
    };
    ($side:ident = $index:literal, $half:expr) => {{
        let $side = $index;
        // SAFETY: an `Avx2` exists only where the processor has these instructions.
        unsafe { $half }
    }};
}

impl Registers for Avx2 {
    /// Twelve sums leave four registers for operands.
    const TILE_ROWS: usize = 6;
    const STREAMING: Streaming = Streaming::FOUR_RUNS;
    type Floats = [__m256; 2];
    type Integers = [__m256i; 2];

    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: `self` is the proof.
        unsafe { run(work) }
    }

    #[inline(always)]
    fn widen_f16(self, values: &[f16; LANES]) -> Self::Floats {
        let values: [__m128i; 2] = cast(*values);
        halves!(side => _mm256_cvtph_ps(values[side]))
    }

    #[inline(always)]
    fn widen_bf16(self, values: &[bf16; LANES]) -> Self::Floats {
        let values: [__m128i; 2] = cast(*values);
        cast(halves!(side => _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(values[side]))))
    }

    #[inline(always)]
    fn widen_bytes(self, pairs: &[[i8; 2]; LANES]) -> Self::Integers {
        let pairs: [__m128i; 2] = cast(*pairs);
        halves!(side => _mm256_cvtepi8_epi16(pairs[side]))
    }

    #[inline(always)]
    fn widen_nibbles(self, pairs: &[[i16; 2]; LANES], skipped: i32) -> Self::Integers {
        let pairs: [__m256i; 2] = cast(*pairs);
        halves!(side => _mm256_srai_epi16::<12>(_mm256_sll_epi16(pairs[side], _mm_cvtsi32_si128(skipped))))
    }

    #[inline(always)]
    fn to_floats(self, sums: Self::Integers) -> Self::Floats {
        halves!(side => _mm256_cvtepi32_ps(sums[side]))
    }

    #[inline(always)]
    fn repeat(self, value: f32) -> Self::Floats {
        halves!(_side => _mm256_set1_ps(value))
    }

    #[inline(always)]
    fn add_product(self, sums: Self::Floats, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        halves!(side => _mm256_fmadd_ps(a[side], b[side], sums[side]))
    }

    #[inline(always)]
    fn add_pair(self, sums: Self::Integers, levels: Self::Integers, inputs: [i16; 2]) -> Self::Integers {
        let inputs: i32 = cast(inputs);
        halves!(side => pinned(_mm256_add_epi32(sums[side], _mm256_madd_epi16(_mm256_set1_epi32(inputs), levels[side]))))
    }
}
