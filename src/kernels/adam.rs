//! AdamW's update, in one pass over the parameters.

use candle_core::{Result, Tensor};

use super::{Isa, cuda, pool};

const RUN: usize = 1 << 16;

#[derive(Clone, Copy)]
pub struct AdamStep {
    /// Scales the gradient.
    pub clip: f32,
    pub mean_decay: f32,
    pub square_decay: f32,
    /// The learning rate, with the mean's bias corrected.
    pub rate: f32,
    /// Corrects the square's bias.
    pub square_gain: f32,
    pub epsilon: f32,
    /// The share of a parameter that weight decay leaves.
    pub kept: f32,
}

impl AdamStep {
    pub fn on_cpu(self, [parameters, means, squares]: [&mut [f32]; 3], gradient: &[f32]) {
        let runs = parameters.chunks_mut(RUN).zip(means.chunks_mut(RUN)).zip(squares.chunks_mut(RUN));
        pool::map(runs.zip(gradient.chunks(RUN)).collect(), |(((parameters, means), squares), gradient)| {
            Isa::best().vectorized(
                #[inline(always)]
                || {
                    for (((parameter, mean), square), slope) in
                        parameters.iter_mut().zip(means).zip(squares).zip(gradient)
                    {
                        let slope = slope * self.clip;
                        *mean = self.mean_decay * *mean + (1.0 - self.mean_decay) * slope;
                        *square = self.square_decay * *square + (1.0 - self.square_decay) * slope * slope;
                        let spread = (*square * self.square_gain).sqrt() + self.epsilon;
                        *parameter = self.kept * *parameter - self.rate * *mean / spread;
                    }
                },
            );
        });
    }

    pub fn on_gpu(self, [parameters, means, squares]: [&Tensor; 3], gradient: &Tensor) -> Result<()> {
        let Self { clip, mean_decay, square_decay, rate, square_gain, epsilon, kept } = self;
        let count = parameters.elem_count();
        let mut arguments = vec![means.into(), squares.into(), gradient.into(), count.into()];
        arguments.extend([clip, mean_decay, square_decay, rate, square_gain, epsilon, kept].map(cuda::Argument::from));
        cuda::launch("adamw", parameters, cuda::Grid::by_row(count.div_ceil(cuda::MOST_THREADS), count), &arguments)
    }
}
