//! Tensors that mistral.rs needs in another form than the checkpoint's, in files that it reads after those.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};

use super::faults::Repair;
use crate::model::adapter::{Factors, FactorsByModule};
use crate::model::weights::Weights;
use crate::model::{Placement, hub};

/// The checkpoint's files, then those written to `scratch`. Of tensors with one name, mistral.rs takes the last.
pub fn weight_files(
    folder: &Path,
    adapters: &[&FactorsByModule],
    repair: Option<Repair>,
    placement: &Placement,
    scratch: &Path,
) -> Result<Vec<PathBuf>> {
    let names = hub::weight_files(folder, &|name| folder.join(name).exists())?;
    ensure!(names.iter().all(|name| name.ends_with(".safetensors")), "mistral.rs reads only safetensors files");
    let (weights, mut files) = (Weights::of_model(folder)?, Vec::from_iter(names.iter().map(|name| folder.join(name))));
    let mut add = |name: String, tensor: Tensor| {
        files.push(scratch.join(format!("{}.safetensors", files.len())));
        let saved = tensor.save_safetensors(&name, &files[files.len() - 1]);
        saved.with_context(|| format!("cannot write to {}; free some space, or set TMPDIR", scratch.display()))
    };
    let updates = |name: &str| -> Vec<&Factors> {
        adapters.iter().filter_map(|adapter| adapter.get(name.strip_suffix(".weight")?)).collect()
    };
    let repair_of = |name: &str| repair.and_then(|repair| Some((repair, repair.dimension(name)?)));
    let changed = |name: &str| {
        let mut tensor = weights.raw(name, &Device::Cpu)?;
        for Factors { down, up, scale } in updates(name) {
            tensor = (tensor.to_dtype(DType::F32)? + (up * *scale)?.matmul(down)?)?.to_dtype(placement.dtype)?;
        }
        anyhow::Ok(repair_of(name).map_or(Ok(tensor.clone()), |(repair, dimension)| repair.apply(&tensor, dimension))?)
    };
    for name in weights.names().filter(|name| !updates(name).is_empty() || repair_of(name).is_some()) {
        add(name.into(), changed(name)?)?;
    }

    // On the CPU it takes a layer's experts only as `[experts, inputs, outputs]`, and the hub has a matrix for each.
    let layers = weights.names().filter_map(|name| name.strip_suffix(".0.gate_proj.weight"));
    for experts in layers.filter(|_| !placement.is_gpu()) {
        let stacked = |projections: &[&str]| {
            let fused = |expert: usize| {
                let parts = projections.iter().map(|name| changed(&format!("{experts}.{expert}.{name}_proj.weight")));
                anyhow::Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?.t()?)
            };
            let all = (0..).take_while(|expert| weights.contains(&format!("{experts}.{expert}.gate_proj.weight")));
            anyhow::Ok(Tensor::stack(&all.map(fused).collect::<Result<Vec<_>>>()?, 0)?)
        };
        add(format!("{experts}.gate_up_proj"), stacked(&["gate", "up"])?)?;
        add(format!("{experts}.down_proj"), stacked(&["down"])?)?;
    }
    Ok(files)
}
