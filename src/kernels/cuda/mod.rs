//! Our CUDA kernels, launched on candle tensors. Only the driver needs the `cuda` feature, so every build checks the
//! code that calls them.

mod choose;
#[cfg_attr(not(feature = "cuda"), path = "no_driver.rs")]
mod driver;
mod prefill;
mod product;

use candle_core::{DType, Device, Result, Shape, Tensor};
pub use choose::{Pick, Rule, choose};
pub use driver::{describe, free_bytes, open};
pub use prefill::Prefill;
pub use product::Product;

const WARP: usize = 32;
pub(super) const MOST_THREADS: usize = 1024;

/// A kernel's parameter, in the low bytes of a word.
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    Address(Option<&'a Tensor>),
    Bits(u32),
}

impl<'a> From<&'a Tensor> for Argument<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Address(Some(tensor))
    }
}

impl From<usize> for Argument<'_> {
    fn from(count: usize) -> Self {
        Self::Bits(count.try_into().unwrap_or(u32::MAX))
    }
}

impl From<f32> for Argument<'_> {
    fn from(value: f32) -> Self {
        Self::Bits(value.to_bits())
    }
}

#[derive(Clone, Copy)]
pub struct Grid {
    blocks: [usize; 2],
    threads: usize,
}

impl Grid {
    /// A block for each row.
    pub fn by_row(rows: usize, width: usize) -> Self {
        Self { blocks: [rows, 1], threads: width.next_multiple_of(WARP).min(MOST_THREADS) }
    }

    /// For kernels that treat each value alone. Few rows are shared among blocks, so that they fill the GPU too.
    pub fn by_value(rows: usize, width: usize) -> Self {
        const THREADS: usize = 256;
        const ENOUGH_BLOCKS: usize = 2048;
        Self { blocks: [rows, width.div_ceil(THREADS).min(ENOUGH_BLOCKS.div_ceil(rows))], threads: THREADS }
    }
}

/// Runs `kernel`, and returns the tensor that it filled through its first parameter.
pub fn fill(
    kernel: &str,
    (shape, dtype, device): (impl Into<Shape>, DType, &Device),
    grid: Grid,
    arguments: &[Argument],
) -> Result<Tensor> {
    // SAFETY: each kernel writes all of its output.
    let out = unsafe { Tensor::empty(shape, dtype, device)? };
    launch(kernel, &out, grid, arguments).map(|()| out)
}

/// Runs the variant of `kernel` for the type of `out`.
pub fn launch(kernel: &str, out: &Tensor, grid: Grid, arguments: &[Argument]) -> Result<()> {
    let word = |argument: &Argument| match *argument {
        Argument::Address(tensor) => tensor.map_or(Ok(0), driver::address),
        Argument::Bits(bits) => Ok(bits.into()),
    };
    let words = [out.into()].iter().chain(arguments).map(word).collect::<Result<Vec<_>>>()?;
    driver::launch(out.device(), &format!("{kernel}_{}", out.dtype().as_str()), (grid.blocks, grid.threads), &words)
}

fn has_tensor_cores_for(dtype: DType) -> bool {
    const AMPERE: u32 = 80;
    dtype != DType::F32 && driver::built_for() >= AMPERE
}

/// Whether the same work may succeed once memory is freed.
pub fn is_out_of_memory(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}");
    ["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"].iter().any(|code| text.contains(code))
}

/// Copies f32 values from another stream or GPU, without making the host wait.
pub fn bring(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    if tensor.device().same_device(device) { Ok(tensor.clone()) } else { driver::copy(tensor, device) }
}
