//! `icd eval detect`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgMatches, Args};
use serde_json::{Map, json};

use super::{Common, print_table};
use crate::cli::batch::map_rows;
use crate::cli::print;
use crate::config::Fraction;
use crate::engine::Admission;
use crate::eval::detect::report;
use crate::service::detection::Query;
use crate::service::labelled::LabelledRow;

#[derive(Args)]
pub struct Detect {
    /// Flag tokens that score this much [default: the method's own]
    #[arg(long, value_name = "0..1")]
    threshold: Option<Fraction>,
    /// A folder that keeps the model's readings, so that a rerun or an interrupted run skips them
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

impl Detect {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        let rows = LabelledRow::read_all(&self.common.data, self.common.limit)?;
        let service = self.common.model.start_service(matches, self.cache)?;
        let detections =
            map_rows(&rows, |row| service.detect(Query { threshold: self.threshold, ..row.query() }, Admission::Wait))?;
        let methods: BTreeSet<_> = detections.iter().map(|detection| detection.method).collect();
        let groups = report(&rows, &detections.into_iter().map(|detection| detection.findings).collect::<Vec<_>>());
        if self.common.json {
            let groups = groups.iter().map(|(name, group)| {
                let mut fields: Map<_, _> =
                    group.figures.iter().map(|(name, figure)| (name.to_string(), json!(figure.value))).collect();
                let intervals: Map<_, _> =
                    group.figures.iter().map(|(name, f)| (name.to_string(), json!([f.low, f.high]))).collect();
                fields.extend([
                    ("rows".into(), group.rows.into()),
                    ("words".into(), group.words.into()),
                    ("intervals".into(), intervals.into()),
                ]);
                (name.clone(), fields.into())
            });
            return print(json!({"methods": methods, "groups": groups.collect::<Map<_, _>>()}));
        }
        print(format!("Methods: {}", json!(methods)))?;
        for (name, group) in groups {
            print(format!(
                "{}: {} rows, {} words; percent [95% interval]",
                name.escape_debug(),
                group.rows,
                group.words
            ))?;
            print_table(&group.figures.map(|(name, figure)| vec![format!("  {name}"), figure.scaled(100.0)]))?;
        }
        Ok(())
    }
}
