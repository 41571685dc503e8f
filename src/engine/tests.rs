//! Every saving is exact: however a job is batched, chunked, cached or deferred, its events are the same, bit for bit.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use proptest::prelude::*;
use tokio::sync::{Semaphore, mpsc};

use super::job::{Event, Generated, Generation, Job, WeakSource, WeakStream};
use super::request::Submission;
use super::worker::Worker;
use super::{BatchLimits, Events, Models};
use crate::config::Quant;
use crate::decode::contrast::Contrast;
use crate::decode::evidence::Evidence;
use crate::decode::{Adjustments, Chooser, Sampling};
use crate::metrics::Metrics;
use crate::model::adapter::{Adapter, peft};
use crate::model::config::DecoderConfig;
use crate::model::decoder::Decoder;
use crate::model::{Chunk, LanguageModel, PagedModel, Placement, Readout, weights::Weights};

const VOCABULARY: usize = 421;

/// Counts a model's passes and tokens, and can hide its shared trunk.
struct Watched {
    model: PagedModel,
    shares_trunk: bool,
    memory_tokens: usize,
    passes: Arc<AtomicUsize>,
    tokens: Arc<AtomicUsize>,
}

impl LanguageModel for Watched {
    fn shares_trunk(&self) -> bool {
        self.shares_trunk && self.model.shares_trunk()
    }

    fn forward(&mut self, chunks: &[Chunk]) -> anyhow::Result<Box<dyn Readout + '_>> {
        self.passes.fetch_add(1, Ordering::Relaxed);
        let tokens = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        anyhow::ensure!(tokens <= self.memory_tokens, "DriverError(CUDA_ERROR_OUT_OF_MEMORY)");
        self.tokens.fetch_add(tokens, Ordering::Relaxed);
        self.model.forward(chunks)
    }
}

#[derive(Clone, Copy, Debug)]
struct Setup {
    quant: Quant,
    blocks: usize,
    batch_tokens: usize,
    drafts: usize,
    shares_trunk: bool,
    /// A pass of more tokens runs out of memory.
    memory_tokens: usize,
}

const ROOMY: Setup = Setup {
    quant: Quant::Q8,
    blocks: 200,
    batch_tokens: 1000,
    drafts: 0,
    shares_trunk: true,
    memory_tokens: usize::MAX,
};

struct Bench {
    worker: Worker,
    metrics: Arc<Metrics>,
    original_tokens: Arc<AtomicUsize>,
    checkpoint_passes: Arc<AtomicUsize>,
}

#[derive(Clone, Debug)]
struct Spec {
    prompt: usize,
    given: usize,
    generated: usize,
    /// The weak stream's network, and how many more tokens its prompt has.
    weak: Option<(WeakSource, usize)>,
    alpha: f32,
    evidence: bool,
    seed: u64,
    /// Whether it is held to two tokens, so that its answer repeats itself.
    repeats: bool,
    salt: &'static str,
}

const SPEC: Spec = Spec {
    prompt: 50,
    given: 0,
    generated: 40,
    weak: Some((WeakSource::Adapter, 0)),
    alpha: 0.1,
    evidence: true,
    seed: 0,
    repeats: false,
    salt: "",
};

impl Spec {
    fn job(&self) -> Job {
        let tokens = |len: usize| (0..len).map(|at| (10 + at * at % 400) as u32).collect::<Vec<_>>();
        let contrast = Contrast::new(self.alpha, 1.5);
        let logit_bias = if self.repeats { vec![(11, 100.0), (14, 100.0)] } else { Vec::new() };
        let chooser = Chooser::new(
            Sampling::default(),
            Adjustments { logit_bias, ..Adjustments::default() },
            None,
            (self.seed, 0),
            &[],
        );
        let generation =
            Generation { chooser, tokens_left: self.generated, end_tokens: Vec::new(), wants_evidence: self.evidence };
        Job {
            prompt: tokens(self.prompt),
            weak: self.weak.map(|(source, extra)| WeakStream { source, prompt: tokens(self.prompt + extra), contrast }),
            given: tokens(self.given),
            generation: (self.generated > 0).then_some(generation),
            cache_salt: self.salt.into(),
            ..Job::default()
        }
    }
}

type Output = (Vec<Evidence>, Vec<Generated>);

fn output(mut events: Events) -> Output {
    let mut output = Output::default();
    while let Ok(event) = events.0.try_recv() {
        match event {
            Event::Started { .. } => {}
            Event::Scored(evidence) => output.0.push(evidence),
            Event::Generated(generated) => output.1.push(generated),
            Event::Failed(error) => panic!("{error}"),
        }
    }
    output
}

fn tokens(output: &Output) -> Vec<u32> {
    output.1.iter().map(|generated| generated.token).collect()
}

