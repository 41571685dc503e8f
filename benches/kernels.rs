//! The matrix kernels alone, over weights of the default model's shape, beside this machine's memory limit.
//!
//!     cargo bench --bench kernels

use std::hint::black_box;
use std::time::Instant;

use icd::kernels::{Format, Matrix, pool, vector};

const LAYER: [(usize, usize); 4] = [(1600, 960), (960, 960), (5120, 960), (960, 2560)];
const HEAD: (usize, usize) = (49152, 960);

fn fastest_seconds(runs: usize, work: impl Fn()) -> f64 {
    let time = |_| {
        let started = Instant::now();
        work();
        started.elapsed().as_secs_f64()
    };
    (0..runs).map(time).fold(f64::MAX, f64::min)
}

fn main() -> std::io::Result<()> {
    let threads = pool::start(None);
    let values = vec![1.0f32; 128 << 20];
    let shares: Vec<_> = values.chunks(values.len() / threads).collect();
    let seconds = fastest_seconds(8, || drop(black_box(pool::map(shares.clone(), vector::max))));
    println!("{threads} threads read memory at {:.1} GB/s", size_of_val(&values[..]) as f64 / seconds / 1e9);

    let fill = |output: usize, weights: &mut [f32]| weights.fill(output as f32 * 1e-5);
    for (name, format) in [("q4", Format::Q4), ("q8", Format::Q8), ("bf16", Format::Bf16)] {
        let shapes = LAYER.iter().cycle().take(32 * LAYER.len()).chain([&HEAD]);
        let matrices = shapes.map(|&shape| Matrix::pack(format, shape, fill)).collect::<Result<Vec<_>, _>>()?;
        let weights: usize = matrices.iter().map(|matrix| matrix.outputs() * matrix.inputs()).sum();
        let bytes: usize = matrices.iter().map(Matrix::bytes).sum();
        for rows in [1, 2, 4, 8, 16, 64, 240] {
            let seconds = fastest_seconds((64 / rows).clamp(2, 20), || {
                matrices.iter().for_each(|matrix| drop(black_box(matrix.multiply(&values[..rows * matrix.inputs()]))));
            });
            let (read, multiplied) = (bytes as f64 / seconds / 1e9, (rows * weights) as f64 / seconds / 1e9);
            println!("{name} {rows:3} rows: {:7.1} ms, {read:4.1} GB/s, {multiplied:5.1} GMAC/s", seconds * 1e3);
        }
    }
    Ok(())
}
