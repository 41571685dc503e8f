//! `icd detect`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, Args};
use serde_json::{Map, Value, json};

use super::batch::{map_rows, progress, run_in_order};
use super::filter::{Filter, SHARE, flagged_share};
use super::{ModelFlags, print};
use crate::config::Fraction;
use crate::detect::OffsetUnit;
use crate::engine::Admission;
use crate::error::Error;
use crate::files::{ResumableLines, fingerprint};
use crate::rows::{self, Row};
use crate::service::Service;
use crate::service::detection::{Detection, Query};
use crate::service::labelled::{LabelledRow, TEXT_COLUMNS};
use crate::service::options::Strings;

#[derive(Args)]
pub struct Detect {
    /// JSONL or CSV rows with `text`, and optionally `source` and `question`
    #[arg(required_unless_present = "text")]
    file: Option<PathBuf>,
    /// Write the labelled rows here, not to stdout. Run the same command again to resume after an interrupt
    #[arg(long, short, value_name = "FILE", conflicts_with = "text")]
    out: Option<PathBuf>,
    /// Check this one text. A terminal shows its spans in colour
    #[arg(long, conflicts_with = "file")]
    text: Option<String>,
    /// What --text should keep to; may be repeated
    #[arg(long, requires = "text", conflicts_with = "file")]
    source: Vec<String>,
    /// What --text answers
    #[arg(long, requires = "text", conflicts_with = "file")]
    question: Option<String>,
    /// Flag tokens that score this much [default: the method's own]
    #[arg(long, value_name = "0..1")]
    threshold: Option<Fraction>,
    /// Add every token's score to each row
    #[arg(long)]
    tokens: bool,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    model: ModelFlags,
}

impl Detect {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        match &self.file {
            Some(file) => self.label_file(file, matches),
            None => self.show_text(matches),
        }
    }

    fn show_text(&self, matches: &ArgMatches) -> Result<()> {
        let (text, in_colour) = (self.text.clone().unwrap_or_default(), console::colors_enabled());
        let query = Query {
            text: text.clone(),
            source: (!self.source.is_empty()).then(|| Strings::Many(self.source.clone())),
            question: self.question.clone(),
            threshold: self.threshold,
            offsets: in_colour.then_some(OffsetUnit::Utf8),
            ..Query::default()
        };
        let service = self.model.start_service(matches, None)?;
        let detection = map_rows(&[query], |query| service.detect(query.clone(), Admission::Wait))?.remove(0);
        if !in_colour {
            return print(serde_json::to_string(&detection)?);
        }
        // The text must not be able to steer the terminal.
        let printable = |text: &str| text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{fffd}");
        let mut shown = 0;
        for span in &detection.findings.spans {
            print!(
                "{}{}",
                printable(&text[shown..span.start]),
                console::style(printable(&span.text)).red().bold().underlined()
            );
            shown = span.end;
        }
        println!("{}\n", printable(&text[shown..]));
        detection.findings.spans.iter().for_each(|span| println!("  {:.2}  {}", span.score, printable(&span.text)));
        println!("{} flagged at the threshold {}", detection.findings.spans.len(), detection.findings.threshold);
        Ok(())
    }

    fn label_file(&self, file: &Path, matches: &ArgMatches) -> Result<()> {
        let total = rows::read(file, &TEXT_COLUMNS)?.count();
        ensure!(total > 0, "{} has no rows", file.display());
        self.out.iter().try_for_each(|out| rows::require_output(out, file))?;
        self.filter.check(file, self.out.as_deref())?;
        let service = self.model.start_service(matches, None)?;
        let run = fingerprint(
            file,
            &format!("{:?}", (&service.identity, service.calibration(), self.threshold, self.tokens)),
        )?;
        let mut out = self.out.as_deref().map(|out| ResumableLines::open(out, &run)).transpose()?;
        let is_failure =
            |line: &String| serde_json::from_str::<Value>(line).is_ok_and(|row| row["hallucinated"].is_null());
        let (mut done, mut failures) = (0, 0);
        for line in out.as_ref().map(ResumableLines::lines).transpose()?.into_iter().flatten() {
            (done, failures) = (done + 1, failures + usize::from(is_failure(&line?)));
        }

        let bar = progress(total).with_position(done as u64);
        let tasks = rows::read(file, &TEXT_COLUMNS)?.skip(done).map(|row| self.label(&service, row));
        run_in_order(tasks, &bar, |(row, outcome)| {
            let (mut row, mut fields) = (row.fields.unwrap_or_default(), Map::new());
            match outcome {
                Ok((Detection { method, mut findings, .. }, share)) => {
                    findings.tokens.take_if(|_| !self.tokens);
                    fields.insert("method".into(), json!(method));
                    fields.extend(serde_json::from_str::<Map<_, _>>(&serde_json::to_string(&findings)?)?);
                    fields.insert(SHARE.into(), json!(share));
                }
                Err(error) if matches!(error.downcast_ref(), Some(Error::Internal(_))) => return Err(error),
                Err(error) => {
                    bar.suspend(|| eprintln!("{}: {error:#}", file.display()));
                    fields
                        .extend([("hallucinated".into(), Value::Null), ("error".into(), format!("{error:#}").into())]);
                    failures += 1;
                }
            }
            add_fields(&mut row, fields);
            let line = Value::Object(row).to_string();
            match &mut out {
                Some(out) => out.push(&line),
                None => bar.suspend(|| print(line)),
            }
        })?;
        ensure!(failures < total || !self.filter.is_set(), "none of the {total} rows could be read");
        out.map(|labelled| self.filter.finish(labelled)).transpose()?;
        let fate = if self.filter.is_set() { "none of them is kept" } else { "each has an `error` in the output" };
        ensure!(failures == 0, "{failures} of {total} rows could not be read; {fate}");
        Ok(())
    }

    async fn label(&self, service: &Arc<Service>, row: Row) -> (Row, Result<(Detection, Option<f64>)>) {
        let detect = async {
            let query =
                Query { threshold: self.threshold, ..row.parse::<LabelledRow>(&LabelledRow::STRUCTURED)?.query() };
            let text = query.text.clone();
            let detection =
                service.detect(query, Admission::Wait).await.with_context(|| format!("line {}", row.line))?;
            let share = flagged_share(&text, &detection.findings);
            Ok((detection, share))
        };
        let outcome = detect.await;
        (row, outcome)
    }
}

/// Adds our fields to a row. Its own of the same name, such as human `spans`, are kept as `input_spans` and so on.
fn add_fields(row: &mut Map<String, Value>, ours: Map<String, Value>) {
    if row.contains_key("hallucinated") && (row.contains_key("threshold") || row.contains_key("error")) {
        // It is our own earlier output.
        row.retain(|name, _| {
            !["method", "threshold", "hallucinated", "score", "tokens", "spans", SHARE, "error"]
                .contains(&name.as_str())
        });
    }
    for (name, value) in ours {
        let spelling = row.keys().find(|own| rows::canonical(own) == name).cloned();
        let own = spelling.and_then(|spelling| row.shift_remove(&spelling));
        row.insert(name.clone(), value);
        row.extend(own.map(|own| (format!("input_{name}"), own)));
    }
}
