//! The detector's rows: those to train on, kept on disk, and those to validate on.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::inputs::{Example, Layout};
use crate::rows;
use crate::service::labelled::{LabelledRow, TEXT_COLUMNS, check_spans};
use crate::train::spool::Spool;

/// At most one source in this many is held out.
const HELD_OUT_PARTS: u8 = 8;

pub enum Validation<'a> {
    File(&'a Path),
    /// About this many of the training rows.
    HeldOut(usize),
}

pub struct Rows {
    training: Spool,
    pub count: usize,
    pub has_targets: bool,
    pub validation: Vec<Example>,
}

/// Each row that has text to label, with the hash of what it is about.
fn examples<'a>(path: &'a Path, layout: &'a Layout) -> Result<impl Iterator<Item = Result<([u8; 32], Example)>> + 'a> {
    let read = move |row: rows::Row| {
        let labelled: LabelledRow = row.parse(&LabelledRow::STRUCTURED)?;
        let example = check_spans(&labelled.spans, &labelled.text).and_then(|()| layout.example(&labelled));
        anyhow::Ok((Sha256::digest(labelled.subject()).into(), example.with_context(|| format!("line {}", row.line))?))
    };
    let all = rows::read(path, &TEXT_COLUMNS)?.map(move |row| read(row).with_context(|| path.display().to_string()));
    Ok(all.filter(|row| !row.as_ref().is_ok_and(|(_, example)| example.tokens.is_empty())))
}

impl Rows {
    pub fn read(
        path: &Path,
        limit: Option<usize>,
        validation: &Validation,
        layout: &Layout,
        scratch: &Path,
    ) -> Result<Self> {
        let mut rows = Self { training: Spool::new(scratch)?, count: 0, has_targets: false, validation: Vec::new() };
        let (mut held_out, mut wanted, mut classes) = (HashSet::new(), 0, HashSet::new());
        let mut cut = 0;
        match validation {
            Validation::HeldOut(count) => wanted = *count,
            Validation::File(file) => {
                rows.validation = examples(file, layout)?.map(|row| Ok(row?.1)).collect::<Result<_>>()?;
                ensure!(rows.can_validate(), "no row of {} has any `spans`", file.display());
            }
        }
        for row in examples(path, layout)?.take(limit.unwrap_or(usize::MAX)) {
            let (subject, example) = row?;
            // Copies of one pair must not sit on both sides. A source that is skipped once is skipped ever after.
            if subject[0] % HELD_OUT_PARTS == 0 && rows.validation.len() < wanted {
                held_out.insert(subject);
            }
            if held_out.contains(&subject) {
                rows.validation.push(example);
                continue;
            }
            classes.extend(example.tokens.iter().map(|(_, is_bad)| *is_bad));
            cut += usize::from(example.is_cut);
            rows.has_targets |= example.has_target();
            rows.training.put(rows.count, &serde_json::to_vec(&example)?)?;
            rows.count += 1;
        }
        if cut > 0 {
            tracing::warn!(
                "{cut} of {} rows are cut to {} tokens, which may hide what supports them",
                rows.count,
                layout.max_tokens
            );
        }
        ensure!(
            classes.len() == 2,
            "{} needs rows to train on with words both inside and outside `spans`",
            path.display()
        );
        Ok(rows)
    }

    pub fn can_validate(&self) -> bool {
        self.validation.iter().flat_map(|example| &example.words).any(|(_, is_bad)| *is_bad)
    }

    pub fn get(&mut self, index: usize) -> Result<Example> {
        Ok(serde_json::from_slice(&self.training.get::<u8>(index)?.context("no such example")?)?)
    }
}
