//! Linear layers, in the form that suits where they run.

use anyhow::Result;
use candle_core::Tensor;

use super::ops::{self, Dense, Packed, RowOp};
use super::weights::{self, Weights};
use super::{Placement, gpu};
use crate::config::Quant;
use crate::kernels::attention::Precision;
use crate::kernels::{Format, Matrix, cuda};

/// The names and output widths of modules that read the same input, and are fused into one product.
pub type Modules = [(String, usize)];

#[derive(Clone)]
pub enum Linear {
    Packed(Packed),
    Dense(Dense),
    Quantized(gpu::Linear),
}

impl Linear {
    /// A module has a bias if the checkpoint holds one.
    pub fn load(weights: &Weights, modules: &Modules, inputs: usize, placement: &Placement) -> Result<Self> {
        let (quant, bias) = (weights.quant(placement, inputs, false), weights.biases(modules)?);
        if !placement.is_gpu() {
            return Self::pack(weights, modules, inputs, quant, bias);
        }
        let bias = bias.map(|bias| Tensor::new(bias, &placement.device)?.to_dtype(placement.dtype)).transpose()?;
        Ok(match gpu::Products::load(weights, modules, inputs, placement)? {
            Some(products) => Self::Quantized(gpu::Linear { products, bias }),
            None => Self::plain(weights.fused(modules, inputs, placement)?, bias),
        })
    }

    /// A matrix that can be looked up as an embedding table too. On a GPU it is not quantized, and gives f32.
    pub fn load_table(weights: &Weights, modules: &Modules, inputs: usize, placement: &Placement) -> Result<Self> {
        Self::load_biased(weights, modules, inputs, placement, weights.biases(modules)?)
    }

    /// Like [`Self::load_table`], for a bias that is stored under another name.
    pub fn load_biased(
        weights: &Weights,
        modules: &Modules,
        inputs: usize,
        placement: &Placement,
        bias: Option<Vec<f32>>,
    ) -> Result<Self> {
        if !placement.is_gpu() {
            return Self::pack(weights, modules, inputs, weights.quant(placement, inputs, true), bias);
        }
        let bias = bias.map(|bias| Tensor::new(bias, &placement.device)).transpose()?;
        Ok(Self::Dense(Dense { weight: weights.fused(modules, inputs, placement)?, bias, gives_f32: true }))
    }

    fn pack(weights: &Weights, modules: &Modules, inputs: usize, quant: Quant, bias: Option<Vec<f32>>) -> Result<Self> {
        let matrix = weights::pack(&weights.matrices(modules, inputs)?, quant)?;
        Ok(Self::Packed(Packed::new(matrix.with_bias(&bias.unwrap_or_default()))))
    }

    /// It passes gradients back to whatever variables `weight` was built from.
    pub fn plain(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self::Dense(Dense { weight, bias, gives_f32: false })
    }

    /// A small f32 matrix that will not change.
    pub fn frozen(weight: &Tensor, placement: &Placement) -> Result<Self> {
        if placement.is_gpu() {
            return Ok(Self::plain(weight.to_dtype(placement.dtype)?.to_device(&placement.device)?, None));
        }
        let (outputs, inputs) = weight.dims2()?;
        let format = if placement.precision() == Precision::F16 { Format::F16 } else { Format::F32 };
        let matrix = ops::with_values(&weight.contiguous()?, |values| {
            let read = |row: usize, out: &mut [f32]| out.copy_from_slice(&values[row * inputs..][..inputs]);
            Matrix::pack(format, (outputs, inputs), read)
        });
        Ok(Self::Packed(Packed::new(matrix??)))
    }

    pub fn apply(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        match self {
            Self::Packed(packed) => packed.apply(x),
            Self::Dense(dense) => dense.apply(x),
            Self::Quantized(quantized) => quantized.apply(x),
        }
    }

    /// `y`, with the product added to its last rows. It changes `y` in place unless that is all of them, which is how
    /// training adds, so nothing that autograd follows is changed.
    pub fn add_to(&self, y: &Tensor, x: &Tensor) -> candle_core::Result<Tensor> {
        let first = y.dim(0)? - x.dim(0)?;
        let base = y.narrow(0, first, x.dim(0)?)?;
        match self {
            Self::Dense(Dense { weight, bias: None, .. })
                if x.device().is_cuda() && ![x, y, weight].iter().any(|tensor| tensor.track_op()) =>
            {
                let product = cuda::Product { x: &x.contiguous()?, weight, bias: None };
                if first == 0 { product.plus(y) } else { product.add_in_place(&base).map(|_| y.clone()) }
            }
            _ => {
                let sum = (base + self.apply(x)?.to_dtype(y.dtype())?)?;
                if first == 0 { Ok(sum) } else { y.slice_set(&sum, 0, first).map(|()| y.clone()) }
            }
        }
    }

    /// The matrix as an embedding table.
    pub fn lookup(&self, ids: &[u32]) -> candle_core::Result<Tensor> {
        match self {
            Self::Packed(packed) => packed.lookup(ids),
            Self::Dense(dense) => ops::select_rows(&dense.weight, ids.iter().map(|&id| id as usize)),
            Self::Quantized(_) => candle_core::bail!("this matrix was not loaded as a table"),
        }
    }
}
