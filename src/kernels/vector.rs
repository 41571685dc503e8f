//! Element-wise kernels and reductions, written once and vectorised by the compiler for each instruction set.

use super::{Isa, LANES, pool};

/// Defines a function whose body is compiled for the best instruction set.
macro_rules! vectorized {
    ($(#[$doc:meta])* pub fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? $body:block) => {
        $(#[$doc])*
        pub fn $name($($argument: $type),*) $(-> $output)? {
            Isa::best().vectorized(#[inline(always)] || $body)
        }
    };
}

/// Adding this to a float below 2²² leaves the nearest integer in its low bits.
const ROUNDER: f32 = 12_582_912.0;

/// The nearest integer. Unlike `as i32`, this vectorises.
#[inline(always)]
pub(super) fn round(x: f32) -> i32 {
    ((x + ROUNDER).to_bits() as i32).wrapping_sub(ROUNDER.to_bits() as i32)
}

/// `eˣ` to about one part in 10⁷, and exactly 0 far below zero.
#[inline(always)]
fn exp(x: f32) -> f32 {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    const FLOOR: f32 = -64.0; // Keeps products of the result clear of subnormals, which are slow.
    let bounded = x.clamp(FLOOR, 88.0);
    let power = round(bounded * std::f32::consts::LOG2_E);
    let r = bounded - power as f32 * LN_2_HIGH - power as f32 * LN_2_LOW;
    let series =
        1.0 + r * (1.0 + r * (0.5 + r * (0.166_665_2 + r * (0.041_666_3 + r * (0.008_368_9 + r * 0.001_394_2)))));
    if x < FLOOR { 0.0 } else { series * f32::from_bits((power.wrapping_add(127) as u32) << 23) }
}

/// Folds `term(x)` into [`LANES`] running values, then folds those.
#[inline(always)]
fn reduce(x: &[f32], start: f32, term: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [start; LANES];
    let (chunks, rest) = x.as_chunks::<LANES>();
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], term(chunk[lane]));
        }
    }
    for (lane, &x) in lanes.iter_mut().zip(rest) {
        *lane = combine(*lane, term(x));
    }
    // Opaque, or the tree below makes LLVM vectorise the loop above two lanes at a time.
    let mut lanes = std::hint::black_box(lanes);
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = combine(lanes[lane], lanes[lane + width]);
        }
    }
    lanes[0]
}

#[inline(always)]
fn sum_of(x: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(x, 0.0, term, |a, b| a + b)
}

#[inline(always)]
pub(super) fn largest_magnitude(x: &[f32]) -> f32 {
    // Magnitudes order as their bits do, and an integer maximum vectorises as it stands.
    f32::from_bits(x.iter().fold(0, |most, x| most.max(x.abs().to_bits())))
}

vectorized! {
    pub fn max(x: &[f32]) -> f32 {
        reduce(x, f32::NEG_INFINITY, |x| x, |a, b| if a > b { a } else { b })
    }
}

vectorized! {
    pub fn all_finite(x: &[f32]) -> bool {
        largest_magnitude(x).is_finite()
    }
}

vectorized! {
    /// The places of the values that reach `floor`.
    pub fn at_least(x: &[f32], floor: f32) -> Vec<u32> {
        let mut places = Vec::new();
        for (index, chunk) in x.chunks(64).enumerate() {
            if chunk.iter().fold(false, |any, &x| any | (x >= floor)) {
                places.extend((index as u32 * 64..).zip(chunk).filter(|(_, x)| **x >= floor).map(|(place, _)| place));
            }
        }
        places
    }
}

vectorized! {
    /// Turns `x` into the unnormalised softmax of `x · scale`, whose largest value is 1, and returns its sum.
    pub fn exponentiate(x: &mut [f32], scale: f32) -> f32 {
        let top = max(x);
        x.iter_mut().for_each(|x| *x = exp((*x - top) * scale));
        sum_of(x, |x| x)
    }
}

vectorized! {
    pub fn softmax(x: &[f32], scale: f32, out: &mut [f32]) {
        out.copy_from_slice(x);
        let inverse = exponentiate(out, scale).recip();
        out.iter_mut().for_each(|out| *out *= inverse);
    }
}

