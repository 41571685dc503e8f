//! `icd detector`.

mod calibrate;
mod synthesize;
mod train;

use anyhow::Result;
use clap::{ArgMatches, Subcommand};

#[derive(Subcommand)]
pub enum Detector {
    /// Make labelled rows from unlabelled pairs, by having BART rewrite noised targets
    Synthesize(synthesize::Synthesize),
    /// Train a token classifier on labelled rows, for --detector
    Train(train::Train),
    /// Fit the grounded and closed_book methods to a model and labelled rows
    Calibrate(Box<calibrate::Calibrate>),
}

impl Detector {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        match self {
            Self::Synthesize(command) => command.run(),
            Self::Train(command) => command.run(),
            Self::Calibrate(command) => command.run(matches),
        }
    }
}
