//! Packed weight matrices, and their products with activations.
//!
//! A panel holds [`LANES`] output columns in the order that a tile reads them. A pass streams every panel from memory
//! once, and all its rows use it while it is in cache.

use std::array::from_fn;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::Pod;

use super::format::{Format, Quantized, by_format, set_column};
use super::isa::with_registers;
use super::layout::Layout;
use super::memory::WeightBuffer;
use super::pool::{self, Disjoint};
use super::quantized::{Activations, GROUP, Group};
use super::tile::{self, Piece, Registers};
use super::{Element, Isa, LANES, Lanes, even_runs, with_rows};

/// Rows that cross a task's panels together, few enough to stay in the L2 cache.
const ROWS_PER_PASS: usize = 72;
/// Fewer multiplications than this are cheaper to do than to hand over.
const PARALLEL_WORK: usize = 1 << 14;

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
        Self::pack_for(Isa::best(), format, (outputs, inputs), read)
    }

    fn pack_for(
        isa: Isa,
        format: Format,
        (outputs, inputs): (usize, usize),
        read: impl Fn(usize, &mut [f32], &mut [Group]) -> bool + Sync,
    ) -> io::Result<Self> {
        let layout =
            with_registers!(isa, V, _, P => Layout::new((outputs, inputs), P, format.part_bytes(inputs), V::STREAMING));
        let mut panels = WeightBuffer::zeroed(layout.bytes())?;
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
            for (start, part) in layout.parts(index).zip(panel.chunks(layout.part_bytes)) {
                // SAFETY: each part belongs to one panel.
                unsafe { out.slice(start..start + part.len()) }.copy_from_slice(part);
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

    #[inline(always)]
    fn at<T: Pod>(&self, start: usize, count: usize) -> &[T] {
        bytemuck::cast_slice(&self.panels.as_slice::<u8>()[start..][..count * size_of::<T>()])
    }

    /// Unpacks the weights of one output. For an embedding table, that is a token's vector.
    pub fn read(&self, output: usize, weights: &mut [f32]) {
        let lane = output % LANES;
        for (weights, start) in weights.chunks_mut(GROUP).zip(self.layout.parts(output / LANES)) {
            by_format!(self.format,
                E => {
                    let rows = self.at::<[E; LANES]>(start, weights.len());
                    weights.iter_mut().zip(rows).for_each(|(weight, row)| *weight = row[lane].widen());
                },
                B => weights.copy_from_slice(&self.at::<B>(start, 1)[0].column(lane).weights()[..weights.len()])
            );
        }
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
        let (passes, bands) = (Vec::from_iter(even_runs(rows, ROWS_PER_PASS)), self.layout.bands);
        let work = rows * self.inputs * self.outputs;
        // A chunk must not cross into the next pass.
        let grain = if passes.len() == 1 { (PARALLEL_WORK * bands).div_ceil(work.max(1)) } else { 1 };
        pool::for_each_run(passes.len() * bands, grain, work / PARALLEL_WORK, |chunk| {
            let first = chunk.start % bands;
            self.multiply_bands(
                &input,
                passes[chunk.start / bands].clone(),
                first..first + chunk.len(),
                &out,
                0..self.outputs,
            );
        });
        // SAFETY: the tasks covered every row of every panel.
        unsafe { product.set_len(rows * self.outputs) };
        product
    }

    /// The chosen outputs for one row, equal bit for bit to [`Self::multiply`]'s. It reads only their bands.
    pub fn multiply_sparse(&self, x: &[f32], outputs: &[u32]) -> Vec<f32> {
        let (input, width) = (self.prepare(x), self.layout.panels_per_band * LANES);
        let (mut product, mut of_band) = (Vec::with_capacity(outputs.len()), vec![MaybeUninit::new(0.0); width]);
        for neighbours in outputs.chunk_by(|a, b| *a as usize / width == *b as usize / width) {
            let band = neighbours[0] as usize / width;
            self.multiply_bands(
                &input,
                0..1,
                band..band + 1,
                &Disjoint::new(&mut of_band),
                band * width..(band + 1) * width,
            );
            // SAFETY: it starts as zeros.
            product.extend(neighbours.iter().map(|&output| unsafe { of_band[output as usize % width].assume_init() }));
        }
        product
    }

    fn prepare<'a>(&self, x: &'a [f32]) -> Input<'a> {
        match self.format {
            Format::Quantized(form) => Input::Quantized(Activations::quantize(self.isa, x, self.inputs, form.offset)),
            _ => Input::Float(x),
        }
    }

    /// A row of `out` holds the `columns`. No other task may have these `rows` of these `bands`.
    fn multiply_bands(
        &self,
        input: &Input,
        rows: Range<usize>,
        bands: Range<usize>,
        out: &Disjoint<MaybeUninit<f32>>,
        columns: Range<usize>,
    ) {
        with_registers!(self.isa, V, registers, P => registers.run(#[inline(always)] || {
            let tiles = even_runs(rows.len(), V::TILE_ROWS);
            for band in bands {
                let own = band * P * LANES..columns.end.min((band + 1) * P * LANES);
                for (index, tile) in tiles.clone().enumerate() {
                    let (first, fetches) = (rows.start + tile.start, self.layout.fetches(index, tiles.len()));
                    with_rows!(V, tile.len(), R => {
                        for (row, sums) in (first..).zip(&self.tile::<V, R, P>(registers, input, first, band, fetches)) {
                            let start = row * columns.len() + own.start - columns.start;
                            // SAFETY: one task has this row of this band.
                            self.finish(input, row, band, sums, unsafe { out.slice(start..start + own.len()) });
                        }
                    });
                }
            }
        }));
    }

    #[inline(always)]
    fn tile<V: Registers, const R: usize, const P: usize>(
        &self,
        registers: V,
        input: &Input,
        first: usize,
        band: usize,
        fetches: impl ExactSizeIterator<Item = usize>,
    ) -> [[Lanes; P]; R] {
        let pieces = self.layout.pieces(band).zip(fetches);
        match input {
            Input::Float(x) => by_format!(self.format,
                E => {
                    let pieces = pieces.enumerate().map(|(index, (start, ahead))| {
                        let len = (self.inputs - index * GROUP).min(GROUP);
                        Piece { of_panels: from_fn(|panel| self.at(start + panel * self.layout.part_bytes, len)), ahead }
                    });
                    tile::floats::<V, R, P, E>(registers, &x[first * self.inputs..], self.inputs, pieces)
                },
                B => unreachable!("quantized weights take quantized input")
            ),
            Input::Quantized(x) => by_format!(self.format,
                E => unreachable!("float weights take float input"),
                B => {
                    let sums = x.sums.get(first * x.stride / GROUP..).unwrap_or_default();
                    let pieces = pieces.map(|(start, ahead)| Piece { of_panels: self.at::<[B; P]>(start, 1)[0].each_ref(), ahead });
                    tile::quantized(registers, &x.levels[first * x.stride..], sums, pieces)
                }
            ),
        }
    }

    /// Undoes the scale of the row's activations, and adds the bias.
    #[inline(always)]
    fn finish<const P: usize>(
        &self,
        input: &Input,
        row: usize,
        band: usize,
        sums: &[Lanes; P],
        out: &mut [MaybeUninit<f32>],
    ) {
        let scale = if let Input::Quantized(x) = input { x.scales[row] } else { 1.0 };
        for ((out, sums), panel) in out.chunks_mut(LANES).zip(sums).zip(band * P..) {
            let bias = self.bias.get(panel).unwrap_or(&[0.0; LANES]);
            let lanes: [_; LANES] = from_fn(|lane| MaybeUninit::new(sums[lane] * scale + bias[lane]));
            match <&mut [_; LANES]>::try_from(&mut *out) {
                Ok(whole) => *whole = lanes,
                Err(_) => out.copy_from_slice(&lanes[..out.len()]),
            }
        }
    }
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
            isa in prop::sample::select(Isa::available().collect::<Vec<_>>()),
            (rows, outputs, inputs) in (1..2 * ROWS_PER_PASS + 10, 1..90usize, 1..150usize),
        ) {
            let (weights, x) = (noise(outputs * inputs, 1), noise(rows * inputs, 2));
            let read = |output: usize, out: &mut [f32], _: &mut [Group]| {
                out.copy_from_slice(&weights[output * inputs..][..inputs]);
                false
            };
            let bias = noise(outputs, 3);
            let packed = |isa| Matrix::pack_for(isa, format, (outputs, inputs), read).unwrap().with_bias(&bias);
            let matrix = packed(isa);
            let product = matrix.multiply(&x);
            if !matches!(isa, Isa::Portable(_)) {
                prop_assert_eq!(&packed(Isa::best()).multiply(&x), &product);
            }
            let (mut stored, rounding) = (vec![0.0; inputs], if format == Format::Q4 { 0.2 } else { 0.005 });
            for (output, weights) in weights.chunks(inputs).enumerate() {
                matrix.read(output, &mut stored);
                prop_assert!(stored.iter().zip(weights).all(|(stored, weight)| (stored - weight).abs() < rounding));
                for (row, x) in x.chunks(inputs).enumerate() {
                    let expected: f32 = x.iter().zip(&stored).map(|(x, weight)| x * weight).sum();
                    prop_assert!((product[row * outputs + output] - bias[output] - expected).abs() < 1e-3);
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
            isa in prop::sample::select(Isa::available().collect::<Vec<_>>()),
            (rows, outputs, groups) in (1..9usize, 1..40usize, 1..5usize),
        ) {
            let group = |seed: usize| {
                let drawn = noise(GROUP + 3, seed as u64);
                let [first, second, shift] = [0, 1, 2].map(|at| (drawn[GROUP + at] * 64.0).round() / 1024.0);
                Group {
                    levels: from_fn(|at| (drawn[at] * if bytes { 128.0 } else { 8.0 }).floor() as i8),
                    scales: [first, if two_scales { second } else { first }],
                    offset: if offset { shift } else { 0.0 },
                }
            };
            let (format, inputs) = (Format::Quantized(Quantized { bytes, two_scales, offset }), groups * GROUP);
            let read = |output: usize, _: &mut [f32], out: &mut [Group]| {
                out.iter_mut().zip(output * groups..).for_each(|(out, seed)| *out = group(seed));
                true
            };
            let matrix = Matrix::pack_for(isa, format, (outputs, inputs), read).unwrap();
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
