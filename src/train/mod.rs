//! Fitting and training.

pub mod calibrate;
pub mod examples;
pub mod fabricate;
pub mod lora;
mod network;
mod optimizer;
mod spool;
