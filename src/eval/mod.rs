//! Benchmarks of quality.

pub mod detect;
pub mod statistics;
