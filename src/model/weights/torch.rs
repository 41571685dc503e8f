//! Finds the tensors in a PyTorch file. Its pickle is parsed as data, and nothing in it is run.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::pickle::read_pth_tensor_info;
use zip::{CompressionMethod, ZipArchive};

use super::{Coding, Entry};

pub(super) fn entries(path: &Path) -> Result<Vec<(String, Entry)>> {
    const UNREADABLE: &str = "it is cut off, or not a file of PyTorch 1.6 or later";
    let mut archive = ZipArchive::new(File::open(path)?).ok().context(UNREADABLE)?;
    // The parser indexes what the pickle claims to hold.
    let tensors = std::panic::catch_unwind(|| read_pth_tensor_info(path, false, None)).ok().context(UNREADABLE)?;
    let entry = |tensor: candle_core::pickle::TensorInfo| {
        let storage = archive.by_name(&tensor.path.replace('\\', "/"))?;
        let is_plain = storage.compression() == CompressionMethod::Stored && tensor.layout.is_contiguous();
        ensure!(is_plain, "`{}` is compressed or strided, which is not implemented", tensor.name);
        // This layout counts its offset in bytes.
        let (offset, len) =
            (tensor.layout.start_offset(), tensor.layout.shape().elem_count() * tensor.dtype.size_in_bytes());
        ensure!(offset.saturating_add(len) as u64 <= storage.size(), "`{}` is outside its storage", tensor.name);
        let start = storage.data_start().context(UNREADABLE)? as usize + offset;
        let entry = Entry::new(Coding::Plain(tensor.dtype.into()), tensor.layout.dims().to_vec(), start..start + len);
        Ok((tensor.name, entry))
    };
    tensors.context(UNREADABLE)?.into_iter().map(entry).collect()
}
