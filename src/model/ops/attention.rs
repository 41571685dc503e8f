//! Attention that autograd can follow.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{Result, Tensor};

use super::{RowOp, from_rows, on_gpu, with_both, with_values};
use crate::kernels::attention::{Heads, KvStore, Precision, Reach};
use crate::kernels::cuda::Grid;
use crate::kernels::{dense, pool, vector};
use crate::model::store::{private_blocks, whole_spans};

/// Heads are attended a few at a time, so that their scores stay under this many values.
const MOST_SCORES: usize = 1 << 27;

/// The queries, keys and values in rows of fused projections.
pub fn split_heads(fused: &Tensor, heads: Heads) -> Result<[Tensor; 3]> {
    let (queries, keys) = (heads.queries * heads.size, heads.key_values * heads.size);
    Ok([fused.narrow(1, 0, queries)?, fused.narrow(1, queries, keys)?, fused.narrow(1, queries + keys, keys)?])
}

/// `[key heads, tokens × heads that share one, size]`, from a row a token.
fn by_key_head(x: &Tensor, key_heads: usize, size: usize) -> Result<Tensor> {
    x.reshape((x.dim(0)?, key_heads, ()))?.transpose(0, 1)?.contiguous()?.reshape((key_heads, (), size))
}

/// Attention for the last `queries` tokens of the one sequence that `fused` holds.
pub fn attend_within(fused: &Tensor, queries: usize, heads: Heads, reach: Reach) -> Result<Tensor> {
    let [all_queries, keys, values] = split_heads(fused, heads)?;
    let [keys, values] = [keys, values].map(|x| by_key_head(&x, heads.key_values, heads.size));
    attend_densely(&all_queries.narrow(0, fused.dim(0)? - queries, queries)?, [&keys?, &values?], reach)
}

/// Attention by matrix products. `rows` are the queries of the last tokens of `[key heads, tokens, size]`.
pub fn attend_densely(rows: &Tensor, [keys, values]: [&Tensor; 2], reach: Reach) -> Result<Tensor> {
    let ((queries, width), (key_heads, tokens, size)) = (rows.dims2()?, keys.dims3()?);
    let group = width / size / key_heads;
    let softmax = MaskedSoftmax { queries, group, reach, scale: (size as f32).sqrt().recip() };
    let (rows, at_once) = (by_key_head(rows, key_heads, size)?, (MOST_SCORES / (queries * group * tokens)).max(1));
    let attend = |first: usize| {
        let own = |all: &Tensor| all.narrow(0, first, at_once.min(key_heads - first));
        let scores = own(&rows)?.matmul(&own(keys)?.t()?)?;
        softmax.apply(&scores.flatten_to(1)?)?.reshape(scores.shape())?.matmul(&own(values)?)
    };
    let attended = Tensor::cat(&(0..key_heads).step_by(at_once).map(attend).collect::<Result<Vec<_>>>()?, 0)?;
    attended.reshape((key_heads, queries, group * size))?.transpose(0, 1)?.contiguous()?.flatten_from(1)
}

/// The softmax of each scaled row over what its query sees. Rows run through a `group` of heads, then the queries.
#[derive(Clone, Copy)]
struct MaskedSoftmax {
    queries: usize,
    group: usize,
    reach: Reach,
    scale: f32,
}

impl RowOp for MaskedSoftmax {
    const NAME: &'static str = "masked-softmax";

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (Self { queries, group, reach, scale }, tokens) = (*self, x.dim(1)?);
        if x.device().is_cuda() {
            let counts = [tokens, queries, group, reach.back, reach.ahead].map(Into::into);
            return on_gpu(("masked_softmax", Grid::by_row), x, tokens, &[&counts[..], &[scale.into()]].concat());
        }
        let mut weights = vec![0.0; x.elem_count()];
        with_values(x, |x| {
            pool::for_each_row(&mut weights, tokens, |row, weights| {
                let visible = reach.visible(tokens - queries + row / group % queries, tokens);
                vector::softmax(&x[row * tokens..][visible.clone()], scale, &mut weights[visible]);
            });
        })?;
        from_rows(weights, tokens)
    }

    fn backward(&self, _: &Tensor, weights: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        let mean = (weights * gradient)?.sum_keepdim(1)?;
        (weights * gradient.broadcast_sub(&mean)?)? * f64::from(self.scale)
    }
}

/// Attention inside each of a batch's whole sequences, which are given as `(length, queries)`.
#[derive(Clone)]
pub struct SelfAttention {
    heads: Heads,
    reach: Reach,
    sequences: Arc<[(usize, usize)]>,
    /// One layer's worth, which every layer reuses, and each sequence's blocks in it.
    scratch: Arc<(Mutex<KvStore>, Vec<Vec<u32>>)>,
}

impl SelfAttention {
    pub fn new(heads: Heads, lengths: &[usize]) -> Result<Self> {
        let (tables, blocks) = private_blocks(lengths.iter().copied());
        let scratch = Arc::new((KvStore::new(heads, 1, blocks, Precision::F32)?.into(), tables));
        Ok(Self {
            heads,
            reach: Reach::EVERYWHERE,
            sequences: lengths.iter().map(|&all| (all, all)).collect(),
            scratch,
        })
    }

    /// The same sequences, where only the last `queries` of each attend.
    pub fn with(&self, reach: Reach, queries: &[usize]) -> Self {
        let sequences = self.sequences.iter().zip(queries).map(|(&(length, _), &queries)| (length, queries)).collect();
        Self { reach, sequences, ..self.clone() }
    }

    /// The rows that attend.
    pub fn query_rows(&self) -> impl Iterator<Item = usize> {
        whole_spans(&self.sequences, &self.scratch.1, 0).into_iter().flat_map(|span| span.query_rows())
    }

    pub fn attend(&self, fused: &Tensor) -> Result<Tensor> {
        if fused.device().is_cpu() {
            return self.apply(fused);
        }
        let attended = whole_spans(&self.sequences, &self.scratch.1, 0).into_iter().map(|span| {
            attend_within(&fused.narrow(0, span.rows.start, span.rows.len())?, span.queries, self.heads, self.reach)
        });
        Tensor::cat(&attended.collect::<Result<Vec<_>>>()?, 0)
    }
}

impl RowOp for SelfAttention {
    const NAME: &'static str = "self-attention";

    fn forward(&self, fused: &Tensor) -> Result<Tensor> {
        let spans = whole_spans(&self.sequences, &self.scratch.1, 0);
        let mut store = self.scratch.0.lock().unwrap_or_else(PoisonError::into_inner);
        let attended = with_values(fused, |fused| {
            store.write(fused, &spans);
            store.attend((fused, self.heads.fused_width()), &spans, self.reach)
        });
        from_rows(attended?, self.heads.queries * self.heads.size)
    }

    fn backward(&self, fused: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Tensor> {
        with_both(fused, gradient, |fused, gradient| {
            dense::attention_backward(fused, gradient, self.heads, &self.sequences, self.reach)
        })
    }
}
