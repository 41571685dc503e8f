//! The kernels as candle operations on `[rows, width]` tensors, for the CPU and the GPU, with their gradients.

mod attention;
mod loss;
mod products;
mod rows;

use std::cell::Cell;

pub use attention::{SelfAttention, attend_densely, attend_within, split_heads};
use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaStorage, CustomOp3, Device, InplaceOp1, Layout, Result, Shape, Storage, Tensor};
pub use loss::TokenLoss;
pub use products::{Dense, Packed};
pub use rows::{Norm, Rotate};

use crate::kernels::cuda::{self, Grid};
pub use crate::kernels::vector::Activation;

fn extent(layout: &Layout) -> Result<std::ops::Range<usize>> {
    let (start, end) = layout.contiguous_offsets().ok_or_else(|| candle_core::Error::msg("a strided kernel input"))?;
    Ok(start..end)
}

/// Lends a tensor's values to a CPU kernel.
pub fn with_values<T>(tensor: &Tensor, kernel: impl FnOnce(&[f32]) -> T) -> Result<T> {
    let (storage, layout) = tensor.storage_and_layout();
    match &*storage {
        Storage::Cpu(storage) => Ok(kernel(&storage.as_slice()?[extent(layout)?])),
        _ => candle_core::bail!("this kernel runs on the CPU only"),
    }
}

/// Lends a tensor's values to a CPU kernel that changes them.
pub fn with_values_mut(tensor: &Tensor, kernel: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<()> {
    struct Once<F>(Cell<Option<F>>);
    impl<F: FnOnce(&mut [f32]) -> Result<()>> InplaceOp1 for Once<F> {
        fn name(&self) -> &'static str {
            "in-place"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            match (storage, self.0.take()) {
                (CpuStorage::F32(values), Some(kernel)) => kernel(&mut values[extent(layout)?]),
                _ => candle_core::bail!("this kernel runs once, on f32"),
            }
        }
    }
    tensor.inplace_op1(&Once(Cell::new(Some(kernel))))
}

/// Runs a CPU kernel on two tensors. Its result has the shape of `x`.
fn with_both(x: &Tensor, other: &Tensor, kernel: impl FnOnce(&[f32], &[f32]) -> Vec<f32>) -> Result<Tensor> {
    from_rows(with_values(x, |x| with_values(other, |other| kernel(x, other)))??, x.dim(1)?)
}

/// Runs a GPU kernel that reads `x` and gives a row of `width` for each of its rows.
fn on_gpu(
    (kernel, grid): (&str, fn(usize, usize) -> Grid),
    x: &Tensor,
    width: usize,
    arguments: &[cuda::Argument],
) -> Result<Tensor> {
    let rows = x.dim(0)?;
    cuda::fill(kernel, ((rows, width), x.dtype(), x.device()), grid(rows, width), &[&[x.into()], arguments].concat())
}

pub fn from_rows(values: Vec<f32>, width: usize) -> Result<Tensor> {
    let rows = values.len() / width;
    Tensor::from_vec(values, (rows, width), &Device::Cpu)
}

pub fn select_rows(x: &Tensor, rows: impl Iterator<Item = usize>) -> Result<Tensor> {
    x.index_select(&Tensor::from_iter(rows.map(|row| row as u32), x.device())?, 0)
}

/// An operation on rows, whose gradient is written by hand.
pub trait RowOp: Clone + Send + Sync + 'static {
    const NAME: &'static str;

    /// `x` is contiguous, and nothing done here is recorded for autograd.
    fn forward(&self, x: &Tensor) -> Result<Tensor>;

    /// The gradient for the input `x`, from that for the output `y`.
    fn backward(&self, x: &Tensor, y: &Tensor, gradient: &Tensor) -> Result<Tensor>;

    /// Its weight and its bias, which are trained if they come from variables.
    fn parameters(&self) -> [Option<&Tensor>; 2] {
        [None; 2]
    }

    fn weight_gradient(&self, _x: &Tensor, _gradient: &Tensor) -> Result<Tensor> {
        Err(candle_core::Error::BackwardNotSupported { op: Self::NAME })
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.contiguous()?;
        let [weight, bias] = self.parameters().map(|parameter| parameter.unwrap_or(&x));
        if ![&x, weight, bias].iter().any(|input| input.track_op()) {
            return self.forward(&x);
        }
        x.apply_op3(weight, bias, Recorded { op: self.clone(), result: Some(self.forward(&x.detach())?).into() })
    }
}

