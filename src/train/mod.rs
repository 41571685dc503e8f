//! Fitting and training.

pub mod calibrate;
