//! Packed weight matrices, and their products with activations.
//!
//! A matrix is a run of panels, each holding [`LANES`] output columns in the order that a tile reads them. A product
//! streams every panel from memory once, and all rows of the batch use it while it is in cache.
//!
//! Panels are cut into pieces, which are dealt in turn to [`PLANES`] regions of memory.

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};

use super::memory::WeightBuffer;
use super::pool::{self, Disjoint};
use super::quantized::{Activations, Block, Bytes, GROUP, Group, Nibbles};
use super::{Element, Isa, LANES, Lanes, TILE_ROWS, even_runs, with_rows};

/// A core reads four runs of memory at once about a quarter faster than it reads one. Eight are slower again.
const PLANES: usize = 4;
/// Rows that cross a task's panels together, few enough to stay in the L2 cache.
const ROWS_PER_PASS: usize = 60;
/// Products with fewer multiplications than this stay on one thread.
const PARALLEL_WORK: usize = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    F16,
    Bf16,
    Quantized(Quantized),
}

/// What the groups of a quantized matrix hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantized {
    /// Levels of eight bits, and not of four.
    pub bytes: bool,
    pub two_scales: bool,
    pub offset: bool,
}

impl Quantized {
    pub const Q4: Self = Self { bytes: false, two_scales: false, offset: false };
    pub const Q8: Self = Self { bytes: true, ..Self::Q4 };

    /// The smallest form that holds the groups of both.
    pub fn or(self, other: Self) -> Self {
        Self {
            bytes: self.bytes | other.bytes,
            two_scales: self.two_scales | other.two_scales,
            offset: self.offset | other.offset,
        }
    }

    #[inline(always)]
    pub fn group(self, weights: &[f32; GROUP]) -> Group {
        if self.bytes { Group::of_8_bits(weights) } else { Group::of_4_bits(weights) }
    }
}

/// Evaluates `$float` with `$element` as the format's float type, or `$quantized` with `$block` as its block.
macro_rules! by_format {
    ($format:expr, $element:ident => $float:expr, $block:ident => $quantized:expr) => {
        match $format {
            Format::F32 => by_format!($element = f32, $float),
            Format::F16 => by_format!($element = f16, $float),
            Format::Bf16 => by_format!($element = bf16, $float),
            Format::Quantized(Quantized { bytes, two_scales, offset }) => match (bytes, two_scales, offset) {
                (false, false, false) => by_format!($block = Block<Nibbles, 1, 0>, $quantized),
                (false, false, true) => by_format!($block = Block<Nibbles, 1, 1>, $quantized),
                (true, false, false) => by_format!($block = Block<Bytes, 1, 0>, $quantized),
                (true, false, true) => by_format!($block = Block<Bytes, 1, 1>, $quantized),
                (_, true, false) => by_format!($block = Block<Bytes, 2, 0>, $quantized),
                (_, true, true) => by_format!($block = Block<Bytes, 2, 1>, $quantized),
            },
        }
    };
    ($name:ident = $type:ty, $body:expr) => {{
        #[allow(dead_code)]
        type $name = $type;
        $body
    }};
}

impl Format {
    pub const Q4: Self = Self::Quantized(Quantized::Q4);
    pub const Q8: Self = Self::Quantized(Quantized::Q8);

    /// Of up to [`GROUP`] inputs of a panel.
    fn piece_bytes(self, inputs: usize) -> usize {
        by_format!(self, E => inputs.min(GROUP) * size_of::<[E; LANES]>(), B => size_of::<B>())
    }

    pub fn panel_bytes(self, inputs: usize) -> usize {
        inputs.div_ceil(GROUP) * self.piece_bytes(inputs)
    }
}

/// Where each panel's pieces are.
#[derive(Clone, Copy)]
struct Layout {
    pieces_per_panel: usize,
    piece_bytes: usize,
    plane_bytes: usize,
}

impl Layout {
    fn new(format: Format, outputs: usize, inputs: usize) -> Self {
        let (pieces_per_panel, piece_bytes) = (inputs.div_ceil(GROUP), format.piece_bytes(inputs));
        let plane_bytes = (outputs.div_ceil(LANES) * pieces_per_panel).div_ceil(PLANES) * piece_bytes;
        Self { pieces_per_panel, piece_bytes, plane_bytes }
    }

    /// The first byte of each.
    #[inline(always)]
    fn pieces(self, panel: usize) -> impl ExactSizeIterator<Item = usize> {
        let pieces = panel * self.pieces_per_panel..(panel + 1) * self.pieces_per_panel;
        pieces.map(move |piece| piece % PLANES * self.plane_bytes + piece / PLANES * self.piece_bytes)
    }
}

