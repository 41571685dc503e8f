//! Has the resident model read a text with and without its source.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::{DetectionUsage, MAX_PASSES, Subject};
use crate::decode::contrast::Contrast;
use crate::detect::{Reading, extent, windows};
use crate::engine::Admission;
use crate::engine::job::{Job, WeakSource, WeakStream};
use crate::error::{Error, Result, require};
use crate::files::{read_json, write_atomically};
use crate::service::options::Options;
use crate::service::{Service, off_thread};
use crate::text::conversation::Conversation;
use crate::text::message::Document;

/// A longer source is read in windows, so that time grows with its length and not with the square.
const SOURCE_WINDOW: usize = 2048;
const TEXT_STRETCH: usize = 1024;
/// A later stretch of the text is read after this share of a stretch of what precedes it.
const LEAD_SHARE: usize = 8;
/// Room for a window that tokenizes a little longer in its prompt than in the source.
const SLACK: usize = 16;
const ASK_OF_SOURCE: &str = "What does the text say?";
const ASK_OF_NOTHING: &str = "Tell me some facts.";

struct Plan {
    /// For each window of the source, a job for each stretch of the text. The first window's carry the other stream.
    jobs: Vec<Job>,
    offsets: Vec<Range<usize>>,
}

impl Service {
    pub(super) async fn read(
        self: &Arc<Self>,
        subject: &Arc<Subject>,
        admission: Admission,
    ) -> Result<(Vec<Reading>, DetectionUsage)> {
        let (service, subject) = (self.clone(), subject.clone());
        let Plan { jobs, offsets } = off_thread(move || service.plan_reading(&subject)).await?;
        let kept = self.evidence_file(&jobs, &offsets);
        if let Some(readings) = kept.as_ref().and_then(|file| read_json(file).ok()) {
            return Ok((readings, DetectionUsage::default()));
        }
        let prompt_tokens = jobs.iter().map(|job| job.prompt.len() + job.given.len()).sum();
        let (evidence, cached_tokens) = self.score(jobs, admission).await?;
        let mut evidence = evidence.into_iter().flatten();
        let first_window = offsets.into_iter().zip(evidence.by_ref());
        let mut readings: Vec<_> = first_window
            .map(|(bytes, evidence)| Reading {
                bytes,
                informed: evidence.original,
                other: evidence.weak.unwrap_or_default(),
            })
            .collect();
        // A token is supported if any window supports it.
        for (token, evidence) in (0..readings.len()).cycle().zip(evidence) {
            if evidence.original.logprob > readings[token].informed.logprob {
                readings[token].informed = evidence.original;
            }
        }
        if let Some(file) = kept {
            write_atomically(&file, &serde_json::to_vec(&readings).map_err(Error::internal)?)
                .map_err(Error::internal)?;
        }
        Ok((readings, DetectionUsage { prompt_tokens, cached_tokens, ..DetectionUsage::default() }))
    }

    fn plan_reading(&self, subject: &Subject) -> Result<Plan> {
        let (prompter, is_grounded) = (&self.prompter, !subject.passages.is_empty());
        let (tokens, offsets) = self.tokenizer().encode_text(&subject.text).map_err(Error::internal)?;
        let question = subject.question.as_deref().unwrap_or(if is_grounded { ASK_OF_SOURCE } else { ASK_OF_NOTHING });
        let bare = prompter.chat(Conversation::of_question(question), None, &Options::default())?;
        let room = self.context().checked_sub(bare.longest() + SLACK).filter(|room| *room >= self.context() / 4);
        let too_long = || Error::ContextOverflow {
            limit: self.context(),
            detail: "the question leaves no room for the text".into(),
        };
        let room = room.ok_or_else(too_long)?;
        let stretch = TEXT_STRETCH.min(room / 3).max(1);
        let stretches = windows(tokens.len(), stretch, 0);

        let mut other = bare.weak.map(|(_, stream)| stream);
        let mut prompts = vec![bare.original];
        if is_grounded {
            other = prompts.pop().map(|prompt| WeakStream {
                source: WeakSource::Original,
                prompt,
                contrast: Contrast::new(0.0, 1.0),
            });
            let size = SOURCE_WINDOW.min(room - stretch - stretch / LEAD_SHARE).max(1);
            let source = subject.passages.join("\n\n");
            let places = self.tokenizer().encode_text(&source).map_err(Error::internal)?.1;
            let windows = windows(places.len(), size, size / LEAD_SHARE);
            let passes = windows.len() * stretches.len();
            require!(
                passes <= MAX_PASSES,
                "source",
                "with the text, it needs {passes} passes; the limit is {MAX_PASSES}"
            );
            for window in windows {
                let bytes = extent(&places[window]);
                let documents = vec![Document::Text(source[bytes].to_owned())];
                prompts.push(prompter.render(
                    &prompter.original,
                    Conversation { documents, ..Conversation::of_question(question) },
                    "source",
                )?);
            }
        }

        let mut jobs = Vec::new();
        for prompt in &prompts {
            for part in &stretches {
                let lead = &tokens[part.start.saturating_sub(stretch / LEAD_SHARE)..part.start];
                prompter.require_room(prompt.len() + lead.len() + part.len())?;
                let weak = other.clone().map(|other| WeakStream { prompt: [&other.prompt, lead].concat(), ..other });
                let (given, cache_salt) = (tokens[part.clone()].to_vec(), subject.cache_salt.clone());
                jobs.push(Job { prompt: [prompt, lead].concat(), weak, given, cache_salt, ..Job::default() });
            }
            other = None;
        }
        prompter.require_known(&tokens, "text")?;
        Ok(Plan { jobs, offsets })
    }

    /// Named by all that the readings depend on.
    fn evidence_file(&self, jobs: &[Job], offsets: &[Range<usize>]) -> Option<PathBuf> {
        let folder = self.detectors.evidence_cache.as_ref()?;
        let mut name = Sha256::new().chain_update(format!("{}{offsets:?}", self.identity.original));
        for job in jobs {
            let weak = job
                .weak
                .as_ref()
                .map(|weak| ((weak.source != WeakSource::Original).then_some(&self.identity.weak), &weak.prompt));
            name.update(format!("{:?}", (&job.prompt, weak, &job.given)));
        }
        Some(folder.join(format!("{:x}.json", name.finalize())))
    }
}
