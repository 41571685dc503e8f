//! `icd eval`.

mod contrast;
mod detect;

use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgMatches, Args, Subcommand};

use super::{ModelFlags, print};

#[derive(Subcommand)]
pub enum Eval {
    /// TruthfulQA's multiple-choice scores, from its official CSV
    Truthfulqa(contrast::Sweep),
    /// Generated answers to questions with known answers, with or without a passage
    Qa(contrast::Qa),
    /// ARC- or MMLU-style questions, to see that ability is kept
    Choice(contrast::Sweep),
    /// Biographies, checked against references by a judge at --endpoint
    Factscore(contrast::Factscore),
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
            Self::Truthfulqa(command) => command.truthfulqa(matches),
            Self::Qa(command) => command.run(matches),
            Self::Choice(command) => command.choice(matches),
            Self::Factscore(command) => command.run(matches),
            Self::Detect(command) => command.run(matches),
        }
    }
}

/// Prints rows of cells in aligned columns.
fn print_table(rows: &[Vec<String>]) -> Result<()> {
    let width = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    for row in rows {
        let cells =
            row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column).unwrap_or_default()));
        print(cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}