vectorized! {
    pub fn log_sum_exp(x: &[f32]) -> f32 {
        let top = max(x);
        top + sum_of(x, #[inline(always)] |x| exp(x - top)).ln()
    }
}

vectorized! {
    /// The entropy in nats of the softmax of finite `logits`, given their [`log_sum_exp`].
    pub fn entropy(logits: &[f32], normalizer: f32) -> f32 {
        -sum_of(logits, #[inline(always)] |x| exp(x - normalizer) * (x - normalizer))
    }
}

/// Builds `out_width` values from each `width`-long row of `x`, by `fill(index, row, out)`.
#[inline(always)]
fn map_rows(x: &[f32], width: usize, out_width: usize, fill: impl Fn(usize, &[f32], &mut [f32]) + Sync) -> Vec<f32> {
    let isa = Isa::best();
    let mut out = vec![0.0; x.len() / width * out_width];
    pool::for_each_row(&mut out, out_width, |row, out| {
        isa.vectorized(
            #[inline(always)]
            || fill(row, &x[row * width..][..width], out),
        );
    });
    out
}

/// What a normalisation subtracts from a row, and then multiplies it by.
#[inline(always)]
fn moments(x: &[f32], epsilon: f32, centered: bool) -> (f32, f32) {
    let mean = if centered { sum_of(x, |x| x) / x.len() as f32 } else { 0.0 };
    (mean, (sum_of(x, |x| (x - mean) * (x - mean)) / x.len() as f32 + epsilon).sqrt().recip())
}

/// RMS normalisation of each row, or layer normalisation if `centered`.
pub fn normalize(x: &[f32], weight: &[f32], bias: Option<&[f32]>, epsilon: f32, centered: bool) -> Vec<f32> {
    let width = weight.len();
    map_rows(
        x,
        width,
        width,
        #[inline(always)]
        |_, x, out| {
            let (mean, scale) = moments(x, epsilon, centered);
            out.iter_mut().zip(x).zip(weight).for_each(|((out, x), weight)| *out = (x - mean) * scale * weight);
            out.iter_mut().zip(bias.unwrap_or_default()).for_each(|(out, bias)| *out += bias);
        },
    )
}

/// A smooth switch `x · share(x)`. A gated one reads rows of gates and then as many values, and gives their products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    SwiGlu,
    GeGlu,
    Gelu,
}

/// SiLU's value and slope.
#[inline(always)]
fn silu(x: f32) -> (f32, f32) {
    let inverse_share = 1.0 + exp(-x);
    let share = inverse_share.recip();
    (x / inverse_share, share * (1.0 + x * (1.0 - share)))
}

/// The exact GELU's value and slope, by Abramowitz and Stegun's formula 7.1.26 for the error function.
#[inline(always)]
fn gelu(x: f32) -> (f32, f32) {
    const NORMAL_PEAK: f32 = 0.398_942_3;
    let z = x.abs() * std::f32::consts::FRAC_1_SQRT_2;
    let t = (1.0 + 0.327_591_1 * z).recip();
    let series = t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let bell = exp(-z * z);
    let tail = 0.5 * series * bell;
    let share = if x < 0.0 { tail } else { 1.0 - tail };
    (x * share, share + x * NORMAL_PEAK * bell)
}

impl Activation {
    pub fn outputs(self, inputs: usize) -> usize {
        if self == Self::Gelu { inputs } else { inputs / 2 }
    }

    pub fn of_rows(self, x: &[f32], inputs: usize) -> Vec<f32> {
        map_rows(
            x,
            inputs,
            self.outputs(inputs),
            #[inline(always)]
            |_, x, out| {
                let (gates, values) = x.split_at(out.len());
                for (out, &gate) in out.iter_mut().zip(gates) {
                    *out = self.curve(gate).0;
                }
                out.iter_mut().zip(values).for_each(|(out, value)| *out *= value);
            },
        )
    }

    pub fn slopes(self, x: &[f32], gradient: &[f32], inputs: usize) -> Vec<f32> {
        let outputs = self.outputs(inputs);
        map_rows(
            x,
            inputs,
            inputs,
            #[inline(always)]
            |row, x, out| {
                let ((gates, values), (for_gates, for_values)) = (x.split_at(outputs), out.split_at_mut(outputs));
                let inputs = || gates.iter().zip(&gradient[row * outputs..]);
                for (out, (&gate, gradient)) in for_gates.iter_mut().zip(inputs()) {
                    *out = gradient * self.curve(gate).1;
                }
                for_gates.iter_mut().zip(values).for_each(|(out, value)| *out *= value);
                for (out, (&gate, gradient)) in for_values.iter_mut().zip(inputs()) {
                    *out = gradient * self.curve(gate).0;
                }
            },
        )
    }

    #[inline(always)]
    fn curve(self, x: f32) -> (f32, f32) {
        if self == Self::SwiGlu { silu(x) } else { gelu(x) }
    }
}

pub fn normalize_backward(x: &[f32], gradient: &[f32], weight: &[f32], epsilon: f32, centered: bool) -> Vec<f32> {
    let width = weight.len();
    map_rows(
        x,
        width,
        width,
        #[inline(always)]
        |row, x, out| {
            let (mean, scale) = moments(x, epsilon, centered);
            let slopes = || gradient[row * width..].iter().zip(weight).map(|(gradient, weight)| gradient * weight);
            out.iter_mut().zip(slopes()).zip(x).for_each(|((out, slope), x)| *out = slope * (x - mean));
            let along = sum_of(out, |x| x) * scale * scale / width as f32;
            out.iter_mut().zip(slopes()).for_each(|(out, slope)| *out = slope);
            let shift = if centered { sum_of(out, |x| x) / width as f32 } else { 0.0 };
            out.iter_mut().zip(x).for_each(|(out, x)| *out = (*out - shift - (x - mean) * along) * scale);
        },
    )
}

vectorized! {
    /// Turns the gradient for a softmax's `weights` into that for its input.
    pub fn softmax_backward(gradient: &mut [f32], weights: &[f32]) {
        gradient.iter_mut().zip(weights).for_each(|(gradient, weight)| *gradient *= weight);
        let mean = sum_of(gradient, |x| x);
        gradient.iter_mut().zip(weights).for_each(|(gradient, weight)| *gradient -= weight * mean);
    }
}

/// Rotates the first `heads` heads of each row. A row of `turns` holds half a head of cosines, then of sines.
pub fn rotate(x: &[f32], width: usize, heads: usize, turns: &[f32], head_size: usize) -> Vec<f32> {
    let half = head_size / 2;
    map_rows(
        x,
        width,
        width,
        #[inline(always)]
        |row, x, out| {
            let (cosines, sines) = turns[row * head_size..][..head_size].split_at(half);
            out.copy_from_slice(x);
            for head in out.chunks_exact_mut(head_size).take(heads) {
                let (low, high) = head.split_at_mut(half);
                for (((low, high), cos), sin) in low.iter_mut().zip(high).zip(cosines).zip(sines) {
                    (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
                }
            }
        },
    )
}

#[cfg(test)]
mod tests {
    use super::super::noise;
    use super::*;

    #[test]
    fn exp_matches_the_standard_library() {
        for x in (-6300..8700).map(|step| step as f32 / 100.0) {
            assert!((exp(x) / x.exp() - 1.0).abs() < 1e-6, "at {x}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
    }

    #[test]
    fn reductions_match_scalar_twins() {
        for len in [1, 15, 16, 17, 1000] {
            let x: Vec<f32> = noise(len, 3).iter().map(|x| x * 9.0).collect();
            let normalizer = x.iter().map(|x| x.exp()).sum::<f32>().ln();
            let expected_entropy: f32 = x.iter().map(|x| (x - normalizer).exp() * (normalizer - x)).sum();
            assert_eq!(max(&x), x.iter().copied().fold(f32::MIN, f32::max));
            assert!((log_sum_exp(&x) - normalizer).abs() < 1e-4);
            assert!((entropy(&x, normalizer) - expected_entropy).abs() < 1e-3);
            assert_eq!(at_least(&x, 8.0), (0..len as u32).filter(|&i| x[i as usize] >= 8.0).collect::<Vec<_>>());
        }
        assert!(all_finite(&[1.0, -3e38]) && !all_finite(&[1.0, f32::NAN]) && !all_finite(&[f32::NEG_INFINITY]));
    }
}
