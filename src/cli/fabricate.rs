//! `icd fabricate`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, Args, ValueEnum};

use super::ModelFlags;
use super::batch::{EndpointFlags, progress, run_in_order};
use crate::files::{ResumableLines, fingerprint};
use crate::rows;
use crate::service::options::Options;
use crate::service::questions::Verdict;
use crate::train::fabricate::{Fabricator, Sample, read_question};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Method {
    /// A model at --endpoint rewrites true answers or biographies into false ones
    Rewrite,
    /// The model answers without contrast, and its wrong answers are kept
    Errors,
    /// The model answers with the contrast reversed, which favours the weak model
    Reverse,
}

#[derive(Args)]
pub struct Fabricate {
    /// JSONL or CSV rows: `question` with `answer` or `answers`, or `name` with a `reference` biography
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The JSONL file to write, for `icd induce`. Run the same command again to resume after an interrupt
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// [default: rewrite with --endpoint, else errors]
    #[arg(long, value_enum)]
    method: Option<Method>,
    /// Read at most this many rows
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Answers to try for each row
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u8).range(1..=128))]
    samples: u8,
    /// Which answers to keep. Contrast favours declining if the weak model never does
    #[arg(long, value_enum, value_delimiter = ',', default_value = "wrong")]
    keep: Vec<Verdict>,
    #[arg(long, default_value = "0.7")]
    temperature: f32,
    /// The most tokens in an answer [default: 400 for rewrite, else 40]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    #[arg(long, default_value = "0")]
    seed: u32,
    #[command(flatten)]
    endpoint: EndpointFlags,
    #[command(flatten)]
    model: ModelFlags,
}

impl Fabricate {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        let method = self.method.unwrap_or(if self.endpoint.is_set() { Method::Rewrite } else { Method::Errors });
        let questions = || {
            let rows = rows::read(&self.data, &["question", "name"])?.take(self.limit.unwrap_or(usize::MAX));
            anyhow::Ok(rows.map(|row| {
                let question = read_question(&row)?;
                let is_usable = method == Method::Reverse || !question.references().is_empty();
                ensure!(is_usable, "line {}: the row has no `answer` or `answers`", row.line);
                Ok((row.line, question))
            }))
        };
        // A bad row shows before any work is done.
        let total = questions()?
            .try_fold(0, |count, row| row.map(|_| count + 1))
            .with_context(|| self.data.display().to_string())?;
        ensure!(total > 0, "{} has no rows", self.data.display());
        rows::require_output(&self.out, &self.data)?;
        let options = Options {
            contrast: Some(method == Method::Reverse),
            reversed: method == Method::Reverse,
            n: Some(self.samples.into()),
            temperature: Some(self.temperature),
            max_tokens: self.max_tokens.or(Some(if method == Method::Rewrite { 400 } else { 40 })),
            ..Options::default()
        };
        let (fabricator, source) = match method {
            Method::Rewrite => (Fabricator::Rewriter(self.endpoint.connect()?), self.endpoint.identity()),
            _ => {
                let service = self.model.start_service(matches, None)?;
                let source = format!("{:?}", (&service.identity, service.default_contrast(false)));
                (Fabricator::Resident(service), source)
            }
        };

        let verdicts = &self.keep;
        let run = (method, &options, self.seed, self.limit, source, verdicts);
        let run = fingerprint(&self.data, &format!("{run:?}"))?;
        let mut out = ResumableLines::open(&self.out, &run)?;
        let (mut kept, mut last_line) = (0, 0);
        for line in out.lines()? {
            (kept, last_line) = (kept + 1, serde_json::from_str::<Sample>(&line?)?.line);
        }
        let remaining =
            || anyhow::Ok((1..).zip(questions()?.flatten()).skip_while(move |(_, (line, _))| *line <= last_line));
        let bar = progress(total).with_position((total - remaining()?.count()) as u64);
        let tasks = remaining()?.map(|(row, (line, question)): (i128, _)| {
            let options = Options { seed: Some((i128::from(self.seed) << 31) + 128 * row), ..options.clone() };
            let fabricator = &fabricator;
            async move { fabricator.samples(line, question, &options, verdicts).await }
        });
        run_in_order(tasks, &bar, |samples| {
            let lines = samples?.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
            kept += lines.len();
            // In one write, so that a row is either done or not.
            if lines.is_empty() { Ok(()) } else { out.push(&lines.join("\n")) }
        })?;
        out.finish()?;
        eprintln!("Wrote {kept} false answers from {total} rows to {}", self.out.display());
        Ok(())
    }
}
