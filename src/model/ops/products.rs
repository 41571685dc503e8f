//! Matrix products.

use std::sync::{Arc, OnceLock};

use candle_core::{DType, Result, Storage, Tensor};

use super::{RowOp, from_rows, with_values};
use crate::kernels::{Matrix, cuda, dense};

/// The product with a frozen matrix that is packed for the CPU.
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

    pub fn lookup(&self, ids: &[u32]) -> Result<Tensor> {
        let width = self.matrix.inputs();
        let mut values = vec![0.0; ids.len() * width];
        values.chunks_mut(width).zip(ids).for_each(|(row, &id)| self.matrix.read(id as usize, row));
        from_rows(values, width)
    }
}

fn multiply(x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
    from_rows(with_values(x, |x| matrix.multiply(x))?, matrix.outputs())
}

impl RowOp for Packed {
    const NAME: &'static str = "packed-matmul";

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        multiply(x, &self.matrix)
    }

    fn backward(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let transposed = self.transposed.get_or_init(|| self.matrix.transposed());
        multiply(gradient, transposed.as_ref().map_err(candle_core::Error::msg)?)
    }
}

/// The product with a plain `[outputs, inputs]` tensor.
#[derive(Clone)]
pub struct Dense {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    /// Whatever the type of its inputs, since logits in bf16 are too coarse to subtract. Then the bias is f32 too.
    pub gives_f32: bool,
}

impl RowOp for Dense {
    const NAME: &'static str = "dense-matmul";

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if x.device().is_cpu() {
            let bias = self.bias.as_ref().map(Tensor::to_vec1).transpose()?;
            return on_cpu(x, &self.weight.detach().t()?, bias.as_deref());
        }
        let (weight, bias) = (self.weight.contiguous()?, self.bias.as_ref().map(Tensor::detach));
        let product = cuda::Product { x, weight: &weight, bias: bias.as_ref() };
        product.to_tensor(if self.gives_f32 { DType::F32 } else { x.dtype() })
    }

    fn backward(&self, x: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        product(&gradient.to_dtype(x.dtype())?, &self.weight.detach())
    }

    fn parameters(&self) -> [Option<&Tensor>; 2] {
        [Some(&self.weight), self.bias.as_ref()]
    }

    fn weight_gradient(&self, x: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        product(&gradient.to_dtype(x.dtype())?.t()?, x)
    }
}

fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.device().is_cpu() { on_cpu(a, b, None) } else { a.matmul(b) }
}

pub(super) fn column_sums(x: &Tensor) -> Result<Tensor> {
    product(&Tensor::ones((1, x.dim(0)?), x.dtype(), x.device())?, x)?.squeeze(0)
}

/// candle's own product would bring a second pool of threads to compete with ours.
fn on_cpu(a: &Tensor, b: &Tensor, bias: Option<&[f32]>) -> Result<Tensor> {
    fn view<'a>(storage: &'a Storage, layout: &candle_core::Layout) -> Result<dense::View<'a>> {
        let (Storage::Cpu(storage), &[rows, columns], &[down, across]) = (storage, layout.dims(), layout.stride())
        else {
            candle_core::bail!("a product needs two matrices on one device")
        };
        let values = &storage.as_slice()?[layout.start_offset()..];
        Ok(dense::View { values, shape: [rows, columns], strides: [down, across] })
    }
    let (left, right) = (a.storage_and_layout(), b.storage_and_layout());
    from_rows(dense::product(view(&left.0, left.1)?, view(&right.0, right.1)?, bias), b.dim(1)?)
}
