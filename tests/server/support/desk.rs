//! Files for commands to read and write.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use super::{LLAMA, icd, path};

pub struct Desk(TempDir);

impl Desk {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn at(&self, name: &str) -> String {
        path(&self.0.path().join(name)).to_owned()
    }

    pub fn write(&self, name: &str, contents: &str) -> String {
        fs::write(self.at(name), contents).unwrap();
        self.at(name)
    }

    pub fn rows(&self, name: &str, rows: impl IntoIterator<Item = Value>) -> String {
        self.write(name, &rows.into_iter().map(|row| format!("{row}\n")).collect::<String>())
    }

    pub fn read(&self, name: &str) -> Vec<Value> {
        fs::read_to_string(self.at(name)).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn partial(&self) -> Option<std::path::PathBuf> {
        fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path()).find(|file| path(file).ends_with(".partial"))
    }
}

/// Runs a command on the tiny model, and returns its stdout, or else its stderr.
pub fn run(arguments: &[&str]) -> Result<String, String> {
    let output = icd(arguments)
        .env("ICD_MODEL", LLAMA[1])
        .env("ICD_WEAK_ADAPTER", LLAMA[3])
        .env("ICD_CONTRAST_ALPHA", "0.1")
        .env("ICD_CONTRAST_BETA", "2")
        .output()
        .unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(out) } else { Err(err) }
}
