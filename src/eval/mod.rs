//! Benchmarks of quality.

pub mod choice;
pub mod comparison;
pub mod detect;
pub mod factscore;
pub mod qa;
mod statistics;
pub mod truthfulqa;
