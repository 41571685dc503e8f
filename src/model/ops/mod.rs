//! The kernels as candle operations on `[rows, width]` tensors.

mod training;

use std::sync::{Arc, OnceLock};

pub use training::{MaskedSoftmax, TokenLoss};

use candle_core::{CpuStorage, CustomOp1, Device, Layout, Result, Shape, Storage, Tensor};

use super::rope::Turns;
use crate::kernels::attention::Heads;
use crate::kernels::{Matrix, vector};

fn contiguous<'a>(storage: &'a CpuStorage, layout: &Layout) -> Result<&'a [f32]> {
    let (start, end) = layout.contiguous_offsets().ok_or_else(|| candle_core::Error::msg("a strided kernel input"))?;
    Ok(&storage.as_slice()?[start..end])
}

/// Lends a tensor's values to a kernel that keeps state, and so cannot be an operation.
pub fn with_values<T>(tensor: &Tensor, kernel: impl FnOnce(&[f32]) -> T) -> Result<T> {
    let (storage, layout) = tensor.storage_and_layout();
    match &*storage {
        Storage::Cpu(storage) => Ok(kernel(contiguous(storage, layout)?)),
        _ => candle_core::bail!("this kernel runs on the CPU only"),
    }
}

/// Runs a backward kernel, whose result has the shape of `x`.
fn with_both(x: &Tensor, gradient: &Tensor, kernel: impl FnOnce(&[f32], &[f32]) -> Vec<f32>) -> Result<Tensor> {
    from_rows(with_values(x, |x| with_values(gradient, |gradient| kernel(x, gradient)))??, x.dim(1)?)
}

pub fn from_rows(values: Vec<f32>, width: usize) -> Result<Tensor> {
    let rows = values.len() / width;
    Tensor::from_vec(values, (rows, width), &Device::Cpu)
}

pub fn select_rows(x: &Tensor, rows: impl Iterator<Item = usize>) -> Result<Tensor> {
    x.index_select(&Tensor::from_iter(rows.map(|row| row as u32), x.device())?, 0)
}

/// An operation that treats each row alone.
pub trait RowOp: Clone + Send + Sync + 'static {
    const NAME: &'static str;

    /// The output's values, for an input whose rows are `width` long.
    fn on_cpu(&self, x: &[f32], width: usize) -> Vec<f32>;

    /// The gradient for the input `x`, from that for the output `y`.
    fn backward(&self, x: &Tensor, y: &Tensor, gradient: &Tensor) -> Result<Tensor>;

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        x.contiguous()?.apply_op1(Custom(self.clone()))
    }
}

struct Custom<Op>(Op);

impl<Op: RowOp> CustomOp1 for Custom<Op> {
    fn name(&self) -> &'static str {
        Op::NAME
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let (rows, width) = layout.shape().dims2()?;
        let values = self.0.on_cpu(contiguous(storage, layout)?, width);
        let shape = (rows, values.len() / rows).into();
        Ok((CpuStorage::F32(values), shape))
    }

    fn bwd(&self, x: &Tensor, y: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.0.backward(&x.detach(), &y.detach(), &gradient.contiguous()?).map(Some)
    }
}

/// The product with a frozen, packed matrix.
#[derive(Clone)]
pub struct Packed {
    matrix: Arc<Matrix>,
    /// Packed by the first backward pass.
    transposed: Arc<OnceLock<std::io::Result<Matrix>>>,
}

impl Packed {
    pub fn new(matrix: Matrix) -> Self {
        Self { matrix: Arc::new(matrix), transposed: Arc::default() }
    }

    pub fn matrix(&self) -> &Matrix {
        &self.matrix
    }

    /// The matrix as an embedding table.
    pub fn lookup(&self, ids: &[u32]) -> Result<Tensor> {
        let width = self.matrix().inputs();
        let mut values = vec![0.0; ids.len() * width];
        values.chunks_mut(width).zip(ids).for_each(|(row, &id)| self.matrix().read(id as usize, row));
        from_rows(values, width)
    }
}

impl RowOp for Packed {
    const NAME: &'static str = "packed-matmul";

    fn on_cpu(&self, x: &[f32], _: usize) -> Vec<f32> {
        self.matrix().multiply(x)
    }

    fn backward(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let transposed =
            self.transposed.get_or_init(|| self.matrix.transposed()).as_ref().map_err(candle_core::Error::msg)?;
        from_rows(with_values(gradient, |gradient| transposed.multiply(gradient))?, transposed.outputs())
    }
}

/// RMS normalisation, or layer normalisation if `centered`, of each run as long as `weight`.
#[derive(Clone)]
pub struct Norm {
    pub weight: Arc<[f32]>,
    pub bias: Option<Arc<[f32]>>,
    pub epsilon: f32,
    pub centered: bool,
}

impl RowOp for Norm {
    const NAME: &'static str = "norm";

    fn on_cpu(&self, x: &[f32], _: usize) -> Vec<f32> {
        vector::normalize(x, &self.weight, self.bias.as_deref(), self.epsilon, self.centered)
    }

    fn backward(&self, x: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        if self.centered {
            return Err(candle_core::Error::BackwardNotSupported { op: "layer-norm" });
        }
        with_both(x, gradient, |x, gradient| vector::rms_norm_backward(x, gradient, &self.weight, self.epsilon))
    }
}

#[derive(Clone, Copy)]
pub enum Activation {
    SwiGlu,
    GeGlu,
    Gelu,
}

impl RowOp for Activation {
    const NAME: &'static str = "activation";

    fn on_cpu(&self, x: &[f32], width: usize) -> Vec<f32> {
        match self {
            Self::SwiGlu => vector::swiglu(x, width / 2),
            Self::GeGlu => vector::geglu(x, width / 2),
            Self::Gelu => vector::gelu(x, width),
        }
    }

    fn backward(&self, x: &Tensor, y: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let width = y.dim(1)?;
        match self {
            Self::SwiGlu => with_both(x, gradient, |x, gradient| vector::swiglu_backward(x, gradient, width)),
            _ => Err(candle_core::Error::BackwardNotSupported { op: "gelu" }),
        }
    }
}

/// Rotates the queries and keys in rows of fused projections.
#[derive(Clone)]
pub struct Rotate {
    pub heads: Heads,
    pub turns: Turns,
}

impl RowOp for Rotate {
    const NAME: &'static str = "rope";

    fn on_cpu(&self, x: &[f32], width: usize) -> Vec<f32> {
        vector::rotate(x, width, self.heads.queries + self.heads.key_values, &self.turns.0, self.heads.size)
    }

    fn backward(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let is_sine = |at: usize| at % self.heads.size >= self.heads.size / 2;
        let reversed = self.turns.0.iter().enumerate().map(|(at, &turn)| if is_sine(at) { -turn } else { turn });
        Self { heads: self.heads, turns: Turns(reversed.collect()) }.apply(gradient)
    }
}

/// The queries, keys and values in rows of fused projections.
pub fn split_heads(fused: &Tensor, heads: Heads) -> Result<[Tensor; 3]> {
    let (queries, keys) = (heads.queries * heads.size, heads.key_values * heads.size);
    Ok([fused.narrow(1, 0, queries)?, fused.narrow(1, queries, keys)?, fused.narrow(1, queries + keys, keys)?])
}
