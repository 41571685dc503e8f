//! Numbered records in a temporary file, so that memory does not grow with the data.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result};
use bytemuck::Pod;

pub struct Spool {
    file: File,
    /// Each record's offset and length.
    places: HashMap<usize, (u64, usize)>,
}

impl Spool {
    /// The system's temporary folder may itself be memory, so the caller names one.
    pub fn new(folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).with_context(|| format!("cannot write in {}", folder.display()))?;
        Ok(Self { file, places: HashMap::new() })
    }

    pub fn put<T: Pod>(&mut self, key: usize, values: &[T]) -> Result<()> {
        self.places.insert(key, (self.file.seek(SeekFrom::End(0))?, values.len()));
        self.file.write_all(bytemuck::cast_slice(values)).context("cannot write a temporary file")
    }

    pub fn get<T: Pod>(&mut self, key: usize) -> Result<Option<Vec<T>>> {
        let Some(&(offset, len)) = self.places.get(&key) else { return Ok(None) };
        let mut values = vec![T::zeroed(); len];
        self.file.seek(SeekFrom::Start(offset))?;
        self.file.read_exact(bytemuck::cast_slice_mut(&mut values))?;
        Ok(Some(values))
    }
}
