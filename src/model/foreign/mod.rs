//! The architectures that our decoder lacks, through mistral.rs, for one request at a time.
//!
//! Its engine holds a lock on the weights while it waits for a token, so each stream needs a copy of its own.

mod config;
#[cfg_attr(not(feature = "mistralrs"), path = "no_engine.rs")]
mod engine;
mod faults;
mod lane;
mod overlay;

use std::path::Path;
use std::thread::ScopedJoinHandle;

use anyhow::{Result, anyhow};
pub use config::ForeignConfig;

use self::lane::Lane;
use super::adapter::FactorsByModule;
use super::{Chunk, LanguageModel, Place, Placement, Readout, View};

pub struct ForeignModel {
    /// One for each stream that reads the weights as they are, then one for the weak adapter if there is one.
    lanes: Vec<Lane>,
}

impl ForeignModel {
    /// Each of `copies` lists the adapters that are merged into it.
    pub fn load(
        folder: &Path,
        config: &ForeignConfig,
        placement: &Placement,
        copies: &[Vec<&FactorsByModule>],
    ) -> Result<Self> {
        let load = |adapters: &[&FactorsByModule]| {
            let scratch = tempfile::tempdir()?;
            let files = overlay::weight_files(folder, adapters, config.repair, placement, scratch.path())?;
            Lane::new(engine::Engine::load(&config.json, files, placement, scratch.path())?, config.outline.vocabulary)
        };
        // A thread each, in turn: its loader keeps settings in thread-locals, and panics on some faults of a checkpoint.
        let load = |adapters: &Vec<_>| std::thread::scope(|scope| finish(scope.spawn(|| load(adapters))));
        Ok(Self { lanes: copies.iter().map(load).collect::<Result<_>>()? })
    }
}

fn finish<T>(thread: ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("mistral.rs panicked"))?
}

impl LanguageModel for ForeignModel {
    fn shares_trunk(&self) -> bool {
        false
    }

    fn forward(&mut self, chunks: &[Chunk]) -> Result<Box<dyn Readout + '_>> {
        let mut lanes = self.lanes.iter_mut();
        let rows = std::thread::scope(|scope| {
            let start = |chunk| {
                let Chunk { view, .. }: &Chunk = chunk;
                let lane = if *view == View::Adapted { lanes.next_back() } else { lanes.next() };
                scope.spawn(move || lane.expect("each stream of one request has a lane").read(chunk))
            };
            let reading: Vec<_> = chunks.iter().map(start).collect();
            reading.into_iter().map(finish).collect::<Result<_>>()
        });
        Ok(Box::new(Rows(rows?)))
    }

    fn rest(&mut self) {
        self.lanes.iter_mut().for_each(Lane::clear);
    }
}

/// The logits of each chunk's outputs.
struct Rows(Vec<Vec<Vec<f32>>>);

impl Readout for Rows {
    fn logits(&self, places: &[Place]) -> Result<Vec<Vec<f32>>> {
        Ok(places.iter().map(|place| self.0[place.chunk][place.output].clone()).collect())
    }

    fn logits_of(&self, place: Place, tokens: &[u32]) -> Result<Vec<f32>> {
        Ok(tokens.iter().map(|&token| self.0[place.chunk][place.output][token as usize]).collect())
    }
}