/// Joins a result that is already computed to the graph. candle lets an operation do that only from raw storage.
struct Recorded<Op> {
    op: Op,
    result: std::sync::Mutex<Option<Tensor>>,
}

impl<Op> Recorded<Op> {
    fn take(&self) -> Result<Tensor> {
        let result = self.result.lock().ok().and_then(|mut result| result.take());
        result.ok_or_else(|| candle_core::Error::msg("an operation ran twice"))?.contiguous()
    }
}

impl<Op: RowOp> CustomOp3 for Recorded<Op> {
    fn name(&self) -> &'static str {
        Op::NAME
    }

    #[rustfmt::skip]
    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        let result = self.take()?;
        Ok((CpuStorage::F32(with_values(&result, <[f32]>::to_vec)?), result.shape().clone()))
    }

    #[rustfmt::skip]
    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout, _: &CudaStorage, _: &Layout, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let result = self.take()?;
        let (storage, layout) = result.storage_and_layout();
        match &*storage {
            Storage::Cuda(storage) if layout.start_offset() == 0 => Ok((storage.try_clone(layout)?, layout.shape().clone())),
            _ => candle_core::bail!("`{}` gave a part of a tensor", Op::NAME),
        }
    }

    fn bwd(
        &self,
        x: &Tensor,
        _: &Tensor,
        _: &Tensor,
        y: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let (input, gradient) = (x.detach(), gradient.contiguous()?);
        let [weight, bias] = self.op.parameters().map(|parameter| parameter.filter(|it| it.track_op()));
        Ok((
            x.track_op().then(|| self.op.backward(&input, &y.detach(), &gradient)).transpose()?,
            weight.map(|_| self.op.weight_gradient(&input, &gradient)).transpose()?,
            bias.map(|_| products::column_sums(&gradient)).transpose()?,
        ))
    }
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use candle_core::{DType, Var};

    use super::*;
    use crate::config::Quant;
    use crate::kernels::attention::{Heads, Reach};
    use crate::kernels::noise;
    use crate::model::Placement;
    use crate::model::rope::Rope;

    #[test]
    fn gpu_operations_and_their_gradients_equal_the_cpu_s() -> Result<()> {
        const WIDTH: usize = 96;
        let heads = Heads { queries: 4, key_values: 1, size: 16 };
        let run = |device: &Device, dtype: DType, which: usize| {
            let made = |len: usize, seed| Tensor::new(noise(len, seed), device);
            let x = Var::from_tensor(&made(7 * WIDTH, 1)?.reshape((7, WIDTH))?)?;
            let norm = |centered| {
                Ok::<_, candle_core::Error>(Norm {
                    weight: made(WIDTH, 2)?,
                    bias: Some(made(WIDTH, 3)?),
                    epsilon: 1e-5,
                    centered,
                })
            };
            let weight = made(9 * WIDTH, 4)?.reshape((9, WIDTH))?.to_dtype(dtype)?;
            let input = x.to_dtype(dtype)?;
            let y = match which {
                0 | 1 => norm(which == 0)?.apply(&input),
                2..5 => [Activation::SwiGlu, Activation::GeGlu, Activation::Gelu][which - 2].apply(&input),
                5 => Rotate { heads, turns: Rope::new(100.0, heads.size).turns(3..10, device)? }.apply(&input),
                6 => attend_within(&input, 5, heads, Reach { back: 2, ahead: 1 }),
                _ => Dense { weight, bias: None, gives_f32: true }.apply(&input),
            }?;
            let y = y.to_dtype(DType::F32)?.flatten_all()?;
            let slopes = (&y * made(y.elem_count(), 6)?)?.sum_all()?.backward()?;
            Tensor::cat(&[y, slopes.get(&x).expect("it has one").flatten_all()?], 0)?.to_device(&Device::Cpu)
        };
        let gpu = Placement::for_tests(Quant::None);
        for which in 0..8 {
            let expected = run(&Device::Cpu, DType::F32, which)?;
            for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 2e-3), (DType::BF16, 2e-2)] {
                let gap = (run(&gpu.device, gpu.computing_in(dtype).dtype, which)? - &expected)?;
                let [gap, size] = [gap, expected.clone()].map(|x| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>());
                assert!(gap? < tolerance * size?, "operation {which} in {dtype:?}");
            }
        }
        Ok(())
    }
}
