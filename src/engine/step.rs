//! One step: run the planned tokens through the networks, then choose and score.

use anyhow::Result;

use super::Models;
use super::job::{Generated, Generation};
use super::readouts::{Readouts, Spot, nth, on_host};
use super::request::{Network, Request, Work};
use super::scheduler::Plan;
use crate::decode::contrast::Contrast;
use crate::decode::evidence::{Evidence, Rows};
use crate::kernels::pool;
use crate::model::{Chunk, Place, View};

/// Given tokens whose logits are held at once.
const SCORING_GROUP: usize = 30;

/// What a step did for one request. An error here fails that request alone.
pub struct Outcome {
    pub tokens: [usize; 2],
    pub scored: Vec<Result<Evidence>>,
    /// A token, then one more for each guess that was confirmed.
    pub drawn: Vec<Result<Drawn>>,
}

pub struct Drawn {
    pub generated: Generated,
    /// The size of the plausible set, if contrast is on.
    pub plausible: Option<usize>,
    pub skipped_weak: bool,
}

/// No request changes until all that may run out of memory is done, so a failed step can be run again.
pub fn run(models: &mut Models, running: &mut [Request], plan: &Plan) -> Result<Vec<Outcome>> {
    let mut step = Step::new(running, plan, models.vocabulary);
    let (readouts, mut draws, picks);
    if models.on_gpu {
        readouts = step.forward_together(models)?;
        picks = step.pick(&readouts)?;
        draws = step.start_draws(step.drawing(true), &readouts)?;
    } else {
        let original = step.chunks(Network::Original).map(|chunks| models.original.forward(&chunks));
        let mut so_far = Readouts([original.transpose()?, None]);
        draws = step.start_draws([step.drawing(false), step.drawing(true)].concat(), &so_far)?;
        // After the cut, which shows whether the checkpoint is needed at all.
        let checkpoint = models.checkpoint.as_mut().zip(step.chunks(Network::Checkpoint));
        so_far.0[1] = checkpoint.map(|(model, chunks)| model.forward(&chunks)).transpose()?;
        (readouts, picks) = (so_far, Vec::new());
    }
    step.score(&readouts)?;
    while !draws.is_empty() {
        draws = step.draw(draws, &readouts)?;
    }
    step.accept(picks);
    Ok(step.outcomes)
}

pub struct Step<'a> {
    pub running: &'a mut [Request],
    pub entries: Vec<Entry>,
    pub outcomes: Vec<Outcome>,
    pub vocabulary: usize,
}

/// A planned request, and where its first outputs will be.
#[derive(Clone, Copy)]
pub struct Entry {
    pub request: usize,
    pub work: Work,
    /// How many of its outputs score given tokens. Those after them generate.
    pub scoring: usize,
    pub contrast: Option<Contrast>,
    pub top_logprobs: usize,
    pub original: Spot,
    pub weak: Option<Spot>,
}

impl<'a> Step<'a> {
    fn new(running: &'a mut [Request], plan: &Plan, vocabulary: usize) -> Self {
        let mut chunks = [0; 2];
        let entry = |&(index, work): &(usize, Work)| {
            let request: &Request = &running[index];
            let mut spots = request.streams.iter().map(|stream| {
                let chunk = chunks[stream.network as usize];
                chunks[stream.network as usize] += 1;
                (stream.network, Place { chunk, output: 0, adapted: stream.view == View::Adapted })
            });
            let original = spots.next().expect("a request has a stream");
            let forked = (original.0, Place { adapted: true, ..original.1 });
            Entry {
                request: index,
                work,
                scoring: work.outputs.min(request.job().given.len().saturating_sub(request.read)),
                contrast: request.job().weak.as_ref().map(|weak| weak.contrast),
                top_logprobs: request.job().top_logprobs,
                original,
                weak: spots.next().or((request.streams[0].view == View::Both).then_some(forked)),
            }
        };
        let entries = plan.iter().map(entry).collect();
        let outcome =
            |(_, work): &(usize, Work)| Outcome { tokens: work.tokens, scored: Vec::new(), drawn: Vec::new() };
        Self { running, entries, outcomes: plan.iter().map(outcome).collect(), vocabulary }
    }

    /// What a network has to read, if anything.
    pub fn chunks(&self, network: Network) -> Option<Vec<Chunk<'_>>> {
        let mut chunks = Vec::new();
        for (entry, outcome) in self.entries.iter().zip(&self.outcomes) {
            let streams = self.running[entry.request].streams.iter().zip(outcome.tokens);
            let own = streams.filter(|(stream, _)| stream.network == network);
            chunks.extend(own.map(|(stream, tokens)| stream.chunk(tokens, entry.work.outputs.min(tokens))));
        }
        chunks.iter().any(|chunk| !chunk.tokens.is_empty()).then_some(chunks)
    }

    /// The entries that generate a token in this step, with or without evidence.
    pub fn drawing(&self, with_evidence: bool) -> Vec<(usize, Entry)> {
        let draws = |entry: &Entry| {
            let generation = self.running[entry.request].job().generation.as_ref();
            entry.work.outputs > entry.scoring && generation.is_some_and(|it| it.wants_evidence == with_evidence)
        };
        self.entries.iter().copied().enumerate().filter(|(_, entry)| draws(entry)).collect()
    }

    pub fn generation(&mut self, entry: usize) -> &mut Generation {
        self.running[self.entries[entry].request]
            .submission
            .job
            .generation
            .as_mut()
            .expect("a drawing request generates")
    }

    /// Reads the evidence for given tokens.
    fn score(&mut self, readouts: &Readouts) -> Result<()> {
        let mut wanted = Vec::new();
        for (index, entry) in self.entries.iter().enumerate().filter(|(_, entry)| entry.scoring > 0) {
            let request = &self.running[entry.request];
            let (tokens, betas) = (&request.job().given[request.read..][..entry.scoring], &request.job().betas);
            wanted.extend(tokens.iter().enumerate().map(|(output, &token)| (index, entry, output, (token, betas))));
        }
        let vocabulary = self.vocabulary;
        for group in wanted.chunks(SCORING_GROUP) {
            let spots =
                group.iter().map(|&(_, entry, n, _)| (nth(entry.original, n), entry.weak.map(|weak| nth(weak, n))));
            let inputs = group.iter().zip(readouts.pairs(spots, on_host)?).collect();
            let scored = pool::map(inputs, |(&(index, entry, _, (token, betas)), (original, weak))| {
                let rows = Rows { original: &original, weak: weak.as_deref(), vocabulary };
                (index, Evidence::of_given(token, rows, entry.contrast, entry.top_logprobs, betas))
            });
            scored.into_iter().for_each(|(index, evidence)| self.outcomes[index].scored.push(evidence));
        }
        Ok(())
    }
}
