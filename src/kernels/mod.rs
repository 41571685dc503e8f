//! Kernels: for the CPU on plain slices, and for CUDA.
//!
//! Each output value is summed in one fixed order, whatever the batch size or thread count. That is what makes a
//! batched answer equal a lone one bit for bit.
#![allow(unsafe_code)]

pub mod adam;
pub mod attention;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod cuda;
pub mod dense;
mod element;
mod format;
mod isa;
mod layout;
mod matrix;
mod memory;
pub mod pool;
mod portable;
mod quantized;
mod tile;
pub mod vector;

pub use element::Element;
pub use format::{Format, Quantized};
pub use isa::Isa;
pub use matrix::Matrix;
pub use memory::map_file;
pub use quantized::{GROUP, Group};

/// Output columns in a weight panel, and tokens in a KV block: one AVX-512 register of `f32`, or two of AVX2.
pub const LANES: usize = 16;

/// One row of a tile's results.
type Lanes = [f32; LANES];

/// Evaluates `$body` with the run-time row count `$rows` as the constant `$name`, so that tiles unroll. Only the tiles
/// that `$registers` has are compiled.
macro_rules! with_rows {
    ($registers:ty, $rows:expr, $name:ident => $body:expr) => {
        with_rows!($registers, $rows, $name => $body; 1 2 3 4 5 6 7 8)
    };
    ($registers:ty, $rows:expr, $name:ident => $body:expr; $($count:literal)*) => {
        match $rows {
            $($count if const { $count <= <$registers>::TILE_ROWS } => {
                const $name: usize = $count;
                $body
            })*
            rows => unreachable!("no tile has {rows} rows"),
        }
    };
}
use with_rows;

/// Splits `0..len` into the fewest runs of at most `most`, evenly: a short last tile would waste its loads.
fn even_runs(len: usize, most: usize) -> impl ExactSizeIterator<Item = std::ops::Range<usize>> + Clone {
    let runs = len.div_ceil(most);
    (0..runs).map(move |run| run * len / runs..(run + 1) * len / runs)
}

#[cfg(test)]
pub fn noise(len: usize, seed: u64) -> Vec<f32> {
    use rand::{Rng, SeedableRng};
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}
