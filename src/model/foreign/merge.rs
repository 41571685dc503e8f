//! Adapters for mistral.rs, merged into files that take the place of the tensors that they change.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};

use crate::model::adapter::{Factors, FactorsByModule};
use crate::model::hub;
use crate::model::weights::Weights;

/// The checkpoint's files, then those written to `scratch`. Of tensors with one name, mistral.rs takes the last.
pub fn weight_files(
    folder: &Path,
    adapters: &[&FactorsByModule],
    dtype: DType,
    scratch: &Path,
) -> Result<Vec<PathBuf>> {
    let names = hub::weight_files(folder, &|name| folder.join(name).exists())?;
    ensure!(names.iter().all(|name| name.ends_with(".safetensors")), "mistral.rs reads only safetensors files");
    let (weights, mut files) = (Weights::of_model(folder)?, Vec::from_iter(names.iter().map(|name| folder.join(name))));
    for module in adapters.iter().flat_map(|adapter| adapter.keys()).collect::<BTreeSet<_>>() {
        let (name, file) = (format!("{module}.weight"), scratch.join(format!("{}.safetensors", files.len())));
        ensure!(!weights.is_quantized(module), "an adapter cannot be merged into the quantized `{module}`");
        let mut merged = weights.raw(&name, &Device::Cpu)?.to_dtype(DType::F32)?;
        for Factors { down, up, scale } in adapters.iter().filter_map(|adapter| adapter.get(module)) {
            merged = (merged + (up * *scale)?.matmul(down)?)?;
        }
        let saved = merged.to_dtype(dtype)?.save_safetensors(&name, &file);
        saved.with_context(|| format!("cannot write to {}; free some space, or set TMPDIR", scratch.display()))?;
        files.push(file);
    }
    Ok(files)
}
