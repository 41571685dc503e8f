//! Decides who runs in each step.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::job::Event;
use super::request::{Request, Work};
use crate::cache::BlockPool;
use crate::metrics::Metrics;

/// How long a step should take while answers are streaming. Prompts are fed in chunks that fit.
const STREAMING_STEP: Duration = Duration::from_millis(150);
/// Prompts advance by at least this much a step, however slow the model.
const LEAST_PREFILL: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    pub tokens: usize,
    pub running: usize,
    pub waiting: usize,
}

impl BatchLimits {
    /// The most jobs that can be in the engine.
    pub fn capacity(self) -> usize {
        self.running.saturating_add(self.waiting).min(u32::MAX as usize >> 3)
    }
}

/// Each planned request's place among the running, and its work.
pub type Plan = Vec<(usize, Work)>;

pub struct Scheduler {
    pub waiting: VecDeque<Request>,
    /// Oldest first.
    pub running: Vec<Request>,
    pub pools: Vec<BlockPool>,
    limits: BatchLimits,
    tokens_per_streaming_step: usize,
    metrics: Arc<Metrics>,
}

impl Scheduler {
    pub fn new(pools: Vec<BlockPool>, limits: BatchLimits, metrics: Arc<Metrics>) -> Self {
        Self { waiting: VecDeque::new(), running: Vec::new(), pools, limits, tokens_per_streaming_step: 0, metrics }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Spends one token budget: on answers in progress, then on prompts in progress, then on the queue.
    pub fn plan(&mut self) -> Plan {
        self.retire();
        self.make_room();
        let (decoding, reading): (Vec<_>, Vec<_>) =
            (0..self.running.len()).partition(|&i| self.running[i].is_decoding());
        let mut budget = match decoding.len() {
            0 => self.limits.tokens,
            answers => self.tokens_per_streaming_step.max(2 * answers + LEAST_PREFILL).min(self.limits.tokens),
        };
        let mut plan = Plan::new();
        let mut next = decoding.into_iter().chain(reading);
        while budget > 0
            && let Some(index) = next.next().or_else(|| self.admit())
        {
            plan.push((index, self.running[index].plan(&mut budget)));
        }
        self.report();
        plan
    }

    /// Learns the model's pace from a step that was large enough to show it.
    pub fn observe(&mut self, plan: &Plan, took: Duration) {
        let tokens: usize = plan.iter().flat_map(|(_, work)| work.tokens).sum();
        if tokens >= LEAST_PREFILL {
            self.tokens_per_streaming_step = (tokens as f64 * STREAMING_STEP.div_duration_f64(took)) as usize;
        }
    }

    /// Frees the requests that have finished or lost their client.
    pub fn retire(&mut self) {
        self.running.retain(|request| !request.is_over());
        self.waiting.retain(|request| !request.is_over());
        self.report();
    }

    /// Answers take blocks as they grow. When there are none, the youngest request goes back to the queue.
    fn make_room(&mut self) {
        let mut index = 0;
        while index < self.running.len() {
            if self.running[index].grow() {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                youngest.release_blocks();
                self.waiting.push_front(youngest);
                self.metrics.preemptions.inc();
            }
        }
    }

    fn admit(&mut self) -> Option<usize> {
        let index = self.running.len();
        let request = self.waiting.front_mut().filter(|_| index < self.limits.running)?;
        // A spare block for each running request keeps the newcomer from being sent straight back.
        let cached_tokens = request.acquire_blocks(&self.pools, index)?;
        if !std::mem::replace(&mut request.started, true) {
            request.send(Event::Started { cached_tokens });
            self.metrics.queue_seconds.observe(request.submission.arrived.elapsed().as_secs_f64());
            self.metrics.prompt_tokens.inc_by((request.job().prompt.len() + request.job().given.len()) as u64);
            self.metrics.cached_tokens.inc_by(cached_tokens as u64);
        }
        self.running.extend(self.waiting.pop_front());
        Some(index)
    }

    fn report(&self) {
        self.metrics.running.set(self.running.len() as i64);
        self.metrics.waiting.set(self.waiting.len() as i64);
        self.metrics.cache_usage.set(self.pools.iter().map(BlockPool::usage).fold(0.0, f64::max));
    }
}
