//! Sixteen lanes as one AVX-512 register, with VNNI. Its sums equal AVX2's bit for bit.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::LANES;
use super::layout::Streaming;
use super::tile::Registers;

#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    #[inline]
    pub fn detect() -> Option<Self> {
        let wide = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512dq");
        (wide && is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("avx512vnni")).then_some(Self(()))
    }
}

#[inline(never)]
#[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
fn run<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// LLVM would split the intrinsic into a product and a sum, which take twice as long.
#[inline]
#[target_feature(enable = "avx512vnni")]
fn vpdpwssd(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: it touches only these registers. Not saying so stops LLVM from hoisting loads, which spills.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(nostack, preserves_flags));
    }
    sums
}

// SAFETY, of each block: an `Avx512` exists only where the processor has these instructions.
impl Registers for Avx512 {
    /// With two panels, sixteen sums. Their totals spill, but that costs less than a second pass over the weights.
    const TILE_ROWS: usize = 8;
    const STREAMING: Streaming = Streaming::ONE_RUN;
    type Floats = __m512;
    type Integers = __m512i;

    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        unsafe { run(work) }
    }

    #[inline(always)]
    fn widen_f16(self, values: &[f16; LANES]) -> __m512 {
        unsafe { _mm512_cvtph_ps(cast(*values)) }
    }

    #[inline(always)]
    fn widen_bf16(self, values: &[bf16; LANES]) -> __m512 {
        cast(unsafe { _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*values))) })
    }

    #[inline(always)]
    fn widen_bytes(self, pairs: &[[i8; 2]; LANES]) -> __m512i {
        unsafe { _mm512_cvtepi8_epi16(cast(*pairs)) }
    }

    #[inline(always)]
    fn widen_nibbles(self, pairs: &[[i16; 2]; LANES], skipped: i32) -> __m512i {
        unsafe { _mm512_srai_epi16::<12>(_mm512_sll_epi16(cast(*pairs), _mm_cvtsi32_si128(skipped))) }
    }

    #[inline(always)]
    fn to_floats(self, sums: __m512i) -> __m512 {
        unsafe { _mm512_cvtepi32_ps(sums) }
    }

    #[inline(always)]
    fn repeat(self, value: f32) -> __m512 {
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn add_product(self, sums: __m512, a: __m512, b: __m512) -> __m512 {
        unsafe { _mm512_fmadd_ps(a, b, sums) }
    }

    #[inline(always)]
    fn add_pair(self, sums: __m512i, levels: __m512i, inputs: [i16; 2]) -> __m512i {
        unsafe { vpdpwssd(sums, levels, _mm512_set1_epi32(cast(inputs))) }
    }
}
