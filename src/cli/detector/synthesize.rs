//! `icd detector synthesize`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::cli::batch::progress;
use crate::cli::training::ComputeFlags;
use crate::config::Fraction;
use crate::files::{ResumableLines, fingerprint};
use crate::rows;
use crate::train::synthesize::{Noise, Pair, Rewriter, Synthesizer, WordPool};

/// Rows that are sorted by length and written together. An interrupt loses at most these.
const WAVE: usize = 1024;

#[derive(Args, Debug)]
pub struct Synthesize {
    /// JSONL or CSV rows with `source` and `target`. Targets are split into words at blanks
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The JSONL file of labelled rows to write. Run the same command again to resume after an interrupt
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The BART model that rewrites, in the targets' language
    #[arg(long = "model", value_name = "ID|DIR", default_value = "facebook/bart-base")]
    rewriter: String,
    /// Read at most this many pairs
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Rows to make from each pair
    #[arg(long, value_name = "N", default_value = "4")]
    copies: NonZeroUsize,
    /// Each copy masks a share of the words drawn from 0 to this
    #[arg(long, value_name = "0..1", default_value = "0.6")]
    mask: Fraction,
    /// Each copy replaces a share drawn from 0 to this with random words
    #[arg(long, value_name = "0..1", default_value = "0.3")]
    replace: Fraction,
    /// The chance of an extra mask after each word
    #[arg(long, value_name = "0..1", default_value = "0.2")]
    insert: Fraction,
    /// 0 is greedy
    #[arg(long, default_value = "0.7")]
    temperature: f32,
    #[arg(long, default_value = "0")]
    seed: u64,
    #[command(flatten)]
    compute: ComputeFlags,
}

impl Synthesize {
    pub fn run(self) -> Result<()> {
        ensure!((0.0..=2.0).contains(&self.temperature), "--temperature must be from 0 to 2");
        let pairs = || {
            let rows = rows::read(&self.data, &["source", "target"])?.take(self.limit.unwrap_or(usize::MAX));
            anyhow::Ok(rows.map(|row| Pair::read(&row).with_context(|| self.data.display().to_string())))
        };
        // A bad row shows before any work is done.
        let (mut words, mut count) = (WordPool::new(self.seed), 0);
        for pair in pairs()? {
            words.add(&pair?.target);
            count += 1;
        }
        ensure!(count > 0, "{} has no rows", self.data.display());
        rows::require_output(&self.out, &self.data)?;
        let rewriter = Rewriter::load(&self.rewriter, self.compute.start()?, self.temperature)?;
        for pair in pairs()?.flatten() {
            rewriter
                .require_fit(&pair.target)
                .with_context(|| format!("{}: line {}", self.data.display(), pair.line))?;
        }
        let noise = Noise { mask: self.mask.0, replace: self.replace.0, insert: self.insert.0 };
        let synthesizer = Synthesizer { rewriter, noise, words, seed: self.seed };

        let run = (&self.rewriter, self.limit, self.copies, noise, self.temperature, self.seed, self.compute.quant);
        let mut out = ResumableLines::open(&self.out, &fingerprint(&self.data, &format!("{run:?}"))?)?;
        let (done, total) = (out.lines()?.count(), count * self.copies.get());
        let copies = pairs()?.flatten().flat_map(|pair| (0..self.copies.get()).map(move |copy| (pair.clone(), copy)));
        let (mut remaining, bar) = (copies.skip(done).peekable(), progress(total).with_position(done as u64));
        while remaining.peek().is_some() {
            let wave: Vec<_> = remaining.by_ref().take(WAVE).collect();
            let rows = synthesizer.rows(&wave, |finished| bar.inc(finished as u64))?;
            rows.iter().try_for_each(|row| out.push(&row.to_string()))?;
        }
        bar.finish_and_clear();
        out.finish()?;
        eprintln!("Wrote {total} rows from {count} pairs to {}", self.out.display());
        Ok(())
    }
}
