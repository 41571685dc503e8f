//! Register tiles for AVX2 with FMA and F16C.

use std::arch::x86_64::*;

use half::f16;

use super::memory::CACHE_LINE;
use super::quantized::{Block, GROUP, Levels, PAIRS};
use super::{Element, LANES, Lanes};

/// How far ahead of the arithmetic weights are requested from memory.
const PREFETCH_BYTES: usize = 1024;

#[target_feature(enable = "avx2,fma,f16c")]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[inline]
#[target_feature(enable = "avx2")]
fn prefetch_ahead_of<T>(weights: &T) {
    _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(weights).cast::<i8>().wrapping_add(PREFETCH_BYTES));
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn float_tile<'a, const R: usize, E: Element>(
    mut x: &[f32],
    stride: usize,
    pieces: impl Iterator<Item = &'a [[E; LANES]]>,
) -> [Lanes; R] {
    let mut sums = [[_mm256_setzero_ps(); 2]; R];
    for piece in pieces {
        assert!((R - 1) * stride + piece.len() <= x.len());
        for (k, weights) in piece.iter().enumerate() {
            prefetch_ahead_of(weights);
            // SAFETY: `weights` holds sixteen values.
            let weights = unsafe { [E::load8(weights.as_ptr()), E::load8(weights.as_ptr().add(8))] };
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: asserted above.
                let input = _mm256_set1_ps(unsafe { *x.get_unchecked(row * stride + k) });
                sums[0] = _mm256_fmadd_ps(input, weights[0], sums[0]);
                sums[1] = _mm256_fmadd_ps(input, weights[1], sums[1]);
            }
        }
        x = &x[piece.len()..];
    }
    bytemuck::cast(sums)
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn quantized_tile<'a, const R: usize, L: Levels, const SCALES: usize, const OFFSETS: usize>(
    x: &[i16],
    group_sums: &[f32],
    panel: impl ExactSizeIterator<Item = &'a Block<L, SCALES, OFFSETS>>,
) -> [Lanes; R] {
    let (groups, stride) = (panel.len(), panel.len() * GROUP);
    assert!(R * stride <= x.len());
    let mut totals = [[_mm256_setzero_ps(); 2]; R];
    for (group, block) in (0..groups).zip(panel) {
        let mut sums = [[_mm256_setzero_si256(); 2]; R];
        // Unrolled by hand, so that every address is a register plus a constant.
        macro_rules! add_pairs {
            ($($pair:literal)*) => {$(
                let byte = $pair * size_of::<L>() / PAIRS;
                if byte % CACHE_LINE == 0 {
                    prefetch_ahead_of(&bytemuck::bytes_of(&block.levels)[byte]);
                }
                // SAFETY: this function needs AVX2 too.
                let weights = unsafe { block.levels.widen::<$pair>() };
                for (row, sums) in sums.iter_mut().enumerate() {
                    let at = row * stride + group * GROUP + 2 * $pair;
                    // SAFETY: asserted above.
                    let input = _mm256_set1_epi32(unsafe { x.as_ptr().add(at).cast::<i32>().read_unaligned() });
                    sums[0] = multiply_add(sums[0], input, weights[0]);
                    sums[1] = multiply_add(sums[1], input, weights[1]);
                }
            )*};
        }
        add_pairs!(0 1 2 3 4 5 6 7);
        if SCALES == 2 {
            add_scaled(&mut totals, &block.scales[0], |row, side| _mm256_cvtepi32_ps(sums[row][side]));
            sums = [[_mm256_setzero_si256(); 2]; R];
        }
        add_pairs!(8 9 10 11 12 13 14 15);
        prefetch_ahead_of(&block.scales);
        add_scaled(&mut totals, &block.scales[SCALES - 1], |row, side| _mm256_cvtepi32_ps(sums[row][side]));
        for offsets in &block.offsets {
            add_scaled(&mut totals, offsets, |row, _| _mm256_set1_ps(group_sums[row * groups + group]));
        }
    }
    bytemuck::cast(totals)
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn add_scaled<const R: usize>(
    totals: &mut [[__m256; 2]; R],
    scales: &[f16; LANES],
    sum: impl Fn(usize, usize) -> __m256,
) {
    let scales = bytemuck::cast::<_, [__m128i; 2]>(*scales);
    for side in 0..2 {
        let scales = _mm256_cvtph_ps(scales[side]);
        for (row, totals) in totals.iter_mut().enumerate() {
            totals[side] = _mm256_fmadd_ps(sum(row, side), scales, totals[side]);
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn multiply_add(sum: __m256i, input: __m256i, weights: __m256i) -> __m256i {
    let mut sum = _mm256_add_epi32(sum, _mm256_madd_epi16(input, weights));
    // SAFETY: no instruction runs. The barrier stops LLVM from regrouping sums and hoisting loads, which spills.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nostack, preserves_flags)) };
    sum
}
