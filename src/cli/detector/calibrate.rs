//! `icd detector calibrate`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{ArgMatches, Args};

use crate::cli::ModelFlags;
use crate::cli::batch::map_rows;
use crate::detect::calibration::Provenance;
use crate::files::{require_writable, write_atomically};
use crate::service::labelled::LabelledRow;
use crate::train::calibrate;

#[derive(Args)]
pub struct Calibrate {
    /// Labelled rows, as JSONL or CSV; may be repeated. Those with a source fit grounded, and the others closed_book
    #[arg(long, value_name = "FILE", required = true)]
    data: Vec<PathBuf>,
    /// The calibration file to write, for --calibration
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Read at most this many rows of each file
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// A folder that keeps the model's readings, so that a rerun or an interrupted run skips them
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    #[command(flatten)]
    model: ModelFlags,
}

impl Calibrate {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        let rows =
            self.data.iter().map(|file| LabelledRow::read_all(file, self.limit)).collect::<Result<Vec<_>>>()?.concat();
        self.data.iter().try_for_each(|input| require_writable(&self.out, input))?;
        let service = self.model.start_service(matches, self.cache)?;
        let features = map_rows(&rows, |row| service.features(row.query()))?;
        let (grounded, closed_book): (Vec<_>, Vec<_>) =
            rows.iter().zip(features).partition(|(row, _)| row.source.is_some());

        let mut calibration = service.calibration().clone();
        for (method, scorer, examples, weak) in [
            ("grounded", &mut calibration.grounded, grounded, None),
            ("closed_book", &mut calibration.closed_book, closed_book, Some(service.weak_name().to_owned())),
        ] {
            if examples.is_empty() {
                eprintln!("{method}: no rows, so it stays as it was fitted to {}", scorer.fitted_to.model);
                continue;
            }
            let fitted_to = Provenance { model: service.name.clone(), weak, rows: examples.len() };
            *scorer = calibrate::fit(&examples, fitted_to).with_context(|| format!("cannot fit {method}"))?;
            eprintln!("{method}: fitted to {} rows; the threshold is {}", examples.len(), scorer.threshold);
        }
        write_atomically(&self.out, (serde_json::to_string_pretty(&calibration)? + "\n").as_bytes())
    }
}
