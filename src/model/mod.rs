//! Networks, and loading them.

pub mod adapter;
pub mod bart;
pub mod config;
pub mod decoder;
pub mod encoder;
pub mod foreign;
mod gguf;
mod gpu;
pub mod hub;
mod linear;
pub mod ops;
mod paged;
pub mod papers;
mod placement;
mod rope;
mod store;
pub mod weights;

pub use paged::PagedModel;
pub use placement::Placement;

/// Whose states a sequence computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    /// The weights without the weak adapter.
    Base,
    /// The weights with the weak adapter.
    Adapted,
    /// Both, sharing the layers below the adapter.
    Both,
}

/// The next tokens of one sequence.
pub struct Chunk<'a> {
    pub tokens: &'a [u32],
    /// How many tokens of the sequence `blocks` already holds.
    pub start: usize,
    pub blocks: &'a [u32],
    pub view: View,
    /// How many of the last tokens will have their logits read.
    pub outputs: usize,
}

/// One of a pass's outputs.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub chunk: usize,
    pub output: usize,
    pub adapted: bool,
}

/// What the engine needs of a network.
pub trait LanguageModel: Send {
    /// Whether [`View::Both`] is available, and cheaper than two sequences.
    fn shares_trunk(&self) -> bool;
    /// Runs the chunks in one pass over the weights. A chunk may read blocks that an earlier one is filling.
    fn forward(&mut self, chunks: &[Chunk]) -> anyhow::Result<Box<dyn Readout + '_>>;
    /// No request is running.
    fn rest(&mut self) {}
}

/// The final states of a pass. The head runs only for what is asked of it.
pub trait Readout: Send + Sync {
    /// A row of logits for each place. Adapted places come last.
    fn logits(&self, places: &[Place]) -> anyhow::Result<Vec<Vec<f32>>>;
    /// The logits of a few tokens, equal to those in the full row.
    fn logits_of(&self, place: Place, tokens: &[u32]) -> anyhow::Result<Vec<f32>>;
    /// The same rows as [`Self::logits`], left where they were computed.
    fn resident_logits(&self, places: &[Place]) -> anyhow::Result<candle_core::Tensor> {
        Ok(candle_core::Tensor::new(self.logits(places)?, &candle_core::Device::Cpu)?)
    }
}
