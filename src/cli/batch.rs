//! What the commands that work through a file share: a running service, and rows in flight with a progress bar.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::{ArgMatches, Args};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};

use super::{ModelFlags, start_logs};
use crate::config::LogFormat;
use crate::metrics::Metrics;
use crate::service::remote::Remote;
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

/// Another model, at an OpenAI-compatible endpoint.
#[derive(Args)]
pub struct EndpointFlags {
    /// The endpoint's base URL, such as http://127.0.0.1:8000/v1
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// The model to ask for there
    #[arg(long, value_name = "NAME")]
    endpoint_model: Option<String>,
    /// Its API key
    #[arg(long, value_name = "KEY", env = "ENDPOINT_API_KEY", hide_env_values = true)]
    endpoint_key: Option<String>,
    /// The most requests in flight to it
    #[arg(long, value_name = "N", default_value = "8", value_parser = clap::value_parser!(u8).range(1..=ROWS_IN_FLIGHT as i64))]
    concurrency: u8,
}

impl EndpointFlags {
    pub fn is_set(&self) -> bool {
        self.endpoint.is_some()
    }

    pub fn identity(&self) -> String {
        format!("{:?}", (&self.endpoint, &self.endpoint_model))
    }

    pub fn connect(&self) -> Result<Remote> {
        let base = self.endpoint.as_deref().context("this needs --endpoint, the URL of an OpenAI-compatible server")?;
        Ok(Remote::new(base, self.endpoint_model.clone(), self.endpoint_key.clone(), self.concurrency.into()))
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
    tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(async {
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
pub fn map_rows<'a, R, T, E, F>(rows: &'a [R], task: impl FnMut(&'a R) -> F) -> Result<Vec<T>>
where
    F: Future<Output = Result<T, E>>,
    E: Into<anyhow::Error>,
{
    let mut results = Vec::new();
    run_in_order(rows.iter().map(task), &progress(rows.len()), |result| {
        results.push(result.map_err(Into::into).with_context(|| format!("row {}", results.len() + 1))?);
        Ok(())
    })?;
    Ok(results)
}
