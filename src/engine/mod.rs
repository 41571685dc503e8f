//! One thread that owns the models, and runs every job in shared steps.

mod draw;
pub mod job;
mod readouts;
mod request;
mod resident;
mod scheduler;
mod step;
mod worker;

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

pub use scheduler::BatchLimits;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use self::job::{Event, Job};
use self::request::Submission;
use self::worker::Worker;
use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::model::LanguageModel;

pub struct Models {
    pub original: Box<dyn LanguageModel>,
    /// A separate weak model.
    pub checkpoint: Option<Box<dyn LanguageModel>>,
    /// KV blocks in each model's store.
    pub blocks: usize,
    /// How many of a row's logits are tokens.
    pub vocabulary: usize,
    /// Whether every model is.
    pub on_gpu: bool,
    /// Whether every model holds its states in our blocks. If not, no prefix is reused and no step can be made smaller.
    pub is_paged: bool,
}

/// What to do when a queue is full.
#[derive(Clone, Copy, Debug)]
pub enum Admission {
    Refuse,
    /// For work that has no client to retry it.
    Wait,
}

impl Admission {
    pub async fn enter(self, places: &Arc<Semaphore>, count: usize, max_queue: usize) -> Result<OwnedSemaphorePermit> {
        let permit = match self {
            Self::Refuse => places.clone().try_acquire_many_owned(count as u32).ok(),
            Self::Wait => places.clone().acquire_many_owned(count as u32).await.ok(),
        };
        permit.ok_or(Error::Overloaded { limit: max_queue })
    }
}

/// A job's events. Dropping it cancels the job before the next step.
pub struct Events(tokio::sync::mpsc::Receiver<Event>);

impl Events {
    /// Must not be called past the job's last event.
    pub async fn next(&mut self) -> Event {
        self.0.recv().await.unwrap_or_else(|| Event::Failed(Error::internal("the engine has stopped")))
    }

    pub fn cancel(&mut self) {
        self.0.close();
    }
}

/// A handle to the engine's thread, which ends once the handle is dropped and its work is done.
pub struct Engine {
    submissions: mpsc::Sender<Vec<Submission>>,
    /// A permit for each job that may be running or waiting. It is what bounds `submissions`.
    places: Arc<Semaphore>,
    limits: BatchLimits,
    step_started: Arc<Mutex<Option<Instant>>>,
    alive: watch::Receiver<()>,
}

impl Engine {
    pub fn start(models: Models, limits: BatchLimits, metrics: Arc<Metrics>) -> std::io::Result<Self> {
        let (submissions, inbox) = mpsc::channel();
        let (lifeline, alive) = watch::channel(());
        let step_started = Arc::default();
        let clock = Arc::clone(&step_started);
        std::thread::Builder::new().name("engine".into()).spawn(move || {
            let _lifeline = lifeline;
            Worker::new(models, limits, metrics, clock).run(&inbox);
        })?;
        let places = Arc::new(Semaphore::new(limits.capacity()));
        Ok(Self { submissions, places, limits, step_started, alive })
    }

    pub fn limits(&self) -> BatchLimits {
        self.limits
    }

    /// Refuses at once if not even one job would be taken.
    pub fn require_room(&self) -> Result<()> {
        if self.places.available_permits() > 0 { Ok(()) } else { Err(Error::Overloaded { limit: self.limits.waiting }) }
    }

    /// Queues all of `jobs`, or none.
    pub async fn submit(&self, jobs: Vec<Job>, admission: Admission) -> Result<Vec<Events>> {
        let mut places = admission.enter(&self.places, jobs.len(), self.limits.waiting).await?;
        let submission = |job: Job| {
            let tokens = job.given.len() + job.generation.as_ref().map_or(0, |generation| generation.tokens_left);
            let (events, receiver) = tokio::sync::mpsc::channel(tokens + 2);
            Some((
                Submission { job, events, arrived: Instant::now(), _place_in_queue: places.split(1)? },
                Events(receiver),
            ))
        };
        let (submissions, receivers) = jobs.into_iter().map_while(submission).unzip();
        self.submissions.send(submissions).map_err(|_| Error::internal("the engine has stopped"))?;
        Ok(receivers)
    }

    /// Whether the thread lives, and is not in a step that has run longer than `stall`.
    pub fn makes_progress(&self, stall: Duration) -> bool {
        let step_started = *self.step_started.lock().unwrap_or_else(PoisonError::into_inner);
        self.alive.has_changed().is_ok() && step_started.is_none_or(|started| started.elapsed() < stall)
    }

    /// Resolves if the thread dies.
    pub async fn stopped(&self) {
        self.alive.clone().changed().await.ok();
    }
}

#[cfg(test)]
mod tests;