pub struct Matrix {
    panels: WeightBuffer,
    layout: Layout,
    /// For each panel, unless all are zero.
    bias: Vec<Lanes>,
    format: Format,
    outputs: usize,
    inputs: usize,
    isa: Isa,
}

/// A product's left side, in the form that the matrix's tiles read.
enum Input<'a> {
    Float(&'a [f32]),
    Quantized(Activations),
}

impl Matrix {
    /// Packs a matrix whose weights for one output are written by `read(output, weights)`.
    pub fn pack(
        format: Format,
        (outputs, inputs): (usize, usize),
        read: impl Fn(usize, &mut [f32]) + Sync,
    ) -> io::Result<Self> {
        Self::pack_groups(format, (outputs, inputs), |output, weights, _| {
            read(output, weights);
            false
        })
    }

    /// Like [`Self::pack`]. If `read` gives true, it wrote the output's groups, which must fit the format, instead.
    pub fn pack_groups(
        format: Format,
        (outputs, inputs): (usize, usize),
        read: impl Fn(usize, &mut [f32], &mut [Group]) -> bool + Sync,
    ) -> io::Result<Self> {
        let (isa, layout) = (Isa::best(), Layout::new(format, outputs, inputs));
        let mut panels = WeightBuffer::zeroed(PLANES * layout.plane_bytes)?;
        let out = Disjoint::new(panels.as_mut_slice::<u8>());
        pool::for_each(outputs.div_ceil(LANES), |index| {
            let mut aligned = vec![0u32; format.panel_bytes(inputs) / size_of::<u32>()];
            let panel = bytemuck::cast_slice_mut(&mut aligned);
            let mut weights = vec![0.0; inputs.next_multiple_of(GROUP)];
            let mut groups = vec![Group::default(); inputs.div_ceil(GROUP)];
            for lane in 0..LANES.min(outputs - index * LANES) {
                let has_groups = read(index * LANES + lane, &mut weights[..inputs], &mut groups);
                set_column(isa, format, (panel, lane), (!has_groups).then_some(&weights), &mut groups);
            }
            for (start, piece) in layout.pieces(index).zip(panel.chunks(layout.piece_bytes)) {
                // SAFETY: each piece belongs to one panel.
                unsafe { out.slice(start..start + piece.len()) }.copy_from_slice(piece);
            }
        });
        Ok(Self { panels, layout, bias: Vec::new(), format, outputs, inputs, isa })
    }

