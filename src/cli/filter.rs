//! Keeps the cleanest rows of a corpus that `icd detect` has labelled.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::Value;

use crate::config::Fraction;
use crate::detect::{Findings, blank_separated, worst_within};
use crate::files::ResumableLines;

/// The field that holds a row's [`flagged_share`].
pub const SHARE: &str = "hallucinated_share";

#[derive(Args)]
#[command(group = clap::ArgGroup::new("rule").multiple(true).requires("out"))]
pub struct Filter {
    /// Keep only the rows in which at most this share of the words is flagged
    #[arg(long, value_name = "0..1", group = "rule")]
    max_share: Option<Fraction>,
    /// Keep only the N rows with the lowest share of flagged words
    #[arg(long, value_name = "N", group = "rule")]
    best: Option<usize>,
    /// Write the rows that are not kept here
    #[arg(long, value_name = "FILE", requires = "rule")]
    rejected: Option<PathBuf>,
}

/// The share of a text's words that its spans touch, if it has any. `findings` count in code points.
pub fn flagged_share(text: &str, findings: &Findings) -> Option<f64> {
    let words = blank_separated(text);
    let flagged = words.iter().filter_map(|word| worst_within(word, &findings.spans, |span| span.scored()));
    (!words.is_empty()).then(|| flagged.count() as f64 / words.len() as f64)
}

impl Filter {
    pub fn check(&self, input: &Path, out: Option<&Path>) -> Result<()> {
        let Some((rejected, out)) = self.rejected.as_ref().zip(out) else { return Ok(()) };
        crate::rows::require_output(rejected, input)?;
        let place = |file: &Path| {
            let file = std::path::absolute(file)?;
            anyhow::Ok((file.parent().map(Path::canonicalize).transpose()?, file.file_name().map(ToOwned::to_owned)))
        };
        ensure!(place(rejected)? != place(out)?, "--rejected and --out must differ");
        Ok(())
    }

    pub fn is_set(&self) -> bool {
        self.max_share.is_some() || self.best.is_some()
    }

    /// Finishes the output with the rows that pass, in their order. One that is empty or unreadable does not.
    pub fn finish(&self, labelled: ResumableLines) -> Result<()> {
        if !self.is_set() {
            return labelled.finish();
        }
        let (mut passing, mut kept) = (Vec::new(), Vec::new());
        for (index, line) in labelled.lines()?.enumerate() {
            let row: Value = serde_json::from_str(&line?)?;
            let share = row[SHARE].as_f64().filter(|share| self.max_share.is_none_or(|most| *share <= most.0));
            // Of rows with equal shares, the one whose worst token is less suspect is the better.
            passing.extend(share.zip(row["score"].as_f64()).map(|(share, score)| (share, score, index)));
            kept.push(false);
        }
        passing.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        passing.truncate(self.best.unwrap_or(usize::MAX));
        passing.iter().for_each(|(.., index)| kept[*index] = true);
        self.rejected.iter().try_for_each(|rejected| labelled.copy_lines(rejected, |index| !kept[index]))?;
        labelled.finish_with(|index| kept[index])?;
        eprintln!("Kept {} of {} rows", passing.len(), kept.len());
        Ok(())
    }
}
