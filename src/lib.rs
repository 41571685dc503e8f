//! An inference server that decodes a language model against a deliberately hallucinating one.
//!
//! The modules form layers, and each imports only from those below it. docs/architecture.md follows a request
//! through them.

pub mod cache;
pub mod cli;
pub mod config;
pub mod decode;
pub mod detect;
pub mod engine;
pub mod error;
pub mod eval;
pub mod files;
pub mod http;
pub mod kernels;
pub mod metrics;
pub mod model;
pub mod rows;
pub mod service;
pub mod text;
pub mod train;

/// Settings for a quick property test that runs the same cases every time.
#[cfg(test)]
fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

#[cfg(test)]
fn fixture(name: &str) -> std::path::PathBuf {
    std::path::Path::new("tests/fixtures").join(name)
}
