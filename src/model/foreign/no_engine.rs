//! Stands where mistral.rs would in a build without the `mistralrs` feature.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde_json::Value;

use crate::model::Placement;

fn absent<T>(what: &str) -> Result<T> {
    bail!("{what} needs the `mistralrs` feature, which this build lacks; install it without `--no-default-features`")
}

pub fn require_architecture(name: &str) -> Result<()> {
    absent(&format!("`{name}` here"))
}

pub enum Engine {}

impl Engine {
    pub fn load(_: &Value, _: Vec<PathBuf>, _: &Placement, _: &Path) -> Result<Self> {
        absent("this model")
    }

    pub fn score(&self, _: &[u32], _: usize) -> Result<Vec<Vec<f32>>> {
        match *self {}
    }

    pub fn start(&self, _: &[u32]) -> Result<Sequence> {
        match *self {}
    }
}

pub enum Sequence {}

impl Sequence {
    pub fn logits(&mut self) -> Result<Vec<f32>> {
        match *self {}
    }

    pub fn append(&self, _: u32) -> Result<()> {
        match *self {}
    }
}
