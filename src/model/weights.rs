//! Reads tensors from safetensors files.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use half::{bf16, f16};
use safetensors::{Dtype, SafeTensors};

use serde_json::Value;

use super::Placement;
use super::hub::weight_files;
use super::linear::Modules;
use crate::config::Quant;
use crate::kernels::{Element, Format, Matrix, map_file};

struct Entry {
    file: usize,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Range<usize>,
}

/// A checkpoint's tensors. Files are mapped, not read, and are let go once the weights are packed.
#[derive(Default)]
pub struct Weights {
    files: Vec<Box<dyn AsRef<[u8]> + Sync>>,
    entries: BTreeMap<String, Entry>,
    quantization: Option<Value>,
}

/// One stored tensor.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    format: Format,
    shape: &'a [usize],
    bytes: &'a [u8],
}

impl Weights {
    pub fn of_model(folder: &Path) -> Result<Self> {
        weight_files(folder)?.iter().try_fold(Self::default(), |weights, name| weights.with_file(&folder.join(name)))
    }

    pub fn with_file(self, path: &Path) -> Result<Self> {
        let open = || self.with_bytes(map_file(&File::open(path)?)?);
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn with_bytes(mut self, file: impl AsRef<[u8]> + Sync + 'static) -> Result<Self> {
        let (header, metadata) =
            SafeTensors::read_metadata(file.as_ref()).context("it is cut off, or not a safetensors file")?;
        let data = size_of::<u64>() + header;
        for (name, info) in metadata.tensors() {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            self.entries
                .insert(name, Entry { file: self.files.len(), dtype: info.dtype, shape: info.shape.clone(), bytes });
        }
        self.files.push(Box::new(file));
        Ok(self)
    }

    /// Declares the checkpoint's `quantization_config`.
    pub fn quantized_by(self, quantization: Option<Value>) -> Self {
        Self { quantization, ..self }
    }

    /// A checkpoint of a bare network lacks the prefix that its tensors have under a head. This adds it.
    pub fn under(mut self, prefix: &str) -> Self {
        if !self.names().any(|name| name.starts_with(prefix)) {
            self.entries = self.entries.into_iter().map(|(name, entry)| (format!("{prefix}{name}"), entry)).collect();
        }
        self
    }

    /// About how much memory the tensors take once they are loaded.
    pub fn held_bytes(&self, placement: &Placement) -> usize {
        let quant = |name: &str, entry: &Entry| match placement.is_gpu() && !name.contains(".layers.") {
            true => Quant::None,
            false => placement.quant_of(entry.shape.last().copied().unwrap_or(1)),
        };
        let bytes = |(name, entry): (&String, &Entry)| match (quant(name, entry), entry.shape.iter().product::<usize>())
        {
            _ if self.quantization.is_some() => entry.bytes.len(),
            (Quant::Q8, count) => count * 17 / 16,
            (Quant::Q4, count) => count * 9 / 16,
            (_, count) if placement.is_gpu() => count * placement.dtype.size_in_bytes(),
            _ => entry.bytes.len(),
        };
        self.entries.iter().map(bytes).sum()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Stored<'_>> {
        let entry = self.entries.get(name).with_context(|| format!("the tensor `{name}` is missing"))?;
        ensure!(entry.shape == shape, "the tensor `{name}` has the shape {:?}, not {shape:?}", entry.shape);
        let format = match entry.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::Bf16,
            other => bail!("the tensor `{name}` is stored as {other:?}; only F32, F16 and BF16 are implemented"),
        };
        Ok(Stored { format, shape: &entry.shape, bytes: self.bytes(entry) })
    }

    fn bytes(&self, entry: &Entry) -> &[u8] {
        &(*self.files[entry.file]).as_ref()[entry.bytes.clone()]
    }

    /// A tensor in the type that it is stored in.
    pub fn raw(&self, name: &str, device: &Device) -> Result<Tensor> {
        let entry = self.entries.get(name).with_context(|| format!("the tensor `{name}` is missing"))?;
        Ok(Tensor::from_raw_buffer(self.bytes(entry), DType::try_from(entry.dtype)?, &entry.shape, device)?)
    }

