//! What the commands that work through a file share: a running service, and rows in flight with a progress bar.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::ArgMatches;
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};

use super::{ModelFlags, start_logs};
use crate::config::LogFormat;
use crate::metrics::Metrics;
use crate::service::{self, Service};

/// Enough to fill the engine's steps.
const ROWS_IN_FLIGHT: usize = 32;

impl ModelFlags {
    pub fn start_service(&self, matches: &ArgMatches, evidence_cache: Option<PathBuf>) -> Result<Arc<Service>> {
        let settings = self.layers(matches)?.apply(&self.settings)?;
        start_logs(LogFormat::Text);
        let mut loaded = service::load(&settings)?;
        evidence_cache.iter().try_for_each(std::fs::create_dir_all).context("cannot make the --cache folder")?;
        loaded.detectors.evidence_cache = evidence_cache;
        Service::start(loaded, &settings, Metrics::new(false))
    }
}

pub fn progress(total: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg} ({eta} left)").expect("the template is valid");
    ProgressBar::new(total as u64).with_style(style)
}

/// Runs several `tasks` at a time, and hands their results to `take` in order.
pub fn run_in_order<T>(
    tasks: impl Iterator<Item = impl Future<Output = T>>,
    bar: &ProgressBar,
    mut take: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).build()?.block_on(async {
        let mut results = stream::iter(tasks).buffered(ROWS_IN_FLIGHT);
        while let Some(result) = results.next().await {
            take(result)?;
            bar.inc(1);
        }
        bar.finish_and_clear();
        Ok(())
    })
}

/// The results of `task` for each row. The first failure stops the work.
pub fn map_rows<'a, R, T, F>(rows: &'a [R], task: impl FnMut(&'a R) -> F) -> Result<Vec<T>>
where
    F: Future<Output = crate::error::Result<T>>,
{
    let mut results = Vec::new();
    run_in_order(rows.iter().map(task), &progress(rows.len()), |result| {
        results.push(result.with_context(|| format!("row {}", results.len() + 1))?);
        Ok(())
    })?;
    Ok(results)
}
