//! The driver of a build without the `cuda` feature. No GPU opens, so nothing else is reached.

use candle_core::{Device, Error, Result, Tensor};

fn absent<T>() -> Result<T> {
    Err(Error::msg("this build has no CUDA support; install it with `--features cuda`"))
}

pub fn open(_: usize, _: bool) -> Result<Device> {
    absent()
}

pub fn describe(_: &Device) -> Result<String> {
    absent()
}

pub fn free_bytes(_: &Device) -> Result<usize> {
    absent()
}

pub fn address(_: &Tensor) -> Result<u64> {
    absent()
}

pub fn launch(_: &Device, _: &str, _: ([usize; 2], usize), _: &[u64]) -> Result<()> {
    absent()
}

pub fn copy(_: &Tensor, _: &Device) -> Result<Tensor> {
    absent()
}

pub fn multiply(_: &Tensor, _: &Tensor, _: &Tensor, _: bool) -> Result<()> {
    absent()
}

pub fn built_for() -> u32 {
    0
}
