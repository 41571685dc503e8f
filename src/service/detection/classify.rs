//! Shares the classifier among requests.

use std::sync::Arc;

use tokio::sync::{Mutex, Semaphore};

use super::{DetectionUsage, MAX_PASSES, Subject};
use crate::detect::Scored;
use crate::detect::classifier::{Classifier, Reading};
use crate::engine::Admission;
use crate::error::{Error, Result};
use crate::service::off_thread;

pub struct SharedClassifier {
    pub classifier: Arc<Classifier>,
    /// One batch runs at a time, and requests take turns, so a long one holds up no one for long.
    turn: Arc<Mutex<()>>,
    places: Arc<Semaphore>,
    max_queue: usize,
}

impl SharedClassifier {
    pub fn new(classifier: Classifier, max_queue: usize) -> Self {
        Self {
            classifier: Arc::new(classifier),
            turn: Arc::default(),
            places: Arc::new(Semaphore::new(max_queue + 1)),
            max_queue,
        }
    }

    /// Dropping the future stops the work after the batch in progress.
    pub(super) async fn classify(
        &self,
        subject: &Arc<Subject>,
        admission: Admission,
    ) -> Result<(Vec<Scored>, DetectionUsage)> {
        let _place = admission.enter(&self.places, 1, self.max_queue).await?;
        let (classifier, subject) = (self.classifier.clone(), subject.clone());
        let plan = move || {
            let reading = classifier.plan(&subject.passages, subject.question.as_deref(), &subject.text, MAX_PASSES);
            reading.map_err(|error| Error::invalid("source", error))
        };
        let Reading { batches, mut scored, input_tokens } = off_thread(plan).await?;
        for batch in batches {
            let (classifier, turn) = (self.classifier.clone(), self.turn.clone().lock_owned().await);
            let read = move || {
                let _turn = turn;
                classifier.read(&batch, &mut scored).map(|()| scored).map_err(Error::internal)
            };
            scored = off_thread(read).await?;
        }
        Ok((scored, DetectionUsage { prompt_tokens: input_tokens, ..DetectionUsage::default() }))
    }
}
