//! Texts with their hallucinated spans marked, for fitting and for evaluation.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::detection::Query;
use super::options::Strings;
use crate::rows;

/// The columns of which a CSV's header must have one.
pub const TEXT_COLUMNS: [&str; 2] = ["text", "answer"];

/// A text to check, labelled or not.
#[derive(Clone, Deserialize)]
pub struct LabelledRow<Text = String> {
    group: Option<Value>,
    #[serde(alias = "contexts", alias = "context", alias = "documents", alias = "knowledge", alias = "passage")]
    #[serde(alias = "sources")]
    pub source: Option<Strings>,
    /// The source of a row that has no other. Beside one, it may be an id.
    document: Option<Value>,
    pub question: Option<String>,
    #[serde(alias = "answer")]
    pub text: Text,
    /// In code points. An empty cell of a CSV is no span.
    #[serde(default, deserialize_with = "read_spans")]
    pub spans: Vec<Range<usize>>,
    /// In a synthetic row, the true text, and the noised copy of it that `text` was written from.
    pub target: Option<Value>,
    noised: Option<Value>,
}

/// Spans may have other fields, as those that `icd detect` writes do.
fn read_spans<'de, D: serde::Deserializer<'de>>(spans: D) -> Result<Vec<Range<usize>>, D::Error> {
    #[derive(Deserialize)]
    struct Span {
        start: usize,
        end: usize,
    }
    Ok(Vec::<Span>::deserialize(spans)?.into_iter().map(|span| span.start..span.end).collect())
}

/// Fails unless each of `spans` is inside `text`.
pub fn check_spans(spans: &[Range<usize>], text: &str) -> Result<()> {
    let len = text.chars().count();
    let outside = spans.iter().find(|span| span.start > span.end || span.end > len);
    outside.map_or(Ok(()), |span| Err(anyhow::anyhow!("the span {span:?} is outside the text's {len} code points")))
}

impl LabelledRow {
    pub const STRUCTURED: [&str; 4] = ["spans", "sources", "contexts", "documents"];

    pub fn read_all(path: &Path, limit: Option<usize>) -> Result<Vec<Self>> {
        let check = |row: &Self| check_spans(&row.spans, &row.text);
        let rows = rows::read_all(path, &TEXT_COLUMNS, &Self::STRUCTURED, limit, check)?;
        ensure!(rows.iter().any(|row| !row.spans.is_empty()), "no row of {} has any `spans`", path.display());
        Ok(rows)
    }

    pub fn query(&self) -> Query {
        Query {
            text: self.text.clone(),
            source: self.source.clone().or_else(|| Strings::deserialize(self.document.as_ref()?).ok()),
            question: self.question.clone(),
            ..Query::default()
        }
    }

    /// The true text behind a synthetic row. Another row's `target`, such as a post-edit, would give its labels away.
    pub fn true_target(&self) -> Option<&str> {
        self.noised.as_ref().and(self.target.as_ref()?.as_str())
    }

    pub fn group(&self) -> String {
        self.group.as_ref().map_or("all".into(), |group| group.as_str().map_or_else(|| group.to_string(), Into::into))
    }

    /// What it is about. Rows with one subject are not independent.
    pub fn subject(&self) -> String {
        let source = self.source.clone().map(|source| source.into_vec().concat());
        source.or(self.question.clone()).unwrap_or_else(|| self.text.clone())
    }

    pub fn is_hallucinated(&self, code_points: &Range<usize>) -> bool {
        crate::detect::touches(&self.spans, code_points)
    }
}
