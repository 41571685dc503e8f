//! Finds tensors in safetensors, PyTorch and GGUF files.

mod stored;
mod torch;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use stored::Values;
pub use stored::{Rows, Stored, pack};

use super::Placement;
use super::gguf::{BlockType, Gguf, is_gguf};
use super::hub::weight_files;
use super::linear::Modules;
use crate::config::Quant;
use crate::kernels::{Format, LANES, map_file};

#[derive(Clone, Copy)]
pub(super) enum Coding {
    Plain(Dtype),
    Blocks(BlockType),
}

pub(super) struct Entry {
    file: usize,
    coding: Coding,
    shape: Vec<usize>,
    bytes: Range<usize>,
    pub rows: Rows,
}

impl Entry {
    pub fn new(coding: Coding, shape: Vec<usize>, bytes: Range<usize>) -> Self {
        Self { file: 0, coding, shape, bytes, rows: Rows::AsUsed }
    }

    fn values(&self) -> Result<Values> {
        Ok(match self.coding {
            Coding::Blocks(kind) => Values::Blocks(kind),
            Coding::Plain(Dtype::F32) => Values::Floats(Format::F32),
            Coding::Plain(Dtype::F16) => Values::Floats(Format::F16),
            Coding::Plain(Dtype::BF16) => Values::Floats(Format::Bf16),
            Coding::Plain(other) => bail!("it is stored as {other:?}; only F32, F16 and BF16 are implemented"),
        })
    }
}

/// A checkpoint's tensors. Files are mapped, not read, and are let go once the weights are packed.
#[derive(Default)]
pub struct Weights {
    files: Vec<Box<dyn AsRef<[u8]> + Sync>>,
    entries: BTreeMap<String, Entry>,
    quantization: Option<Value>,
    /// Whoever picks a GGUF file picks its precision.
    is_as_wanted: bool,
}

impl Weights {
    /// `path` is a folder or a GGUF file.
    pub fn of_model(path: &Path) -> Result<Self> {
        if path.is_file() {
            return Self::default().with_file(path);
        }
        let files = weight_files(path, &|name| path.join(name).exists())?;
        files.iter().try_fold(Self::default(), |weights, name| weights.with_file(&path.join(name)))
    }

    pub fn with_file(self, path: &Path) -> Result<Self> {
        let open = || {
            let file = map_file(&File::open(path)?)?;
            match path.extension().is_some_and(|end| end == "bin") {
                true => self.with_entries(file, torch::entries(path)?),
                false if is_gguf(path) => {
                    let entries = Gguf::parse(&file)?.entries()?;
                    Self { is_as_wanted: true, ..self }.with_entries(file, entries)
                }
                false => self.with_bytes(file),
            }
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn with_bytes(self, file: impl AsRef<[u8]> + Sync + 'static) -> Result<Self> {
        let (header, metadata) =
            SafeTensors::read_metadata(file.as_ref()).context("it is cut off, or not a safetensors file")?;
        let data = size_of::<u64>() + header;
        let entries = metadata.tensors().into_iter().map(|(name, info)| {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            (name, Entry::new(Coding::Plain(info.dtype), info.shape.clone(), bytes))
        });
        self.with_entries(file, entries.collect())
    }

    fn with_entries(mut self, file: impl AsRef<[u8]> + Sync + 'static, entries: Vec<(String, Entry)>) -> Result<Self> {
        ensure!(entries.iter().all(|(_, entry)| entry.bytes.end <= file.as_ref().len()), "it is cut off; get it again");
        self.entries.extend(entries.into_iter().map(|(name, entry)| (name, Entry { file: self.files.len(), ..entry })));
        self.files.push(Box::new(file));
        Ok(self)
    }

    /// Makes the rows of a matrix read as if each had length 1.
    pub fn normalize_rows(&mut self, name: &str) {
        self.entries.get_mut(name).into_iter().for_each(|entry| entry.rows = Rows::Unnormalized);
    }

    /// How the floats of a matrix with this many inputs are held. A table is an embedding or a head.
    pub fn quant(&self, placement: &Placement, inputs: usize, is_table: bool) -> Quant {
        match placement.quant_of(inputs) {
            _ if self.is_as_wanted && !placement.is_chosen || is_table && placement.is_gpu() => Quant::None,
            // Errors in the head go straight into the logits.
            Quant::Q4 if is_table => Quant::Q8,
            quant => quant,
        }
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

    /// About how much memory the tensors take once they are loaded. `is_packed` says that our CPU kernels hold them.
    pub fn held_bytes(&self, placement: &Placement, is_packed: bool) -> usize {
        let bytes = |(name, entry): (&String, &Entry)| {
            let (Ok(values), [outer @ .., inputs]) = (entry.values(), &entry.shape[..]) else {
                return entry.bytes.len();
            };
            let (outputs, is_table) = (outer.iter().product::<usize>(), !name.contains(".layers."));
            let format = match self.quant(placement, *inputs, is_table) {
                quant if is_packed => values.format(entry.rows, quant),
                quant if is_table || quant == Quant::None => return outputs * inputs * placement.dtype.size_in_bytes(),
                quant => Values::Floats(Format::F32).format(entry.rows, quant),
            };
            format.panel_bytes(*inputs) * outputs / LANES
        };
        self.entries.iter().map(bytes).sum()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.entries.iter().map(|(name, entry)| (name.as_str(), &entry.shape[..]))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Stored<'_>> {
        let entry = self.entries.get(name).with_context(|| format!("the tensor `{name}` is missing"))?;
        ensure!(entry.shape == shape, "the tensor `{name}` has the shape {:?}, not {shape:?}", entry.shape);
        let values = entry.values().with_context(|| format!("the tensor `{name}`"))?;
        Ok(Stored { values, rows: entry.rows, shape: &entry.shape, bytes: self.bytes(entry) })
    }

    fn bytes(&self, entry: &Entry) -> &[u8] {
        &(*self.files[entry.file]).as_ref()[entry.bytes.clone()]
    }

    /// A tensor in the type that it is stored in, or in f32 if it must be decoded.
    pub fn raw(&self, name: &str, device: &Device) -> Result<Tensor> {
        let entry = self.entries.get(name).with_context(|| format!("the tensor `{name}` is missing"))?;
        Ok(match (entry.coding, entry.rows) {
            (Coding::Plain(dtype), Rows::AsUsed) => {
                Tensor::from_raw_buffer(self.bytes(entry), DType::try_from(dtype)?, &entry.shape, device)?
            }
            _ => self.get(name, &entry.shape)?.to_tensor()?.to_device(device)?,
        })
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
        self.entries.get(&format!("{module}.weight")).is_none_or(|entry| entry.values().is_err())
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
