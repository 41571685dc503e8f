//! Turns requests into validated jobs, and the engine's events into text.

pub mod answer;
mod ask;
pub mod chat;
mod checkpoint;
pub mod completion;
mod constraint;
pub mod detection;
pub mod labelled;
mod load;
mod memory;
pub mod options;
mod prompt;
pub mod questions;
pub mod remote;
mod weak;

use std::sync::{Arc, OnceLock};

pub use checkpoint::Checkpoint;
pub use load::{Identity, Loaded, load};
pub use prompt::Reader;

use self::detection::Detectors;
use self::options::GenerationDefaults;
use self::prompt::Prompter;
use crate::config::ModelSettings;
use crate::decode::evidence::Evidence;
use crate::decode::grammar::GrammarCompiler;
use crate::engine::job::{Event, Job};
use crate::engine::{Admission, Engine};
use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::text::tokenizer::Tokenizer;

const SCORING_WAVE: usize = 8;

pub struct Service {
    pub name: String,
    pub engine: Engine,
    pub metrics: Arc<Metrics>,
    pub identity: Identity,
    prompter: Prompter,
    detectors: Detectors,
    defaults: GenerationDefaults,
    /// Built for the first request that needs it, which keeps start-up short.
    grammars: OnceLock<anyhow::Result<GrammarCompiler>>,
}

impl Service {
    pub fn start(loaded: Loaded, settings: &ModelSettings, metrics: Metrics) -> anyhow::Result<Arc<Self>> {
        let Loaded { models, limits, detectors, identity, prompter, defaults } = loaded;
        let metrics = Arc::new(metrics);
        let engine = Engine::start(models, limits, metrics.clone())?;
        Ok(Arc::new(Self {
            name: settings.model.clone(),
            engine,
            metrics,
            identity,
            detectors,
            prompter,
            defaults,
            grammars: OnceLock::new(),
        }))
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.prompter.original.tokenizer
    }

    /// The server's weak model, in words.
    pub fn weak_name(&self) -> &str {
        &self.prompter.recipe.name
    }

    /// The evidence for each job's given tokens, and how many prompt tokens were cached.
    async fn score(&self, mut jobs: Vec<Job>, mut admission: Admission) -> Result<(Vec<Vec<Evidence>>, usize)> {
        let (mut all, mut cached) = (Vec::new(), 0);
        // In waves, so that one request cannot fill the queue. Once it is in, it is not refused halfway.
        while !jobs.is_empty() {
            let wave: Vec<_> = jobs.drain(..jobs.len().min(SCORING_WAVE).min(self.engine.limits().running)).collect();
            let lengths: Vec<_> = wave.iter().map(|job| job.given.len()).collect();
            let events = self.engine.submit(wave, std::mem::replace(&mut admission, Admission::Wait)).await?;
            for (mut events, length) in events.into_iter().zip(lengths) {
                let mut scored = Vec::with_capacity(length);
                while scored.len() < length {
                    match events.next().await {
                        Event::Started { cached_tokens } => cached += cached_tokens,
                        Event::Scored(evidence) => scored.push(evidence),
                        Event::Generated(_) => unreachable!("these jobs only score"),
                        Event::Failed(error) => return Err(error),
                    }
                }
                all.push(scored);
            }
        }
        Ok((all, cached))
    }

    /// The most tokens in a prompt and its answer.
    pub fn context(&self) -> usize {
        self.prompter.context
    }
}

/// Runs work whose cost grows with its input away from the async threads, where it would hold up the probes.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|_| Error::internal("a request panicked; the server's log has the cause"))?
}
