//! Our CUDA kernels, launched on candle tensors. Only the driver needs the `cuda` feature, so every build checks the
//! code that calls them.

mod choose;
#[cfg_attr(not(feature = "cuda"), path = "no_driver.rs")]
mod driver;

use candle_core::{DType, Device, Result, Shape, Tensor};
pub use choose::{Pick, Rule, choose};
pub use driver::{describe, exact_product, free_bytes, open};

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

/// Runs `kernel` with a block for each of `rows`, and returns the tensor that it filled through its first parameter.
pub fn fill(
    kernel: &str,
    (shape, dtype, device): (impl Into<Shape>, DType, &Device),
    rows: usize,
    arguments: &[Argument],
) -> Result<Tensor> {
    // SAFETY: each kernel writes all of its output.
    let out = unsafe { Tensor::empty(shape, dtype, device)? };
    launch(kernel, &out, (rows, out.elem_count() / rows), arguments)?;
    Ok(out)
}

/// Runs the variant of `kernel` for the type of `out`, on `rows` of about `width` values.
pub fn launch(kernel: &str, out: &Tensor, (rows, width): (usize, usize), arguments: &[Argument]) -> Result<()> {
    let word = |argument: &Argument| match *argument {
        Argument::Address(tensor) => tensor.map_or(Ok(0), driver::address),
        Argument::Bits(bits) => Ok(bits.into()),
    };
    let words = [out.into()].iter().chain(arguments).map(word).collect::<Result<Vec<_>>>()?;
    let threads = width.next_multiple_of(WARP).min(MOST_THREADS);
    driver::launch(out.device(), &format!("{kernel}_{}", out.dtype().as_str()), (rows, threads), &words)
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
