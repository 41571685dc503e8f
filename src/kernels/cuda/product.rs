//! Products with a plain `[outputs, inputs]` matrix: ours for a few rows, and cuBLAS's for more.

use candle_core::{DType, Result, Tensor};

use super::{Argument, Grid, driver, has_tensor_cores_for, launch};

/// Of the kernel in product.cu: the most rows, a block's outputs, the inputs that a lane loads at once, and its warps.
const MOST_ROWS: usize = 16;
const BLOCK_OUTPUTS: usize = 16;
const RUN: usize = 8;
const MOST_THREADS: usize = 256;

/// `x · weightᵀ + bias`. Its tensors are contiguous.
pub struct Product<'a> {
    pub x: &'a Tensor,
    pub weight: &'a Tensor,
    /// In the type of the result.
    pub bias: Option<&'a Tensor>,
}

impl Product<'_> {
    /// `dtype` is that of the operands, or f32.
    pub fn to_tensor(&self, dtype: DType) -> Result<Tensor> {
        self.write(self.unwritten(dtype)?, None)
    }

    pub fn plus(&self, base: &Tensor) -> Result<Tensor> {
        match self.is_thin()? {
            true => self.write(self.unwritten(base.dtype())?, Some(base)),
            false => self.add_in_place(&base.force_contiguous()?),
        }
    }

    pub fn add_in_place(&self, base: &Tensor) -> Result<Tensor> {
        self.write(base.clone(), Some(base))
    }

    fn unwritten(&self, dtype: DType) -> Result<Tensor> {
        // SAFETY: `write` fills it.
        unsafe { Tensor::empty((self.x.dim(0)?, self.weight.dim(0)?), dtype, self.x.device()) }
    }

    /// Our kernel reads weights before earlier kernels end, so it cannot take those that training has just made.
    fn is_thin(&self) -> Result<bool> {
        let (rows, inputs) = self.x.dims2()?;
        let suits = rows <= MOST_ROWS && inputs.is_multiple_of(RUN) && has_tensor_cores_for(self.x.dtype());
        Ok(suits && !self.weight.track_op())
    }

    fn write(&self, out: Tensor, base: Option<&Tensor>) -> Result<Tensor> {
        let ((rows, inputs), (outputs, expected)) = (self.x.dims2()?, self.weight.dims2()?);
        if inputs != expected || out.dims() != [rows, outputs] || self.x.dtype() != self.weight.dtype() {
            candle_core::bail!("{:?} times {:?} cannot give {out:?}", self.x, self.weight);
        }
        if self.is_thin()? {
            let tensors = [Some(self.x), Some(self.weight), self.bias, base].map(Argument::Address);
            let arguments = [&tensors[..], &[rows, inputs, outputs].map(Argument::from)].concat();
            let grid = Grid::by_row(outputs.div_ceil(BLOCK_OUTPUTS), (inputs / RUN).min(MOST_THREADS));
            return launch(&format!("product_{}", self.x.dtype().as_str()), &out, grid, &arguments).map(|()| out);
        }
        driver::multiply(&out, self.x, self.weight, base.is_some())?;
        self.bias.map_or(Ok(out.clone()), |bias| out.broadcast_add(bias))
    }
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use candle_core::Device;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::kernels::noise;

    fn check((rows, inputs, outputs): (usize, usize, usize), dtype: DType, gives_f32: bool) -> Result<f32> {
        let (gpu, result) = (driver::open(0, false)?, if gives_f32 { DType::F32 } else { dtype });
        let made = |shape: (usize, usize), seed, dtype| {
            Tensor::from_vec(noise(shape.0 * shape.1, seed), shape, &gpu)?.to_dtype(dtype)
        };
        let (x, weight) = (made((rows, inputs), 1, dtype)?, made((outputs, inputs), 2, dtype)?);
        let (bias, base) = (made((1, outputs), 3, result)?, made((rows, outputs), 4, result)?);
        let exact = |tensor: &Tensor| tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32);
        let plain = exact(&x)?.matmul(&exact(&weight)?.t()?)?;
        let expected = [plain.broadcast_add(&exact(&bias)?)?, (&plain + exact(&base)?)?, (&plain + exact(&base)?)?];

        let product = Product { x: &x, weight: &weight, bias: None };
        let biased = Product { bias: Some(&bias), ..product }.to_tensor(result)?;
        let found = [biased, product.plus(&base)?, product.add_in_place(&base).map(|_| base.clone())?];
        let gaps = (exact(&Tensor::cat(&found, 0)?)? - Tensor::cat(&expected, 0)?)?.abs()?.flatten_all()?;
        Ok(gaps.to_vec1()?.into_iter().max_by(f32::total_cmp).unwrap() / (inputs as f32).sqrt())
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(32))]

        #[test]
        fn gpu_products_equal_the_cpu_s(
            shape in (1..20usize, select(vec![8usize, 24, 30, 256, 1096, 2824]), select(vec![1usize, 24, 203])),
            (dtype, gives_f32) in (select(vec![DType::BF16, DType::F16]), any::<bool>()),
        ) {
            let tolerance = if gives_f32 { 1e-4 } else { 2e-2 };
            let gap = check(shape, dtype, gives_f32).unwrap();
            prop_assert!(gap < tolerance, "{gap}");
        }
    }
}
