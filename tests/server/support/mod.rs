//! Servers to test, and a client for them.

mod client;
mod desk;
mod process;
mod rig;

use std::fs;
use std::path::{Path, PathBuf};

pub use client::Client;
pub use desk::{Desk, run};
pub use process::{Server, icd, refusal};
pub use rig::{Rig, script};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
/// A tiny model with a top-layer weak adapter, at a contrast that changes many tokens.
pub const LLAMA: [&str; 6] =
    ["--model", "models/llama", "--weak-adapter", "adapters/llama-top", "--contrast-alpha=0.1", "--contrast-beta=2"];

pub fn fixture(name: &str) -> PathBuf {
    // From the working folder, so that the executable can be carried to another machine.
    std::path::absolute(Path::new("tests/fixtures").join(name)).unwrap()
}

pub fn test_device() -> String {
    std::env::var("ICD_TEST_DEVICE").unwrap_or("cpu".into())
}

pub fn cases(name: &str) -> Vec<Value> {
    let cases: Vec<Value> = icd::files::read_json(&fixture(name)).unwrap();
    assert!(!cases.is_empty());
    cases
}

/// `base`, with the fields of `changes` set.
pub fn with(base: &Value, changes: Value) -> Value {
    let mut merged = base.clone();
    merged.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    merged
}

/// A short, seeded chat request, with `changes`.
pub fn question(changes: Value) -> Value {
    with(
        &json!({"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 16, "seed": 1}),
        changes,
    )
}

pub fn items(list: &Value) -> &Vec<Value> {
    list.as_array().unwrap_or_else(|| panic!("{list} is not a list"))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

pub fn path(path: &impl AsRef<Path>) -> &str {
    path.as_ref().to_str().unwrap()
}

/// A copy of a fixture folder, with `changes` to one of its JSON files.
pub fn edited(folder: &str, file: &str, changes: Value) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fs::read_dir(fixture(folder)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    let file = copy.path().join(file);
    fs::write(&file, with(&icd::files::read_json(&file).unwrap(), changes).to_string()).unwrap();
    copy
}

#[track_caller]
pub fn assert_holds(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

/// Waits for something that another thread or process will bring about.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    for _ in 0..6000 {
        if holds() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    panic!("it did not happen within a minute");
}
