//! Products of plain f32 matrices, for weights that change too often to be packed.

use super::attention::{Heads, Reach};
use super::pool::{self, Disjoint};
use super::{even_runs, vector};

/// Products with fewer multiplications than this stay on one thread.
const PARALLEL_WORK: usize = 1 << 20;

/// A matrix inside a slice.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub values: &'a [f32],
    pub shape: [usize; 2],
    pub strides: [usize; 2],
}

impl<'a> View<'a> {
    fn rows(values: &'a [f32], shape: [usize; 2], stride: usize) -> Self {
        Self { values, shape, strides: [stride, 1] }
    }

    fn transposed(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]], ..self }
    }

    fn last(self) -> usize {
        (self.shape[0] - 1) * self.strides[0] + (self.shape[1] - 1) * self.strides[1]
    }
}

/// Adds `scale · a · b` to the rows of `out`, which are `stride` apart.
fn add_product(out: &mut [f32], stride: usize, a: View, b: View, scale: f32) {
    let ([rows, inner], columns) = (a.shape, b.shape[1]);
    assert!(inner == b.shape[0] && a.last() < a.values.len() && b.last() < b.values.len());
    assert!((rows - 1) * stride + columns <= out.len() && columns <= stride);
    let [a_row, a_column, b_row, b_column] =
        [a.strides[0], a.strides[1], b.strides[0], b.strides[1]].map(|stride| stride as isize);
    // SAFETY: asserted above.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            rows, columns, inner,
            out.as_mut_ptr(), 1, stride as isize, true,
            a.values.as_ptr(), a_column, a_row,
            b.values.as_ptr(), b_column, b_row,
            1.0, scale, false, false, false, gemm::Parallelism::None,
        );
    };
}

/// `a · b`, with `bias` added to each row.
pub fn product(a: View, b: View, bias: Option<&[f32]>) -> Vec<f32> {
    let ([rows, inner], columns) = (a.shape, b.shape[1]);
    let mut product = bias.map_or_else(|| vec![0.0; rows * columns], |bias| bias.repeat(rows));
    let threads = if rows * inner * columns < PARALLEL_WORK { 1 } else { pool::start(None) };
    let shares: Vec<_> = even_runs(rows, rows.div_ceil(threads)).collect();
    let out = Disjoint::new(&mut product);
    pool::for_each(shares.len(), |task| {
        let share = &shares[task];
        let own = View { values: &a.values[share.start * a.strides[0]..], shape: [share.len(), inner], ..a };
        // SAFETY: one task has these rows.
        add_product(unsafe { out.slice(share.start * columns..share.end * columns) }, columns, own, b, 1.0);
    });
    product
}

/// The gradient for fused projections, from that for the attention of the last `queries` of each `(length, queries)`.
pub fn attention_backward(
    fused: &[f32],
    gradient: &[f32],
    heads: Heads,
    sequences: &[(usize, usize)],
    reach: Reach,
) -> Vec<f32> {
    let (width, size, attended) = (heads.fused_width(), heads.size, heads.queries * heads.size);
    let scale = (size as f32).sqrt().recip();
    let mut slopes = vec![0.0; fused.len()];
    let (mut fused, mut gradient, mut rest) = (fused, gradient, &mut slopes[..]);
    let cut = |&(length, queries): &(usize, usize)| {
        let inputs = fused.split_off(..length * width).zip(gradient.split_off(..queries * attended));
        (inputs.zip(rest.split_off_mut(..length * width)).expect("the sequences fit the batch"), length, queries)
    };
    pool::map(sequences.iter().map(cut).collect(), |(((fused, gradient), slopes), length, queries)| {
        let (mut scores, mut weights) = (vec![0.0; queries * length], vec![0.0; queries * length]);
        for head in 0..heads.queries {
            let key = (heads.queries + head * heads.key_values / heads.queries) * size;
            let (query, value) = ((length - queries) * width + head * size, key + heads.key_values * size);
            let of_head = |start: usize, rows: usize| View::rows(&fused[start..], [rows, size], width);
            let outer = View::rows(&gradient[head * size..], [queries, size], attended);
            scores.fill(0.0);
            add_product(&mut scores, length, of_head(query, queries), of_head(key, length).transposed(), 1.0);
            for (row, (scores, weights)) in scores.chunks(length).zip(weights.chunks_mut(length)).enumerate() {
                let seen = reach.visible(length - queries + row, length);
                vector::softmax(&scores[seen.clone()], scale, &mut weights[seen]);
            }
            let mixing = View::rows(&weights, [queries, length], length);
            add_product(&mut slopes[value..], width, mixing.transposed(), outer, 1.0);
            scores.fill(0.0);
            add_product(&mut scores, length, outer, of_head(value, length).transposed(), 1.0);
            scores.chunks_mut(length).zip(weights.chunks(length)).for_each(|(row, p)| vector::softmax_backward(row, p));
            let inner = View::rows(&scores, [queries, length], length);
            add_product(&mut slopes[query..], width, inner, of_head(key, length), scale);
            add_product(&mut slopes[key..], width, inner.transposed(), of_head(query, queries), scale);
        }
    });
    slopes
}