    /// Makes every product add `bias` to its outputs.
    pub fn with_bias(mut self, bias: &[f32]) -> Self {
        if bias.iter().any(|&value| value != 0.0) {
            self.bias = vec![[0.0; LANES]; self.outputs.div_ceil(LANES)];
            self.bias.as_flattened_mut()[..self.outputs].copy_from_slice(bias);
        }
        self
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn bytes(&self) -> usize {
        self.panels.as_slice::<u8>().len()
    }

    /// A quantized panel.
    #[inline(always)]
    fn blocks<B: Pod>(&self, panel: usize) -> impl ExactSizeIterator<Item = &B> {
        let bytes = self.panels.as_slice::<u8>();
        self.layout.pieces(panel).map(|start| bytemuck::from_bytes(&bytes[start..][..size_of::<B>()]))
    }

    /// A panel of floats.
    #[inline(always)]
    fn pieces<E: Element>(&self, panel: usize) -> impl Iterator<Item = &[[E; LANES]]> {
        let (bytes, firsts) = (self.panels.as_slice::<u8>(), (0..self.inputs).step_by(GROUP));
        self.layout.pieces(panel).zip(firsts).map(|(start, first)| {
            bytemuck::cast_slice(&bytes[start..][..(self.inputs - first).min(GROUP) * size_of::<[E; LANES]>()])
        })
    }

    /// Unpacks the weights of one output. For an embedding table, that is a token's vector.
    pub fn read(&self, output: usize, weights: &mut [f32]) {
        let (index, lane) = (output / LANES, output % LANES);
        by_format!(self.format,
            E => weights.iter_mut().zip(self.pieces::<E>(index).flatten()).for_each(|(w, row)| *w = row[lane].widen()),
            B => for (weights, block) in weights.chunks_mut(GROUP).zip(self.blocks::<B>(index)) {
                weights.iter_mut().zip(block.column(lane).weights()).for_each(|(weight, value)| *weight = value);
            }
        );
    }

    pub fn transposed(&self) -> io::Result<Self> {
        let mut weights = vec![0.0; self.outputs * self.inputs];
        pool::for_each_row(&mut weights, self.inputs, |output, weights| self.read(output, weights));
        // Quantizing again, along the other axis, to four bits would double the error.
        let format = if let Format::Quantized(_) = self.format { Format::Q8 } else { self.format };
        Self::pack(format, (self.inputs, self.outputs), |input, column| {
            column
                .iter_mut()
                .zip(weights[input..].iter().step_by(self.inputs))
                .for_each(|(out, weight)| *out = *weight);
        })
    }

    /// `x · selfᵀ`, for row-major `x`.
    pub fn multiply(&self, x: &[f32]) -> Vec<f32> {
        let rows = x.len() / self.inputs;
        let input = self.prepare(x);
        // Not zeroed first: one core would do that, and the others would have to take the lines from its cache.
        let mut product = Vec::with_capacity(rows * self.outputs);
        let out = Disjoint::new(product.spare_capacity_mut());
        let shares = self.shares(rows);
        let passes: Vec<_> = even_runs(rows, ROWS_PER_PASS).collect();
        pool::for_each(shares.len() * passes.len(), |task| {
            for panel in shares[task % shares.len()].clone() {
                let columns = panel * LANES..self.outputs.min((panel + 1) * LANES);
                self.multiply_panel(&input, passes[task / shares.len()].clone(), panel, |row, lanes| {
                    let start = row * self.outputs;
                    // SAFETY: one task has this row of this panel.
                    let out = unsafe { out.slice(start + columns.start..start + columns.end) };
                    let lanes = lanes.map(MaybeUninit::new);
                    match <&mut [_; LANES]>::try_from(&mut *out) {
                        Ok(whole) => *whole = lanes,
                        Err(_) => out.copy_from_slice(&lanes[..columns.len()]),
                    }
                });
            }
        });
        // SAFETY: the tasks covered every row of every panel.
        unsafe { product.set_len(rows * self.outputs) };
        product
    }

    /// The chosen outputs for one row, equal bit for bit to [`Self::multiply`]'s. It reads only their panels.
    pub fn multiply_sparse(&self, x: &[f32], outputs: &[u32]) -> Vec<f32> {
        let input = self.prepare(x);
        let mut product = Vec::with_capacity(outputs.len());
        for neighbours in outputs.chunk_by(|a, b| *a as usize / LANES == *b as usize / LANES) {
            self.multiply_panel(&input, 0..1, neighbours[0] as usize / LANES, |_, lanes| {
                product.extend(neighbours.iter().map(|&output| lanes[output as usize % LANES]));
            });
        }
        product
    }

    /// Cuts the panels into tasks that shrink: long ones stream well, and short last ones let threads end together.
    fn shares(&self, rows: usize) -> Vec<Range<usize>> {
        let panels = self.outputs.div_ceil(LANES);
        let threads = pool::start(None);
        let least = PARALLEL_WORK.div_ceil(rows.max(1) * self.inputs * LANES);
        let mut shares = Vec::new();
        let mut start = 0;
        while start < panels {
            let end = panels.min(start + ((panels - start) / (2 * threads)).max(least));
            shares.push(start..end);
            start = end;
        }
        shares
    }

    fn prepare<'a>(&self, x: &'a [f32]) -> Input<'a> {
        match self.format {
            Format::Quantized(form) => Input::Quantized(Activations::quantize(self.isa, x, self.inputs, form.offset)),
            _ => Input::Float(x),
        }
    }

    #[inline(always)]
    fn multiply_panel(&self, input: &Input, rows: Range<usize>, panel: usize, mut emit: impl FnMut(usize, Lanes)) {
        for tile in even_runs(rows.len(), TILE_ROWS) {
            let first = rows.start + tile.start;
            with_rows!(tile.len(), R => {
                for (row, lanes) in (first..).zip(&mut self.tile::<R>(input, first, panel)) {
                    if let Some(bias) = self.bias.get(panel) {
                        *lanes = std::array::from_fn(|lane| lanes[lane] + bias[lane]);
                    }
                    emit(row, *lanes);
                }
            });
        }
    }

    #[inline(always)]
    fn tile<const R: usize>(&self, input: &Input, first: usize, panel: usize) -> [Lanes; R] {
        match input {
            Input::Float(x) => by_format!(self.format,
                E => self.isa.float_tile::<R, E>(&x[first * self.inputs..], self.inputs, self.pieces(panel)),
                B => unreachable!("quantized weights take quantized input")
            ),
            Input::Quantized(x) => {
                let (levels, sums) =
                    (&x.levels[first * x.stride..], x.sums.get(first * x.stride / GROUP..).unwrap_or_default());
                let tile: [Lanes; R] = by_format!(self.format,
                    E => unreachable!("float weights take float input"),
                    B => self.isa.quantized_tile(levels, sums, self.blocks::<B>(panel))
                );
                let scales = &x.scales[first..][..R];
                std::array::from_fn(|row| tile[row].map(|value| value * scales[row]))
            }
        }
    }
}

