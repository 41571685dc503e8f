//! The threads that kernels run on.
//!
//! A decoding step is some 160 parallel regions of about 60 µs each, less than it takes to wake a sleeping thread.
//! So workers spin between regions, and sleep only once the engine has gone quiet.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::even_runs;

const SPIN_BEFORE_SLEEP: Duration = Duration::from_millis(2);
/// Work below this many values is cheaper to do than to hand over.
const VALUES_PER_TASK: usize = 8192;

struct Region<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    tasks: usize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
}

static WORKERS: OnceLock<Vec<Thread>> = OnceLock::new();
static OWNER: Mutex<()> = Mutex::new(());
static REGION: AtomicPtr<Region<'static>> = AtomicPtr::new(std::ptr::null_mut());
static UNCLAIMED: AtomicUsize = AtomicUsize::new(0);
static SLEEPERS: AtomicUsize = AtomicUsize::new(0);

/// Starts the pool, and returns its size. The first call decides; `None` takes one thread a physical core.
pub fn start(threads: Option<usize>) -> usize {
    workers(threads).len() + 1
}

fn workers(threads: Option<usize>) -> &'static [Thread] {
    WORKERS.get_or_init(|| {
        let allowed = thread::available_parallelism().map_or(1, usize::from);
        let cores = || sysinfo::System::physical_core_count().map_or(allowed, |cores| cores.min(allowed));
        (1..threads.unwrap_or_else(cores)).map(|_| thread::spawn(work).thread().clone()).collect()
    })
}

fn work() {
    loop {
        let idle_since = Instant::now();
        spin_until(|| UNCLAIMED.load(Relaxed) > 0 || idle_since.elapsed() > SPIN_BEFORE_SLEEP);
        if UNCLAIMED.load(Relaxed) == 0 && idle_since.elapsed() > SPIN_BEFORE_SLEEP {
            SLEEPERS.fetch_add(1, SeqCst);
            while UNCLAIMED.load(SeqCst) == 0 {
                thread::park();
            }
            SLEEPERS.fetch_sub(1, SeqCst);
        }
        run_unclaimed();
    }
}

fn spin_until(done: impl Fn() -> bool) {
    let mut spins = 0u32;
    while !done() {
        spins = spins.saturating_add(1);
        // A long wait means that the thread we wait for, or an HTTP thread, needs this core.
        if spins < 256 { std::hint::spin_loop() } else { thread::yield_now() }
    }
}

fn run_unclaimed() {
    while let Ok(left) = UNCLAIMED.fetch_update(AcqRel, Acquire, |left| left.checked_sub(1)) {
        // SAFETY: we hold an unfinished task, and `for_each` keeps its region alive until there is none.
        let region = unsafe { &*REGION.load(Acquire) };
        if catch_unwind(AssertUnwindSafe(|| (region.task)(region.tasks - left))).is_err() {
            region.panicked.store(true, Relaxed);
        }
        region.unfinished.fetch_sub(1, Release);
    }
}

/// Runs `task(0..tasks)` across the pool. While another caller has the pool, it runs them on this thread.
pub fn for_each(tasks: usize, task: impl Fn(usize) + Sync) {
    let Some(owner) = (tasks > 1).then(|| OWNER.try_lock().ok()).flatten() else {
        return (0..tasks).for_each(task);
    };
    let region = Region { task: &task, tasks, unfinished: tasks.into(), panicked: false.into() };
    REGION.store(std::ptr::from_ref(&region).cast_mut().cast(), Release);
    UNCLAIMED.store(tasks, SeqCst);
    if SLEEPERS.load(SeqCst) > 0 {
        workers(None).iter().for_each(Thread::unpark);
    }
    run_unclaimed();
    spin_until(|| region.unfinished.load(Acquire) == 0);
    drop(owner);
    assert!(!region.panicked.load(Relaxed), "a kernel panicked");
}

/// Gives up to `most_threads` a run of `0..len` each, to take in order, `grain` at a time. One that is done helps its
/// neighbours, so memory is read in long streams, and yet the threads end together.
pub(super) fn for_each_run(len: usize, grain: usize, most_threads: usize, work: impl Fn(Range<usize>) + Sync) {
    const HELPED: usize = 3;
    #[repr(align(128))]
    struct Run(AtomicUsize, usize);
    let runs = even_runs(len, len.div_ceil(most_threads.clamp(1, start(None))).max(1));
    let runs: Vec<_> = runs.map(|run| Run(run.start.into(), run.end)).collect();
    for_each(runs.len(), |own| {
        for Run(next, end) in runs[own..].iter().chain(&runs[..own]).take(1 + HELPED) {
            let firsts = std::iter::repeat_with(|| next.fetch_add(grain, Relaxed)).take_while(|first| first < end);
            firsts.for_each(|first| work(first..(first + grain).min(*end)));
        }
    });
}

/// Calls `fill(index, row)` for each `width`-long row of `out`, in parallel when that pays.
pub fn for_each_row<T: Send>(out: &mut [T], width: usize, fill: impl Fn(usize, &mut [T]) + Sync) {
    let rows = out.len() / width;
    let rows_per_task = VALUES_PER_TASK.div_ceil(width);
    let out = Disjoint::new(out);
    for_each(rows.div_ceil(rows_per_task), |task| {
        for row in task * rows_per_task..rows.min((task + 1) * rows_per_task) {
            // SAFETY: each row belongs to one task.
            fill(row, unsafe { out.slice(row * width..(row + 1) * width) });
        }
    });
}

/// Maps `items` across the pool, one task each.
pub fn map<T: Send, U: Send>(items: Vec<T>, convert: impl Fn(T) -> U + Sync) -> Vec<U> {
    let slots: Vec<_> = items.into_iter().map(|item| Mutex::new((Some(item), None))).collect();
    for_each(slots.len(), |index| {
        let mut slot = slots[index].lock().expect("one task a slot");
        slot.1 = slot.0.take().map(&convert);
    });
    slots.into_iter().filter_map(|slot| slot.into_inner().ok()?.1).collect()
}

/// A buffer that tasks write to at once, each in its own places.
pub(super) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    buffer: PhantomData<&'a mut [T]>,
}

// SAFETY: `slice` makes its callers keep their ranges apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(buffer: &'a mut [T]) -> Self {
        Self { start: buffer.as_mut_ptr(), len: buffer.len(), buffer: PhantomData }
    }

    /// # Safety
    /// No other live slice may overlap `range`.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller keeps it exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cover_each_index_once() {
        start(Some(3));
        for (len, grain, threads) in (0..600).map(|case| (case / 6, 1 + case % 4, case % 9)) {
            let seen = Mutex::new(Vec::new());
            for_each_run(len, grain, threads, |chunk| seen.lock().unwrap().extend(chunk));
            let mut seen = seen.into_inner().unwrap();
            seen.sort_unstable();
            assert_eq!(seen, Vec::from_iter(0..len));
        }
    }

    #[test]
    fn every_task_runs_once_even_after_a_panic() {
        start(Some(3));
        assert!(catch_unwind(|| for_each(8, |task| assert_ne!(task, 5))).is_err());
        for tasks in 0..200 {
            assert_eq!(map((0..tasks).collect(), |task| task * 2), (0..tasks).map(|t| t * 2).collect::<Vec<_>>());
        }
    }
}
