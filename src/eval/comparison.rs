//! Plain decoding beside contrast, on the same rows.

use serde_json::{Map, Value, json};

use super::statistics::{Estimate, bootstrap};
use crate::decode::contrast::Contrast;

/// One way of answering.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum System {
    Plain,
    Contrast(Contrast),
    /// The cut of a contrast at this alpha, with no weak model.
    MinP(f32),
    Baseline(&'static str),
}

#[derive(Clone, Copy)]
pub struct Metric {
    pub name: &'static str,
    /// Shown in percent.
    pub is_share: bool,
}

pub const fn share(name: &'static str) -> Metric {
    Metric { name, is_share: true }
}

pub const fn count(name: &'static str) -> Metric {
    Metric { name, is_share: false }
}

/// How one system did on one row, and how plain decoding did, for each metric. NaN leaves the row out of a metric.
pub type Paired = Vec<[f64; 2]>;

pub fn paired<const N: usize>(own: [f64; N], plain: [f64; N]) -> Paired {
    own.into_iter().zip(plain).map(Into::into).collect()
}

pub struct Comparison {
    rows: usize,
    metrics: &'static [Metric],
    results: Vec<Outcome>,
}

struct Outcome {
    system: System,
    /// For each metric, its mean and its gain over plain decoding.
    figures: Vec<[Estimate; 2]>,
    /// Rows on which it did better, and worse, on the first metric.
    won_and_lost: [usize; 2],
}

impl System {
    pub fn label(self) -> String {
        match self {
            Self::Plain => "plain".into(),
            Self::Contrast(Contrast { alpha, beta, .. }) => format!("contrast, alpha {alpha}, beta {beta}"),
            Self::MinP(alpha) => format!("min_p {alpha}"),
            Self::Baseline(name) => name.into(),
        }
    }
}

impl Comparison {
    /// Each of `rows` has an entry for each of `systems`.
    pub fn new(metrics: &'static [Metric], systems: &[System], rows: &[Vec<Paired>]) -> Self {
        let outcome = |(index, &system): (usize, &System)| {
            let column = |metric: usize| rows.iter().map(move |row| row[index][metric]);
            let estimate = |metric| {
                bootstrap(rows.len(), |draws| {
                    let mean = |side: usize| {
                        let defined = column(metric).zip(draws).filter(|(pair, _)| !pair[side].is_nan());
                        let (sum, weight) = defined
                            .fold((0.0, 0.0), |(sum, all), (pair, draws)| (sum + pair[side] * draws, all + draws));
                        sum / weight
                    };
                    [mean(0), mean(0) - mean(1)]
                })
            };
            let won_and_lost = [0, 1].map(|side| column(0).filter(|pair| pair[side] > pair[1 - side]).count());
            Outcome { system, figures: (0..metrics.len()).map(estimate).collect(), won_and_lost }
        };
        Self { rows: rows.len(), metrics, results: systems.iter().enumerate().map(outcome).collect() }
    }

    /// `plain`, the first `contrast`, and every system in `all`.
    pub fn to_json(&self) -> Value {
        let entry = |outcome: &Outcome| {
            let by_metric = |value: &dyn Fn(&[Estimate; 2]) -> Value| -> Map<_, _> {
                self.metrics
                    .iter()
                    .zip(&outcome.figures)
                    .map(|(metric, figure)| (metric.name.to_owned(), value(figure)))
                    .collect()
            };
            let mut entry = Value::Object(by_metric(&|[mean, _]| json!(mean.value)));
            entry["system"] = outcome.system.label().into();
            if let System::Contrast(Contrast { alpha, beta, .. }) = outcome.system {
                let as_printed = |number: f32| number.to_string().parse::<f64>().ok();
                (entry["alpha"], entry["beta"]) = (json!(as_printed(alpha)), json!(as_printed(beta)));
            }
            entry["intervals"] = by_metric(&|[mean, _]| json!([mean.low, mean.high])).into();
            entry["gain"] = by_metric(&|[_, gain]| json!(gain)).into();
            [entry["won"], entry["lost"]] = outcome.won_and_lost.map(Value::from);
            entry
        };
        let first =
            |wanted: fn(&System) -> bool| self.results.iter().find(|outcome| wanted(&outcome.system)).map(entry);
        json!({
            "rows": self.rows,
            "plain": first(|system| *system == System::Plain),
            "contrast": first(|system| matches!(system, System::Contrast(_))),
            "all": self.results.iter().map(entry).collect::<Vec<_>>(),
        })
    }

    /// For each system, a heading and a line for each metric.
    pub fn to_table(&self) -> Vec<Vec<String>> {
        let mut table =
            vec![vec![format!("{} rows", self.rows), "mean [95% interval]".into(), "gain over plain, paired".into()]];
        for Outcome { system, figures, won_and_lost: [won, lost] } in &self.results {
            let against_plain = |text: String| if *system == System::Plain { String::new() } else { text };
            table.push(vec![system.label(), String::new(), against_plain(format!("won {won}, lost {lost}"))]);
            for (metric, figures) in self.metrics.iter().zip(figures) {
                let (scale, unit) = if metric.is_share { (100.0, " %") } else { (1.0, "") };
                let [mean, gain] = figures.map(|figure| figure.scaled(scale));
                table.push(vec![format!("  {}{unit}", metric.name), mean, against_plain(gain)]);
            }
        }
        table
    }
}