/// From `weights` if there are any, else from `groups`.
fn set_column(
    isa: Isa,
    format: Format,
    (panel, lane): (&mut [u8], usize),
    weights: Option<&[f32]>,
    groups: &mut [Group],
) {
    let weights = weights.unwrap_or_default();
    isa.vectorized(
        #[inline(always)]
        || {
            if let Format::Quantized(form) = format {
                for (group, weights) in groups.iter_mut().zip(weights.as_chunks().0) {
                    *group = form.group(weights);
                }
            }
            by_format!(format,
                E => for (row, &weight) in bytemuck::cast_slice_mut::<_, [E; LANES]>(panel).iter_mut().zip(weights) {
                    row[lane] = E::narrow(weight);
                },
                B => for (block, group) in bytemuck::cast_slice_mut::<_, B>(panel).iter_mut().zip(&*groups) {
                    block.set_column(lane, group);
                }
            );
        },
    );
}

#[cfg(test)]
mod tests {
    use super::super::noise;
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(48))]

        #[test]
        fn products_match_a_scalar_twin_and_ignore_the_batch(
            format in prop::sample::select(vec![Format::F32, Format::F16, Format::Bf16, Format::Q8, Format::Q4]),
            isa in prop::sample::select(vec![Isa::best(), Isa::PORTABLE]),
            (rows, outputs, inputs) in (1..70usize, 1..90usize, 1..150usize),
        ) {
            let (weights, x) = (noise(outputs * inputs, 1), noise(rows * inputs, 2));
            let read = |output: usize, out: &mut [f32]| out.copy_from_slice(&weights[output * inputs..][..inputs]);
            let matrix = Matrix { isa, ..Matrix::pack(format, (outputs, inputs), read).unwrap() };
            let product = matrix.multiply(&x);
            let (mut stored, rounding) = (vec![0.0; inputs], if format == Format::Q4 { 0.2 } else { 0.005 });
            for (output, weights) in weights.chunks(inputs).enumerate() {
                matrix.read(output, &mut stored);
                prop_assert!(stored.iter().zip(weights).all(|(stored, weight)| (stored - weight).abs() < rounding));
                for (row, x) in x.chunks(inputs).enumerate() {
                    let expected: f32 = x.iter().zip(&stored).map(|(x, weight)| x * weight).sum();
                    prop_assert!((product[row * outputs + output] - expected).abs() < 1e-3);
                }
            }
            let chosen: Vec<u32> = (0..outputs as u32).step_by(7).collect();
            for (x, batched) in x.chunks(inputs).zip(product.chunks(outputs)) {
                prop_assert_eq!(matrix.multiply(x), batched);
                prop_assert_eq!(matrix.multiply_sparse(x, &chosen), batched.iter().step_by(7).copied().collect::<Vec<_>>());
            }
        }

        #[test]
        fn given_groups_are_kept_whole_and_multiplied_exactly(
            (bytes, two_scales, offset) in any::<(bool, bool, bool)>(),
            isa in prop::sample::select(vec![Isa::best(), Isa::PORTABLE]),
            (rows, outputs, groups) in (1..9usize, 1..40usize, 1..5usize),
        ) {
            let group = |seed: usize| {
                let drawn = noise(GROUP + 3, seed as u64);
                let [first, second, shift] = [0, 1, 2].map(|at| (drawn[GROUP + at] * 64.0).round() / 1024.0);
                Group {
                    levels: std::array::from_fn(|at| (drawn[at] * if bytes { 128.0 } else { 8.0 }).floor() as i8),
                    scales: [first, if two_scales { second } else { first }],
                    offset: if offset { shift } else { 0.0 },
                }
            };
            let (format, inputs) = (Format::Quantized(Quantized { bytes, two_scales, offset }), groups * GROUP);
            let read = |output: usize, _: &mut [f32], out: &mut [Group]| {
                out.iter_mut().zip(output * groups..).for_each(|(out, seed)| *out = group(seed));
                true
            };
            let matrix = Matrix { isa, ..Matrix::pack_groups(format, (outputs, inputs), read).unwrap() };
            let (x, mut stored) = (noise(rows * inputs, 2), vec![0.0; inputs]);
            let product = matrix.multiply(&x);
            for output in 0..outputs {
                matrix.read(output, &mut stored);
                prop_assert_eq!(&stored, &(output * groups..).take(groups).flat_map(|seed| group(seed).weights()).collect::<Vec<_>>());
                for (row, x) in x.chunks(inputs).enumerate() {
                    let expected: f32 = x.iter().zip(&stored).map(|(x, weight)| x * weight).sum();
                    prop_assert!((product[row * outputs + output] - expected).abs() < 5e-3);
                }
            }
        }
    }
}
