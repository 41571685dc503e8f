//! Where a network's weights go, and in what form.

use anyhow::{Context, Result};
use candle_core::{DType, Device};

use crate::config::{self, Quant};
use crate::kernels::attention::Precision;
use crate::kernels::{Isa, cuda};

#[derive(Clone, Debug)]
pub struct Placement {
    pub device: Device,
    /// Never `Auto`.
    pub quant: Quant,
    /// Whether `quant` was asked for, and is not the default.
    pub is_chosen: bool,
    /// Of activations. On the CPU it is always f32.
    pub dtype: DType,
}

impl Placement {
    pub fn cpu(quant: Quant) -> Self {
        Self::on(Device::Cpu, quant, Quant::Q8)
    }

    fn on(device: Device, quant: Quant, usual: Quant) -> Self {
        let is_chosen = quant != Quant::Auto;
        Self { device, quant: if is_chosen { quant } else { usual }, is_chosen, dtype: DType::F32 }
    }

    /// With `own_stream`, work on a GPU overlaps that of other placements on it.
    pub fn open(choice: config::Device, quant: Quant, own_stream: bool) -> Result<Self> {
        let device = match choice {
            config::Device::Cpu => return Ok(Self::cpu(quant)),
            config::Device::Cuda(index) => {
                cuda::open(index, own_stream).with_context(|| format!("cannot use the GPU {choice}"))?
            }
            config::Device::Auto => match cuda::open(0, own_stream) {
                Ok(device) => device,
                Err(error) => {
                    if cfg!(feature = "cuda") {
                        tracing::warn!("no GPU opened, so this runs on the CPU: {error}");
                    }
                    return Ok(Self::cpu(quant));
                }
            },
        };
        Ok(Self::on(device, quant, Quant::None))
    }

    /// The same place, computing in `dtype` if it is a GPU.
    pub fn computing_in(&self, dtype: DType) -> Self {
        Self { dtype: if self.is_gpu() { dtype } else { DType::F32 }, ..self.clone() }
    }

    /// The same place, for a matrix that must not be quantized.
    pub fn exact(&self) -> Self {
        Self { quant: Quant::None, ..self.clone() }
    }

    /// How a layer's matrix with this many inputs is held. A GPU's kernels read rows in steps of 256, past their end.
    pub fn quant_of(&self, inputs: usize) -> Quant {
        if self.is_gpu() && !inputs.is_multiple_of(256) { Quant::None } else { self.quant }
    }

    pub fn is_gpu(&self) -> bool {
        self.device.is_cuda()
    }

    /// On the CPU, keys, values and adapters are rounded only where the weights are.
    pub fn precision(&self) -> Precision {
        if self.quant == Quant::None { Precision::F32 } else { Precision::F16 }
    }

    pub fn describe(&self) -> Result<String> {
        match self.is_gpu() {
            true => Ok(format!("{} in {}", cuda::describe(&self.device)?, self.dtype.as_str())),
            false => Ok(format!("the CPU ({})", Isa::best().name())),
        }
    }

    pub fn free_bytes(&self) -> Result<usize> {
        if self.is_gpu() {
            return Ok(cuda::free_bytes(&self.device)?);
        }
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        // A container's page cache counts as used, so its own free figure would be too low.
        let in_container = system.cgroup_limits().map_or(u64::MAX, |it| it.total_memory.saturating_sub(it.rss));
        Ok(system.available_memory().min(in_container) as usize)
    }
}

#[cfg(test)]
impl Placement {
    /// The CPU, unless `ICD_TEST_DEVICE` names a GPU.
    pub fn for_tests(quant: Quant) -> Self {
        let choice = std::env::var("ICD_TEST_DEVICE").map_or(config::Device::Cpu, |name| name.parse().unwrap());
        Self::open(choice, quant, false).unwrap()
    }
}
