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
/// With about this many rows, a step is bound by arithmetic, and a guess costs what a token does. Below, it costs less.
const FULL_ROWS: f32 = 6.0;
/// A guess this likely pays in any batch, since it also shares its request's attention and overheads.
const SURE_CHANCE: f32 = 0.85;

#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    pub tokens: usize,
    pub running: usize,
    pub waiting: usize,
    /// Guesses for one request in one step.
    pub drafts: usize,
}

impl BatchLimits {
    /// The most jobs that can be in the engine.
    pub fn capacity(self) -> usize {
        self.running.saturating_add(self.waiting).min(u32::MAX as usize >> 3)
    }
}

/// Each planned request's place among the running, and its work.
pub type Plan = Vec<(usize, Work)>;

fn tokens_in(plan: &Plan) -> usize {
    plan.iter().flat_map(|(_, work)| work.tokens).sum()
}

pub struct Scheduler {
    pub waiting: VecDeque<Request>,
    /// Oldest first.
    pub running: Vec<Request>,
    pub pools: Vec<BlockPool>,
    pub limits: BatchLimits,
    tokens_per_streaming_step: usize,
    /// Below the limit only after a step has run out of memory.
    affordable_tokens: usize,
    metrics: Arc<Metrics>,
}

impl Scheduler {
    pub fn new(pools: Vec<BlockPool>, limits: BatchLimits, metrics: Arc<Metrics>) -> Self {
        Self {
            waiting: VecDeque::new(),
            running: Vec::new(),
            pools,
            limits,
            tokens_per_streaming_step: 0,
            affordable_tokens: limits.tokens,
            metrics,
        }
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
            0 => self.affordable_tokens,
            answers => self.tokens_per_streaming_step.max(2 * answers + LEAST_PREFILL).min(self.affordable_tokens),
        };
        let mut plan = Plan::new();
        let mut next = decoding.into_iter().chain(reading);
        while budget > 0
            && let Some(index) = next.next().or_else(|| self.admit())
        {
            plan.push((index, self.running[index].plan(&mut budget)));
        }
        self.draft(&mut plan, budget);
        self.report();
        plan
    }

    /// Spends what is left of the budget on guesses that are likely to save more than they cost.
    fn draft(&mut self, plan: &mut Plan, budget: usize) {
        let mut rows = tokens_in(plan);
        let most_rows = rows + budget;
        for (index, work) in plan {
            let request = &mut self.running[*index];
            let streams = request.streams.len();
            if request.is_decoding() && work.outputs == 1 {
                request.draft(work, self.limits.drafts, |chance| {
                    let cost = (rows + streams - 1) as f32 / FULL_ROWS;
                    let pays = rows + streams <= most_rows && chance > cost.min(SURE_CHANCE);
                    rows += if pays { streams } else { 0 };
                    pays
                });
            }
        }
    }

    /// Learns the model's pace from a step that was large enough to show it.
    pub fn observe(&mut self, plan: &Plan, took: Duration) {
        let tokens = tokens_in(plan);
        self.affordable_tokens =
            self.limits.tokens.min(self.affordable_tokens.saturating_add(self.affordable_tokens.div_ceil(8)));
        if tokens >= LEAST_PREFILL {
            self.tokens_per_streaming_step = (tokens as f64 * STREAMING_STEP.div_duration_f64(took)) as usize;
        }
    }

    /// Sends a failed step's requests back to the head of the queue, and halves the steps to come.
    pub fn retreat(&mut self, plan: &Plan) {
        self.affordable_tokens = (tokens_in(plan) / 2).max(1);
        for index in (0..self.running.len()).rev().filter(|index| plan.iter().any(|(planned, _)| planned == index)) {
            self.preempt(index);
        }
    }

    fn preempt(&mut self, index: usize) {
        let mut request = self.running.remove(index);
        request.release_blocks();
        self.waiting.push_front(request);
        self.metrics.preemptions.inc();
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
            } else {
                self.preempt(self.running.len() - 1);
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
