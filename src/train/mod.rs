//! Fitting and training.

pub mod calibrate;
pub mod course;
pub mod detector;
pub mod examples;
pub mod fabricate;
pub mod lora;
mod network;
mod optimizer;
mod spool;
pub mod synthesize;
