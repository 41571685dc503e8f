//! `icd eval`.

mod detect;

use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgMatches, Args, Subcommand};

use super::ModelFlags;

#[derive(Subcommand)]
pub enum Eval {
    /// Score the detector on labelled rows
    Detect(detect::Detect),
}

#[derive(Args)]
struct Common {
    /// The rows, as JSONL or CSV
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Print JSON, with fractions from 0 to 1
    #[arg(long)]
    json: bool,
    /// Read at most this many rows
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    model: ModelFlags,
}

impl Eval {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        match self {
            Self::Detect(command) => command.run(matches),
        }
    }
}

/// Prints rows of cells in aligned columns.
fn print_table(rows: &[Vec<String>]) {
    let width = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    for row in rows {
        let cells =
            row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column).unwrap_or_default()));
        println!("{}", cells.collect::<Vec<_>>().join("  ").trim_end());
    }
}
