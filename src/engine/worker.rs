//! The engine's loop: plan, step, commit.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::Models;
use super::job::Event;
use super::request::{Request, Submission};
use super::scheduler::{BatchLimits, Scheduler};
use super::step::{self, Drawn, Outcome};
use crate::cache::BlockPool;
use crate::error::Error;
use crate::kernels::cuda::is_out_of_memory;
use crate::metrics::Metrics;

/// Time for whatever took the memory to give it back.
const MEMORY_PAUSE: Duration = Duration::from_millis(50);

pub struct Worker {
    models: Models,
    pub(super) scheduler: Scheduler,
    metrics: Arc<Metrics>,
    step_started: Arc<Mutex<Option<Instant>>>,
}

impl Worker {
    pub fn new(models: Models, limits: BatchLimits, metrics: Arc<Metrics>, clock: Arc<Mutex<Option<Instant>>>) -> Self {
        let pools =
            (0..=models.checkpoint.iter().len()).map(|_| BlockPool::new(models.blocks, models.is_paged)).collect();
        Self { models, scheduler: Scheduler::new(pools, limits, metrics.clone()), metrics, step_started: clock }
    }

    pub fn run(mut self, inbox: &Receiver<Vec<Submission>>) {
        while let Ok(first) = inbox.recv() {
            self.accept(first);
            while !self.scheduler.is_idle() {
                inbox.try_iter().for_each(|submissions| self.accept(submissions));
                self.step();
            }
        }
    }

    pub(super) fn accept(&mut self, submissions: Vec<Submission>) {
        let (shares_trunk, drafts) = (self.models.original.shares_trunk(), self.scheduler.limits.drafts > 0);
        self.scheduler
            .waiting
            .extend(submissions.into_iter().map(|submission| Request::new(submission, shares_trunk, drafts)));
    }

    pub(super) fn step(&mut self) {
        let started = Instant::now();
        self.set_clock(Some(started));
        let plan = self.scheduler.plan();
        let running = &mut self.scheduler.running;
        let outcomes = catch_unwind(AssertUnwindSafe(|| step::run(&mut self.models, running, &plan)));
        self.metrics.drafted_tokens.inc_by(running.iter_mut().map(Request::drop_drafts).sum::<usize>() as u64);
        match outcomes.unwrap_or_else(|_| Err(anyhow!("a step panicked; the server's log has the cause"))) {
            Ok(outcomes) => {
                for (&(index, _), outcome) in plan.iter().zip(outcomes) {
                    if let Err(error) = commit(&mut running[index], outcome, &self.metrics) {
                        fail(&mut running[index], &error);
                    }
                }
                self.scheduler.observe(&plan, started.elapsed());
            }
            Err(error) => {
                if is_out_of_memory(&error) && self.models.is_paged {
                    tracing::warn!("a step ran out of memory; its requests wait, and will run in smaller steps");
                    self.scheduler.retreat(&plan);
                    std::thread::sleep(MEMORY_PAUSE);
                } else {
                    plan.iter().for_each(|&(index, _)| fail(&mut running[index], &error));
                }
                self.scheduler.pools.iter().for_each(BlockPool::forget_prefixes);
            }
        }
        self.scheduler.retire();
        if self.scheduler.running.is_empty() {
            self.models.checkpoint.iter_mut().chain([&mut self.models.original]).for_each(|model| model.rest());
        }
        self.set_clock(None);
    }

    fn set_clock(&self, step_started: Option<Instant>) {
        *self.step_started.lock().unwrap_or_else(PoisonError::into_inner) = step_started;
    }
}

fn commit(request: &mut Request, outcome: Outcome, metrics: &Metrics) -> anyhow::Result<()> {
    for evidence in outcome.scored {
        request.send(Event::Scored(evidence?));
        request.read += 1;
    }
    request.finished = request.job().generation.is_none() && request.read == request.job().given.len();
    metrics.confirmed_tokens.inc_by(outcome.drawn.len().saturating_sub(1) as u64);
    for drawn in outcome.drawn {
        commit_token(request, drawn?, metrics);
    }
    request.advance(outcome.tokens);
    Ok(())
}

fn commit_token(request: &mut Request, Drawn { generated, plausible, skipped_weak }: Drawn, metrics: &Metrics) {
    match request.last_token_at.replace(Instant::now()) {
        None => metrics.first_token_seconds.observe(request.submission.arrived.elapsed().as_secs_f64()),
        Some(previous) => metrics.between_tokens_seconds.observe(previous.elapsed().as_secs_f64()),
    }
    metrics.generated_tokens.inc();
    metrics.changed_tokens.inc_by(generated.changed.into());
    metrics.weak_steps_skipped.inc_by(skipped_weak.into());
    plausible.into_iter().for_each(|size| metrics.plausible_set_size.observe(size as f64));

    request.append(generated.token);
    request.read += 1;
    request.finished = generated.ending.is_some();
    request.send(Event::Generated(generated));
}

fn fail(request: &mut Request, error: &anyhow::Error) {
    tracing::error!("a request failed in the engine: {error:#}");
    request.send(Event::Failed(Error::internal(error)));
    request.finished = true;
}
