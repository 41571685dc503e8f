//! What the commands that train share.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;

use super::batch::progress;
use super::start_logs;
use crate::config::{Device, LogFormat, Quant};
use crate::files::fingerprint;
use crate::model::Placement;
use crate::train::course::{Course, Learner, Schedule};

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(20);
/// Writing checkpoints takes at most one part of the time in this many.
const CHECKPOINT_PARTS: u32 = 50;
/// Steps between log lines, where there is no terminal for a progress bar.
const LOG_INTERVAL: usize = 20;

/// Where a network other than the served one runs.
#[derive(Args, Debug)]
pub struct ComputeFlags {
    /// How frozen weights are held; auto is q8 on the CPU and none on a GPU
    #[arg(long, value_enum, default_value = "auto")]
    pub quant: Quant,
    /// Where it runs; auto takes a GPU if there is one
    #[arg(long, value_name = "auto|cpu|cuda[:N]", default_value = "auto")]
    device: Device,
    /// Compute threads [default: one a physical core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

impl ComputeFlags {
    pub fn start(&self) -> Result<Placement> {
        start_logs(LogFormat::Text);
        crate::kernels::pool::start(self.threads.map(Into::into));
        Placement::open(self.device, self.quant, false)
    }
}

pub fn check_rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate: &f64| *rate > 0.0 && rate.is_finite()).ok_or("must be a number above 0")
}

/// Makes the folder `out`, and names the checkpoint in it that only this run on this data will resume.
pub fn resumable_file(out: &Path, data: &Path, run: &str) -> Result<PathBuf> {
    let file = out.join(format!("checkpoint-{}.partial", fingerprint(data, run)?));
    std::fs::create_dir_all(out).with_context(|| format!("cannot make the folder {}", out.display())).map(|()| file)
}

/// Trains with a progress bar. `after` gets each step's number, and may give a line to log.
pub fn train<L: Learner>(
    learner: &mut L,
    schedule: Schedule,
    checkpoint: &Path,
    mut after: impl FnMut(&L, usize) -> Result<Option<String>>,
) -> Result<()> {
    let steps = schedule.steps(learner.examples());
    let (bar, mut smoothed) = (progress(steps), None);
    Course { schedule, checkpoint, spacing: |writing| CHECKPOINT_INTERVAL.max(writing * CHECKPOINT_PARTS) }.run(
        learner,
        |learner, step, loss| {
            let is_first = smoothed.is_none();
            let smoothed = *smoothed.insert(smoothed.map_or(loss, |before: f32| 0.9 * before + 0.1 * loss));
            bar.set_position(step as u64);
            bar.set_message(format!("loss {smoothed:.3}"));
            if is_first {
                // The steps of an earlier run would count as done in no time.
                bar.reset_eta();
            }
            if bar.is_hidden() && (is_first || step % LOG_INTERVAL == 0) {
                tracing::info!("step {step} of {steps}: loss {smoothed:.3}");
            }
            after(learner, step)?.iter().for_each(|news| bar.suspend(|| tracing::info!("after step {step}: {news}")));
            Ok(())
        },
    )?;
    bar.finish_and_clear();
    Ok(())
}
