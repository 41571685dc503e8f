//! Norms, activations and rotations.

use candle_core::{Result, Tensor};

use super::products::column_sums;
use super::{Activation, RowOp, from_rows, on_gpu, with_both, with_values};
use crate::kernels::attention::Heads;
use crate::kernels::cuda::{Argument, Grid};
use crate::kernels::vector;
use crate::model::rope::Turns;

/// RMS normalisation, or layer normalisation if `centered`, of each row. Its tensors are f32.
#[derive(Clone)]
pub struct Norm {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub epsilon: f32,
    pub centered: bool,
}

impl Norm {
    fn settings(&self) -> [Argument<'static>; 3] {
        [self.weight.elem_count().into(), self.epsilon.into(), usize::from(self.centered).into()]
    }
}

impl RowOp for Norm {
    const NAME: &'static str = "norm";

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if x.device().is_cuda() {
            let parameters = self.parameters().map(Argument::Address);
            return on_gpu(("normalize", Grid::by_row), x, x.dim(1)?, &[&parameters[..], &self.settings()].concat());
        }
        let bias = self.bias.as_ref().map(Tensor::to_vec1).transpose()?;
        with_both(x, &self.weight, |x, weight| {
            vector::normalize(x, weight, bias.as_deref(), self.epsilon, self.centered)
        })
    }

    fn backward(&self, x: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        if x.device().is_cuda() {
            let inputs = [gradient, &self.weight].map(Argument::from);
            return on_gpu(
                ("normalize_backward", Grid::by_row),
                x,
                x.dim(1)?,
                &[&inputs[..], &self.settings()].concat(),
            );
        }
        let weight = self.weight.to_vec1()?;
        with_both(x, gradient, |x, slopes| vector::normalize_backward(x, slopes, &weight, self.epsilon, self.centered))
    }

    fn parameters(&self) -> [Option<&Tensor>; 2] {
        [Some(&self.weight), self.bias.as_ref()]
    }

    fn weight_gradient(&self, x: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let unit = Self { weight: self.weight.ones_like()?, bias: None, ..*self };
        column_sums(&(unit.forward(x)? * gradient)?)
    }
}

impl RowOp for Activation {
    const NAME: &'static str = "activation";

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (inputs, outputs) = (x.dim(1)?, self.outputs(x.dim(1)?));
        match x.device().is_cuda() {
            true => on_gpu(("activate", Grid::by_value), x, outputs, &[outputs.into(), (*self as usize).into()]),
            false => from_rows(with_values(x, |x| self.of_rows(x, inputs))?, outputs),
        }
    }

    fn backward(&self, x: &Tensor, y: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let (inputs, outputs) = (x.dim(1)?, y.dim(1)?);
        match x.device().is_cuda() {
            true => on_gpu(
                ("activate_backward", Grid::by_value),
                x,
                inputs,
                &[gradient.into(), outputs.into(), (*self as usize).into()],
            ),
            false => with_both(x, gradient, |x, gradient| self.slopes(x, gradient, inputs)),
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

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (width, rotated, size) = (x.dim(1)?, self.heads.queries + self.heads.key_values, self.heads.size);
        match x.device().is_cuda() {
            true => on_gpu(
                ("rotate", Grid::by_value),
                x,
                width,
                &[(&self.turns.0).into(), width.into(), rotated.into(), size.into()],
            ),
            false => with_both(x, &self.turns.0, |x, turns| vector::rotate(x, width, rotated, turns, size)),
        }
    }

    fn backward(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        Self { heads: self.heads, turns: self.turns.reversed()? }.forward(gradient)
    }
}