impl Bench {
    fn new(setup: Setup) -> Self {
        let load = |model: &str, adapter: Option<&str>| {
            let folder = crate::fixture(model);
            let config = DecoderConfig::load(&folder).unwrap();
            let factors =
                adapter.map(|name| peft::read(&crate::fixture(name), &peft::Host::decoder(&folder, &config)).unwrap());
            let placement = Placement::cpu(setup.quant);
            let adapter = factors.map(|factors| Adapter::new(&config, &factors, &placement).unwrap());
            let decoder = Decoder::load(&Weights::of_model(&folder).unwrap(), config, placement, None).unwrap();
            let model = PagedModel::new(decoder, adapter, setup.blocks).unwrap();
            Box::new(Watched {
                model,
                shares_trunk: setup.shares_trunk,
                memory_tokens: setup.memory_tokens,
                passes: Arc::default(),
                tokens: Arc::default(),
            })
        };
        let (original, checkpoint) =
            (load("models/llama", Some("adapters/llama-top")), load("models/llama-small", None));
        let (original_tokens, checkpoint_passes) = (original.tokens.clone(), checkpoint.passes.clone());
        let models = Models {
            is_paged: true,
            original,
            checkpoint: Some(checkpoint),
            blocks: setup.blocks,
            vocabulary: VOCABULARY,
            on_gpu: false,
        };
        let (limits, metrics) = (
            BatchLimits { tokens: setup.batch_tokens, running: 6, waiting: 99, drafts: setup.drafts },
            Arc::new(Metrics::new(false)),
        );
        Self {
            worker: Worker::new(models, limits, metrics.clone(), Arc::default()),
            metrics,
            original_tokens,
            checkpoint_passes,
        }
    }

    fn submit(&mut self, spec: &Spec) -> Events {
        self.submit_job(spec.job())
    }

    fn submit_job(&mut self, job: Job) -> Events {
        let (events, receiver) = mpsc::channel(1000);
        let place = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
        self.worker.accept(vec![Submission { job, events, arrived: Instant::now(), _place_in_queue: place }]);
        Events(receiver)
    }

    fn drain(&mut self) {
        for _ in 0..100_000 {
            if self.worker.scheduler.is_idle() {
                return;
            }
            self.worker.step();
        }
        panic!("the engine is stuck");
    }

    fn run(&mut self, spec: &Spec) -> Output {
        let events = self.submit(spec);
        self.drain();
        let output = output(events);
        assert_eq!((output.0.len(), output.1.len()), (spec.given, spec.generated));
        output
    }
}

#[test]
fn chunked_equals_whole() {
    let spec = Spec { given: 20, ..SPEC };
    for batch_tokens in [1, 7, 16] {
        assert_eq!(Bench::new(Setup { batch_tokens, ..ROOMY }).run(&spec), Bench::new(ROOMY).run(&spec));
    }
}

#[test]
fn cached_equals_cold_and_only_within_a_salt() {
    let mut bench = Bench::new(ROOMY);
    let cold = bench.run(&SPEC);
    assert_eq!(bench.run(&Spec { salt: "another", ..SPEC }), cold);
    assert_eq!(bench.metrics.cached_tokens.get(), 0);
    assert_eq!(bench.run(&SPEC), cold);
    assert_eq!(bench.metrics.cached_tokens.get(), 48);
}

#[test]
fn a_shared_trunk_equals_two_full_passes() {
    let (mut shared, mut apart) = (Bench::new(ROOMY), Bench::new(Setup { shares_trunk: false, ..ROOMY }));
    assert_eq!(shared.run(&SPEC), apart.run(&SPEC));
    assert_eq!(2 * shared.original_tokens.load(Ordering::Relaxed), apart.original_tokens.load(Ordering::Relaxed));
}

#[test]
fn the_sparse_head_equals_the_full_one() {
    for alpha in [0.3, 0.001, 0.0] {
        let [sparse, full] = [false, true].map(|evidence| Bench::new(ROOMY).run(&Spec { alpha, evidence, ..SPEC }));
        assert_eq!(tokens(&sparse), tokens(&full));
        assert!(full.1.iter().any(|generated| generated.changed));
    }
}

#[test]
fn a_lazy_checkpoint_equals_an_eager_one() {
    for alpha in [0.3, 1.0] {
        let [(lazy, lazy_passes), (eager, eager_passes)] = [false, true].map(|evidence| {
            let mut bench = Bench::new(ROOMY);
            let output = bench.run(&Spec { weak: Some((WeakSource::Checkpoint, 3)), alpha, evidence, ..SPEC });
            (tokens(&output), bench.checkpoint_passes.load(Ordering::Relaxed))
        });
        assert_eq!(lazy, eager);
        assert!(lazy_passes < eager_passes);
    }
}

