//! What Prometheus scrapes. Every label takes its values from a fixed set.

use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder,
};

const SECONDS: [f64; 17] =
    [0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];
const SET_SIZES: [f64; 10] = [1.0, 2.0, 3.0, 4.0, 8.0, 16.0, 32.0, 64.0, 256.0, 1024.0];
const FINISH_REASONS: [&str; 5] = ["stop", "length", "tool_calls", "abort", "error"];

pub struct Metrics {
    registry: Registry,
    pub http_requests: IntCounterVec,
    pub request_seconds: HistogramVec,
    pub finished: IntCounterVec,
    pub running: IntGauge,
    pub waiting: IntGauge,
    pub cache_usage: Gauge,
    pub preemptions: IntCounter,
    pub prompt_tokens: IntCounter,
    pub cached_tokens: IntCounter,
    pub generated_tokens: IntCounter,
    pub drafted_tokens: IntCounter,
    pub confirmed_tokens: IntCounter,
    pub queue_seconds: Histogram,
    pub first_token_seconds: Histogram,
    pub between_tokens_seconds: Histogram,
    pub changed_tokens: IntCounter,
    pub weak_steps_skipped: IntCounter,
    pub plausible_set_size: Histogram,
}

impl Metrics {
    /// With `vllm_names`, the three gauges that inference routers read take vLLM's names.
    pub fn new(vllm_names: bool) -> Self {
        let registry = Registry::new();
        #[cfg(target_os = "linux")]
        registry.register(Box::new(prometheus::process_collector::ProcessCollector::for_self())).expect("it is first");
        let counter = |name, help| add(&registry, IntCounter::new(name, help));
        let counters = |name, help, labels| add(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let seconds = |name, help| HistogramOpts::new(name, help).buckets(SECONDS.into());
        let histogram = |options| add(&registry, Histogram::with_opts(options));
        let [running, waiting, cache_usage] = match vllm_names {
            true => ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"],
            false => ["icd_requests_running", "icd_requests_waiting", "icd_kv_cache_usage_ratio"],
        };
        let whole_request = seconds("icd_request_duration_seconds", "Time from a request's arrival to its last byte.");
        let set_size = HistogramOpts::new("icd_plausible_set_size", "Tokens that pass the cut in a contrasted step.");
        let metrics = Self {
            http_requests: counters("icd_http_requests_total", "HTTP requests.", &["route", "status"][..]),
            request_seconds: add(&registry, HistogramVec::new(whole_request, &["route"])),
            finished: counters("icd_requests_finished_total", "Choices that ended, by cause.", &["reason"]),
            running: add(&registry, IntGauge::new(running, "Sequences in the running batch.")),
            waiting: add(&registry, IntGauge::new(waiting, "Sequences in the queue.")),
            cache_usage: add(&registry, Gauge::new(cache_usage, "Share of the KV cache in use, from 0 to 1.")),
            preemptions: counter("icd_preemptions_total", "Sequences sent back to the queue for want of KV cache."),
            prompt_tokens: counter("icd_prompt_tokens_total", "Prompt tokens admitted."),
            cached_tokens: counter("icd_prefix_cache_hit_tokens_total", "Prompt tokens found in the prefix cache."),
            generated_tokens: counter("icd_generated_tokens_total", "Tokens generated."),
            drafted_tokens: counter("icd_draft_tokens_total", "Tokens guessed ahead."),
            confirmed_tokens: counter("icd_draft_tokens_confirmed_total", "Guesses that saved a step."),
            queue_seconds: histogram(seconds("icd_queue_seconds", "Time in the queue.")),
            first_token_seconds: histogram(seconds("icd_time_to_first_token_seconds", "Time to the first token.")),
            between_tokens_seconds: histogram(seconds("icd_time_between_tokens_seconds", "Time between tokens.")),
            changed_tokens: counter("icd_contrast_changed_tokens_total", "Generated tokens that contrast changed."),
            weak_steps_skipped: counter("icd_weak_steps_skipped_total", "Steps that needed no weak logits."),
            plausible_set_size: histogram(set_size.buckets(SET_SIZES.into())),
            registry: registry.clone(),
        };
        // A series that first appears at 1 has no rate.
        FINISH_REASONS.iter().for_each(|reason| metrics.finished.with_label_values(&[reason]).reset());
        metrics
    }

    pub fn render(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).expect("gathered metrics are well formed")
    }
}

fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("metric names are valid");
    registry.register(Box::new(metric.clone())).expect("metric names are distinct");
    metric
}
