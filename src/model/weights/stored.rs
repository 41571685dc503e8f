//! One tensor as its file holds it, and packing such tensors for the CPU.

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use half::{bf16, f16};

use crate::config::Quant;
use crate::kernels::{Element, Format, GROUP, Group, Matrix, Quantized};
use crate::model::gguf::BlockType;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Values {
    Floats(Format),
    Blocks(BlockType),
}

/// How a tensor's rows differ from those that the network multiplies by.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Rows {
    #[default]
    AsUsed,
    /// The two halves of each head of this size alternate, as llama.cpp rotates them.
    Interleaved(usize),
    /// Each is still to be scaled to length 1.
    Unnormalized,
}

#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub(super) values: Values,
    pub(super) rows: Rows,
    pub(super) shape: &'a [usize],
    pub(super) bytes: &'a [u8],
}

impl Stored<'_> {
    fn row_bytes(&self, row: usize) -> &[u8] {
        let row = match self.rows {
            Rows::Interleaved(head) => row / head * head + row % (head / 2) * 2 + row % head / (head / 2),
            _ => row,
        };
        let len = self.bytes.len() / self.shape[0];
        &self.bytes[row * len..][..len]
    }

    fn widen(&self, bytes: &[u8], out: &mut [f32]) {
        // Copied, because no format promises alignment.
        match self.values {
            Values::Floats(Format::F16) => f16::widen_all(&bytemuck::pod_collect_to_vec(bytes), out),
            Values::Floats(Format::Bf16) => bf16::widen_all(&bytemuck::pod_collect_to_vec(bytes), out),
            Values::Floats(_) => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
            Values::Blocks(kind) => {
                out.as_chunks_mut::<GROUP>()
                    .0
                    .iter_mut()
                    .zip(kind.groups(bytes))
                    .for_each(|(out, it)| *out = it.weights());
            }
        }
    }

    fn read(&self, row: usize, out: &mut [f32]) {
        self.widen(self.row_bytes(row), out);
        if self.rows == Rows::Unnormalized {
            let length = out.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
            out.iter_mut().for_each(|value| *value /= length);
        }
    }

    pub fn to_vec(self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.iter().product()];
        match (self.rows, values.len()) {
            (Rows::AsUsed, _) => self.widen(self.bytes, &mut values),
            (_, len) => values.chunks_mut(len / self.shape[0]).enumerate().for_each(|(row, out)| self.read(row, out)),
        }
        values
    }

    pub fn to_tensor(self) -> Result<Tensor> {
        Ok(Tensor::from_vec(self.to_vec(), self.shape, &Device::Cpu)?)
    }
}

impl Values {
    /// What is already quantized is never rounded again.
    pub(super) fn format(self, rows: Rows, quant: Quant) -> Format {
        match (self, quant) {
            (Self::Blocks(kind), _) => Format::Quantized(kind.form()),
            (Self::Floats(_), Quant::None) if rows == Rows::Unnormalized => Format::F32,
            (Self::Floats(format), Quant::None) => format,
            (Self::Floats(_), Quant::Auto | Quant::Q8) => Format::Q8,
            (Self::Floats(_), Quant::Q4) => Format::Q4,
        }
    }
}

/// Packs `[outputs, inputs]` tensors into one matrix, each one's outputs after the last's.
pub fn pack(parts: &[Stored], quant: Quant) -> Result<Matrix> {
    let holding_both = |one, other| match (one, other) {
        _ if one == other => one,
        (Format::Quantized(one), Format::Quantized(other)) => Format::Quantized(Quantized::or(one, other)),
        _ => Format::F32,
    };
    let format =
        parts.iter().map(|part| part.values.format(part.rows, quant)).reduce(holding_both).context("no parts")?;
    let rows: Vec<_> = parts.iter().flat_map(|part| (0..part.shape[0]).map(move |row| (part, row))).collect();
    let read = |output: usize, weights: &mut [f32], groups: &mut [Group]| {
        let (part, row) = rows[output];
        let (Values::Blocks(kind), Format::Quantized(_)) = (part.values, format) else {
            part.read(row, weights);
            return false;
        };
        groups.iter_mut().zip(kind.groups(part.row_bytes(row))).for_each(|(out, group)| *out = group);
        true
    };
    Matrix::pack_groups(format, (rows.len(), parts[0].shape[1]), read)
        .context("there is not enough memory for the weights")
}
