//! Turns requests into validated jobs, and the engine's events into text.

pub mod answer;
pub mod chat;
pub mod completion;
mod constraint;
mod load;
pub mod options;
mod prompt;
mod weak;

use std::sync::{Arc, OnceLock};

pub use load::{Loaded, load};

use self::options::GenerationDefaults;
use self::prompt::Prompter;
use crate::config::ModelSettings;
use crate::decode::grammar::GrammarCompiler;
use crate::engine::{BatchLimits, Engine};
use crate::metrics::Metrics;
use crate::text::tokenizer::Tokenizer;

pub struct Service {
    pub name: String,
    pub engine: Engine,
    pub metrics: Arc<Metrics>,
    prompter: Prompter,
    defaults: GenerationDefaults,
    /// Built for the first request that needs it, which keeps start-up short.
    grammars: OnceLock<anyhow::Result<GrammarCompiler>>,
}

impl Service {
    pub fn start(loaded: Loaded, settings: &ModelSettings, metrics: Metrics) -> anyhow::Result<Arc<Self>> {
        let Loaded { models, prompter, defaults } = loaded;
        let metrics = Arc::new(metrics);
        let limits = BatchLimits {
            tokens: settings.max_batch_tokens.get(),
            running: settings.max_running.get(),
            waiting: settings.max_queue,
        };
        let engine = Engine::start(models, limits, metrics.clone())?;
        Ok(Arc::new(Self {
            name: settings.model.clone(),
            engine,
            metrics,
            prompter,
            defaults,
            grammars: OnceLock::new(),
        }))
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.prompter.original.tokenizer
    }

    /// The most tokens in a prompt and its answer.
    pub fn context(&self) -> usize {
        self.prompter.context
    }
}
