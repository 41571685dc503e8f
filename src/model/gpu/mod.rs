//! The parts of a network that come from mistral.rs on a GPU: quantized layers and paged attention.

#[cfg_attr(not(feature = "cuda"), path = "no_library.rs")]
mod library;
mod linear;
mod store;

pub use linear::{Linear, Products};
pub use store::Store;