#[test]
fn guesses_save_steps_and_change_nothing() {
    let weaks =
        [None, Some((WeakSource::Adapter, 0)), Some((WeakSource::Original, 5)), Some((WeakSource::Checkpoint, 3))];
    for (weak, evidence) in weaks.into_iter().flat_map(|weak| [(weak, false), (weak, true)]) {
        let spec = Spec { weak, evidence, repeats: true, generated: 150, ..SPEC };
        let mut bench = Bench::new(Setup { drafts: 7, ..ROOMY });
        let expected = Bench::new(ROOMY).run(&spec);
        assert_eq!(bench.run(&spec), expected);
        let (drafted, confirmed) = (bench.metrics.drafted_tokens.get(), bench.metrics.confirmed_tokens.get());
        assert!(0 < confirmed && confirmed < drafted, "{confirmed} of {drafted} for {spec:?}");
        // What wrong guesses left in the cache must not pass for the answer's own states.
        let longer = |bench: &mut Bench| {
            let mut job = Spec { generated: 5, ..spec.clone() }.job();
            job.weak
                .iter_mut()
                .map(|weak| &mut weak.prompt)
                .chain([&mut job.prompt])
                .for_each(|it| it.extend(tokens(&expected)));
            let events = bench.submit_job(job);
            bench.drain();
            output(events)
        };
        assert_eq!(longer(&mut bench), longer(&mut Bench::new(ROOMY)));
        assert!(bench.metrics.cached_tokens.get() > 150);
    }
}

#[test]
fn without_contrast_nothing_is_spent_on_a_weak_model() {
    let mut bench = Bench::new(ROOMY);
    let plain = bench.run(&Spec { weak: None, given: 20, generated: 0, ..SPEC });
    assert_eq!(bench.checkpoint_passes.load(Ordering::Relaxed), 0);
    assert_eq!(bench.original_tokens.load(Ordering::Relaxed), 69);
    let contrasted = bench.run(&Spec { given: 20, generated: 0, ..SPEC });
    assert!(
        plain.0.iter().zip(&contrasted.0).all(|(plain, both)| plain.original == both.original && plain.weak.is_none())
    );
}

#[test]
fn a_preempted_answer_goes_on_unchanged() {
    let mut bench = Bench::new(Setup { blocks: 12, ..ROOMY });
    let specs: Vec<_> = (0..4).map(|seed| Spec { seed, prompt: 10, generated: 80, ..SPEC }).collect();
    let events: Vec<_> = specs.iter().map(|spec| bench.submit(spec)).collect();
    bench.drain();
    assert!(bench.metrics.preemptions.get() > 0);
    events.into_iter().zip(&specs).for_each(|(events, spec)| assert_eq!(output(events), Bench::new(ROOMY).run(spec)));
}

#[test]
fn a_step_that_runs_out_of_memory_fails_no_request() {
    let mut bench = Bench::new(Setup { memory_tokens: 40, ..ROOMY });
    let specs: Vec<_> = (0..3).map(|seed| Spec { seed, given: 9, prompt: 50 + 20 * seed as usize, ..SPEC }).collect();
    let events: Vec<_> = specs.iter().map(|spec| bench.submit(spec)).collect();
    bench.drain();
    assert!(bench.metrics.preemptions.get() > 0);
    events.into_iter().zip(&specs).for_each(|(events, spec)| assert_eq!(output(events), Bench::new(ROOMY).run(spec)));
}

fn any_spec() -> impl Strategy<Value = Spec> {
    let source = prop::sample::select(vec![WeakSource::Original, WeakSource::Adapter, WeakSource::Checkpoint]);
    let weak = prop::option::weighted(0.8, (source, prop::sample::select(vec![0, 0, 19])));
    let lengths = (1..60usize, prop::sample::select(vec![0, 0, 1, 20]), 0..30usize);
    (lengths, weak, any::<bool>(), 0..3u64).prop_map(|((prompt, given, generated), weak, evidence, seed)| Spec {
        prompt,
        given,
        generated,
        weak,
        evidence,
        seed,
        repeats: seed > 0,
        ..SPEC
    })
}

proptest! {
    #![proptest_config(crate::seeded_cases(40))]

    #[test]
    fn under_any_arrivals_and_cancellations_batched_equals_alone_and_blocks_return(
        quant in prop::sample::select(vec![Quant::None, Quant::Q8]),
        (blocks, batch_tokens) in (16..40usize, 1..80usize),
        arrivals in prop::collection::vec((any_spec(), 0..6usize, prop::option::weighted(0.3, 0..8usize)), 1..12),
    ) {
        let mut bench = Bench::new(Setup { quant, blocks, batch_tokens, drafts: 7, ..ROOMY });
        let mut live = Vec::new();
        for (spec, steps, cancelled) in arrivals {
            live.push((bench.submit(&spec), spec));
            (0..steps).for_each(|_| bench.worker.step());
            cancelled.map(|victim| live.remove(victim % live.len()));
        }
        bench.drain();
        prop_assert!(bench.worker.scheduler.pools.iter().all(|pool| pool.available() == blocks));
        for (events, spec) in live {
            prop_assert_eq!(output(events), Bench::new(Setup { quant, ..ROOMY }).run(&spec));
        }
    }
}
