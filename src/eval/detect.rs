//! Scores a detector against labelled rows, by words: runs of text between blanks.

use std::collections::{BTreeMap, HashMap};

use super::statistics::{Estimate, auroc, bootstrap};
use crate::detect::{Confusion, Findings, blank_separated, worst_within};
use crate::service::labelled::LabelledRow;

const FIGURES: [&str; 8] =
    ["precision", "recall", "f1", "flag_all_f1", "auroc", "example_f1", "clean_rows_passed", "f1_ok_times_f1_bad"];

pub struct GroupReport {
    pub rows: usize,
    pub words: usize,
    pub figures: [(&'static str, Estimate); FIGURES.len()],
}

struct Judged {
    /// Rows that share a source are drawn together when resampling.
    unit: usize,
    score: f32,
    flagged: bool,
    positive: bool,
}

/// Reports on each group, and on `all` if there are several. `findings` count in code points.
pub fn report(rows: &[LabelledRow], findings: &[Findings]) -> BTreeMap<String, GroupReport> {
    let mut groups: BTreeMap<String, Vec<_>> = BTreeMap::new();
    rows.iter().zip(findings).for_each(|pair| groups.entry(pair.0.group()).or_default().push(pair));
    if groups.len() > 1 {
        groups.insert("all".into(), rows.iter().zip(findings).collect());
    }
    groups.into_iter().map(|(group, pairs)| (group, report_group(&pairs))).collect()
}

fn report_group(pairs: &[(&LabelledRow, &Findings)]) -> GroupReport {
    let (mut units, mut words, mut examples) = (HashMap::new(), Vec::new(), Vec::new());
    for (row, findings) in pairs {
        let next = units.len();
        let unit = *units.entry(row.subject()).or_insert(next);
        let tokens = findings.tokens.as_deref().unwrap_or_default();
        words.extend(blank_separated(&row.text).into_iter().map(|word| {
            let score = worst_within(&word, tokens, |token| token.span.scored()).unwrap_or_default();
            Judged { unit, score, flagged: score >= findings.threshold, positive: row.is_hallucinated(&word) }
        }));
        examples.push(Judged {
            unit,
            score: findings.score,
            flagged: findings.hallucinated,
            positive: !row.spans.is_empty(),
        });
    }
    words.sort_by(|a, b| a.score.total_cmp(&b.score));
    let estimates = bootstrap(units.len(), |draws| {
        let [by_word, by_row] = [&words, &examples].map(|judged| {
            let mut counts = Confusion::default();
            judged.iter().for_each(|one| counts.add(one.flagged, one.positive, draws[one.unit]));
            counts
        });
        let ranked: Vec<_> = words.iter().map(|word| (word.score, word.positive, draws[word.unit])).collect();
        let (f1, ok_f1, all_f1) = (by_word.f1(), by_word.flipped().f1(), by_word.flagging_everything().f1());
        [
            by_word.precision(),
            by_word.recall(),
            f1,
            all_f1,
            auroc(&ranked),
            by_row.f1(),
            by_row.flipped().recall(),
            f1 * ok_f1,
        ]
    });
    GroupReport {
        rows: pairs.len(),
        words: words.len(),
        figures: std::array::from_fn(|at| (FIGURES[at], estimates[at])),
    }
}