    pub fn matrices(&self, modules: &Modules, inputs: usize) -> Result<Vec<Stored<'_>>> {
        modules.iter().map(|(name, outputs)| self.get(&format!("{name}.weight"), &[*outputs, inputs])).collect()
    }

    /// The modules' matrices, one below the other, in the placement's type.
    pub fn fused(&self, modules: &Modules, inputs: usize, placement: &Placement) -> Result<Tensor> {
        self.matrices(modules, inputs)?;
        let place = |(name, _): &(String, usize)| {
            Ok(self.raw(&format!("{name}.weight"), &placement.device)?.to_dtype(placement.dtype)?)
        };
        Ok(Tensor::cat(&modules.iter().map(place).collect::<Result<Vec<_>>>()?, 0)?)
    }

    /// The modules' biases end to end, if any has one.
    pub fn biases(&self, modules: &Modules) -> Result<Option<Vec<f32>>> {
        let bias = |(name, outputs): &(String, usize)| match format!("{name}.bias") {
            name if self.contains(&name) => Ok(self.get(&name, &[*outputs])?.to_vec()),
            _ => Ok(vec![0.0; *outputs]),
        };
        let any = modules.iter().any(|(name, _)| self.contains(&format!("{name}.bias")));
        any.then(|| Ok(modules.iter().map(bias).collect::<Result<Vec<_>>>()?.concat())).transpose()
    }

    pub fn quantization(&self) -> Option<&Value> {
        self.quantization.as_ref()
    }

    /// A quantized checkpoint may leave some modules as they were.
    pub fn is_quantized(&self, module: &str) -> bool {
        self.entries.get(&format!("{module}.weight")).is_none_or(|entry| entry.dtype.bitsize() < 16)
    }

    /// The tensors of a quantized module but its bias, by their last name.
    pub fn quantized_parts(&self, module: &str, device: &Device) -> Result<HashMap<String, Tensor>> {
        let parts = self.names().filter_map(|name| Some((name.strip_prefix(module)?.strip_prefix('.')?, name)));
        parts
            .filter(|(part, _)| *part != "bias")
            .map(|(part, name)| Ok((part.into(), self.raw(name, device)?)))
            .collect()
    }
}

impl Stored<'_> {
    /// Widens the values from `start` on into `out`.
    fn read(&self, start: usize, out: &mut [f32]) {
        fn widen<E: Element>(bytes: &[u8], start: usize, out: &mut [f32]) {
            // Copied, because the format does not promise alignment.
            let bytes = &bytes[start * size_of::<E>()..][..out.len() * size_of::<E>()];
            E::widen_all(&bytemuck::pod_collect_to_vec(bytes), out);
        }
        match self.format {
            Format::F16 => widen::<f16>(self.bytes, start, out),
            Format::Bf16 => widen::<bf16>(self.bytes, start, out),
            _ => widen::<f32>(self.bytes, start, out),
        }
    }

    pub fn to_vec(self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.read(0, &mut values);
        values
    }

    pub fn to_tensor(self) -> Result<Tensor> {
        Ok(Tensor::from_vec(self.to_vec(), self.shape, &Device::Cpu)?)
    }
}

/// Packs `[outputs, inputs]` tensors into one matrix, each one's outputs after the last's.
pub fn pack(parts: &[Stored], quant: Quant) -> Result<Matrix> {
    let format = match quant {
        Quant::None if parts.iter().all(|part| part.format == parts[0].format) => parts[0].format,
        Quant::None => Format::F32,
        Quant::Auto | Quant::Q8 => Format::Q8,
        Quant::Q4 => bail!("--quant q4 runs on a GPU only"),
    };
    let inputs = parts[0].shape[1];
    let rows: Vec<_> = parts.iter().flat_map(|part| (0..part.shape[0]).map(move |row| (part, row))).collect();
    let read = |output: usize, weights: &mut [f32]| rows[output].0.read(rows[output].1 * inputs, weights);
    Matrix::pack(format, (rows.len(), inputs), read).context("there is not enough memory for the weights")
}
