//! Detection requests.

mod classify;
mod read;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use self::classify::SharedClassifier;
use super::options::Strings;
use super::{Service, off_thread};
use crate::config::{Fraction, ModelSettings};
use crate::detect::calibration::Calibration;
use crate::detect::classifier::Classifier;
use crate::detect::features::{self, Features};
use crate::detect::{Findings, Method, OffsetUnit};
use crate::engine::Admission;
use crate::error::{Error, Result, require};
use crate::model::{Placement, hub};

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Windows of the source times stretches of the text.
const MAX_PASSES: usize = 1024;
const MAX_TEXT_BYTES: usize = 128 << 10;

#[derive(Clone, Debug, Default, Deserialize, ToSchema)]
pub struct Query {
    /// The text to check. `answer` is an alias.
    #[serde(alias = "answer")]
    pub text: String,
    /// What the text should keep to. `contexts` is an alias.
    #[serde(alias = "contexts")]
    pub source: Option<Strings>,
    pub question: Option<String>,
    /// Tokens that score this much are flagged. The default is the method's own.
    #[schema(value_type = Option<f64>, minimum = 0, maximum = 1)]
    pub threshold: Option<Fraction>,
    pub offsets: Option<OffsetUnit>,
    /// The default is `closed_book` with no source, else `classifier` if the server has one, else `grounded`.
    pub method: Option<Method>,
    /// Only requests with the same salt share cached prefixes.
    pub cache_salt: Option<String>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Detection {
    id: String,
    object: &'static str,
    pub model: String,
    pub method: Method,
    #[serde(flatten)]
    pub findings: Findings,
    usage: DetectionUsage,
}

#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
struct DetectionUsage {
    /// Tokens read, over all windows.
    prompt_tokens: usize,
    total_tokens: usize,
    /// Of those, how many came from the prefix cache.
    cached_tokens: usize,
}

pub struct Detectors {
    calibration: Calibration,
    classifier: Option<SharedClassifier>,
    /// A folder that keeps the model's readings between runs.
    pub evidence_cache: Option<PathBuf>,
}

impl Detectors {
    pub(super) fn load(settings: &ModelSettings, placement: &Placement) -> anyhow::Result<Self> {
        let load = |name: &str| {
            let classifier = Classifier::load(name, &hub::model_folder(name)?, placement, settings.detector_layout);
            let classifier = classifier.with_context(|| format!("cannot load the detector `{name}`"))?;
            anyhow::Ok(SharedClassifier::new(classifier, settings.max_queue))
        };
        let classifier = settings.detector.as_deref().map(load).transpose()?;
        Ok(Self { calibration: Calibration::load(settings.calibration.as_deref())?, classifier, evidence_cache: None })
    }
}

/// A query that has been checked.
pub(super) struct Subject {
    text: String,
    /// Empty for `closed_book`.
    passages: Vec<String>,
    question: Option<String>,
    cache_salt: String,
}

impl Service {
    pub async fn detect(self: &Arc<Self>, query: Query, admission: Admission) -> Result<Detection> {
        let (threshold, unit) =
            (query.threshold.map(|threshold| threshold.0 as f32), query.offsets.unwrap_or_default());
        let (subject, method) = self.examine(query)?;
        let (model, token_ends, scored, usual_threshold, mut usage) = match &self.detectors.classifier {
            Some(shared) if method == Method::Classifier => {
                let (scored, usage) = shared.classify(&subject, admission).await?;
                let (name, ends) = (&shared.classifier.name, scored.iter().map(|(bytes, _)| bytes.end).collect());
                (name, ends, scored, shared.classifier.threshold, usage)
            }
            _ => {
                let calibration = &self.detectors.calibration;
                let scorer = if method == Method::Grounded { &calibration.grounded } else { &calibration.closed_book };
                let (features, ends, usage) = self.describe(&subject, admission).await?;
                (&self.name, ends, scorer.score(&features), scorer.threshold, usage)
            }
        };
        usage.total_tokens = usage.prompt_tokens;
        let threshold = threshold.unwrap_or(usual_threshold);
        let findings =
            off_thread(move || Ok(Findings::new(&subject.text, &token_ends, &scored, threshold, unit))).await?;
        let id = format!("det-{}", uuid::Uuid::new_v4().simple());
        Ok(Detection { id, object: "detection", model: model.clone(), method, findings, usage })
    }

    pub fn calibration(&self) -> &Calibration {
        &self.detectors.calibration
    }

    pub fn detector_name(&self) -> Option<&str> {
        self.detectors.classifier.as_ref().map(|shared| shared.classifier.name.as_str())
    }

    /// The features that `grounded` or `closed_book` would score, for fitting them.
    pub async fn features(self: &Arc<Self>, query: Query) -> Result<Features> {
        Ok(self.describe(&self.examine(query)?.0, Admission::Wait).await?.0)
    }

    pub(super) fn examine(&self, query: Query) -> Result<(Arc<Subject>, Method)> {
        let has_classifier = self.detectors.classifier.is_some();
        let method = query.method.unwrap_or(match query.source {
            None => Method::ClosedBook,
            Some(_) if has_classifier => Method::Classifier,
            Some(_) => Method::Grounded,
        });
        require!(method != Method::Classifier || has_classifier, "method", "the server was started without --detector");
        let mut passages =
            query.source.filter(|_| method != Method::ClosedBook).map(Strings::into_vec).unwrap_or_default();
        passages.retain(|passage| !passage.trim().is_empty());
        require!(method == Method::ClosedBook || !passages.is_empty(), "source", "must hold some text");
        require!(
            passages.iter().map(String::len).sum::<usize>() <= MAX_SOURCE_BYTES,
            "source",
            "the limit is {MAX_SOURCE_BYTES} bytes"
        );
        require!(query.text.len() <= MAX_TEXT_BYTES, "text", "the limit is {MAX_TEXT_BYTES} bytes");
        let question = query.question.filter(|question| !question.trim().is_empty());
        require!(
            question.as_ref().is_none_or(|question| question.len() <= MAX_TEXT_BYTES),
            "question",
            "the limit is {MAX_TEXT_BYTES} bytes"
        );
        let cache_salt = super::options::checked_salt(query.cache_salt)?;
        Ok((Arc::new(Subject { text: query.text, passages, question, cache_salt }), method))
    }

    async fn describe(
        self: &Arc<Self>,
        subject: &Arc<Subject>,
        admission: Admission,
    ) -> Result<(Features, Vec<usize>, DetectionUsage)> {
        let (readings, usage) = self.read(subject, admission).await?;
        let subject = subject.clone();
        off_thread(move || {
            let source = (!subject.passages.is_empty()).then(|| subject.passages.join("\n"));
            let features = features::describe(&subject.text, source.as_deref(), subject.question.as_deref(), &readings);
            Ok::<_, Error>((features, readings.iter().map(|reading| reading.bytes.end).collect(), usage))
        })
        .await
    }
}
