//! One step: run the planned tokens through the networks, then choose and score.

use anyhow::{Context, Result};

use super::Models;
use super::job::{Ending, Generated, Generation};
use super::request::{Network, Request, Work};
use super::scheduler::Plan;
use crate::decode::contrast::{Contrast, Plausible, gather};
use crate::decode::evidence::{Evidence, Rows};
use crate::kernels::pool;
use crate::model::{LanguageModel, Place, Readout, View};

/// Above this many plausible tokens, the whole weak head is cheaper than its pieces.
const SPARSE_LIMIT: usize = 256;
/// Given tokens whose logits are held at once.
const SCORING_GROUP: usize = 30;

/// What a step did for one request. An error here fails that request alone.
pub struct Outcome {
    pub tokens: [usize; 2],
    pub scored: Vec<Result<Evidence>>,
    pub drawn: Option<Result<Drawn>>,
}

pub struct Drawn {
    pub generated: Generated,
    /// The size of the plausible set, if contrast is on.
    pub plausible: Option<usize>,
    pub skipped_weak: bool,
}

pub fn run(models: &mut Models, running: &mut [Request], plan: &Plan) -> Result<Vec<Outcome>> {
    let mut step = Step::new(running, plan, models.vocabulary);
    let mut readouts = Readouts([step.forward(Network::Original, &mut *models.original)?, None]);
    let draws = step.cut(&readouts)?;
    // After the cut, which shows whether the checkpoint is needed at all.
    if let Some(checkpoint) = &mut models.checkpoint {
        readouts.0[1] = step.forward(Network::Checkpoint, &mut **checkpoint)?;
    }
    step.score(&readouts)?;
    step.draw(draws, &readouts)?;
    Ok(step.outcomes)
}

/// An output of one of the networks.
type Spot = (Network, Place);

struct Step<'a> {
    running: &'a mut [Request],
    entries: Vec<Entry>,
    outcomes: Vec<Outcome>,
    vocabulary: usize,
}

/// A planned request, and where its first outputs will be.
#[derive(Clone, Copy)]
struct Entry {
    request: usize,
    work: Work,
    /// How many of its outputs score given tokens. One more, if there is one, generates.
    scoring: usize,
    contrast: Option<Contrast>,
    top_logprobs: usize,
    original: Spot,
    weak: Option<Spot>,
}

/// A token about to be generated.
struct Draw {
    entry: usize,
    plausible: Plausible,
    original_row: Vec<f32>,
    weak_row: Option<Vec<f32>>,
    need: WeakNeed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WeakNeed {
    Nothing,
    PlausibleSet,
    WholeRow,
}

fn nth((network, place): Spot, output: usize) -> Spot {
    (network, Place { output, ..place })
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
        let outcome = |(_, work): &(usize, Work)| Outcome { tokens: work.tokens, scored: Vec::new(), drawn: None };
        Self { running, entries, outcomes: plan.iter().map(outcome).collect(), vocabulary }
    }

    fn forward<'m>(&self, network: Network, model: &'m mut dyn LanguageModel) -> Result<Option<Box<dyn Readout + 'm>>> {
        let mut chunks = Vec::new();
        for (entry, outcome) in self.entries.iter().zip(&self.outcomes) {
            let streams = self.running[entry.request].streams.iter().zip(outcome.tokens);
            let own = streams.filter(|(stream, _)| stream.network == network);
            chunks.extend(own.map(|(stream, tokens)| stream.chunk(tokens, entry.work.outputs.min(tokens))));
        }
        chunks.iter().any(|chunk| !chunk.tokens.is_empty()).then(|| model.forward(&chunks)).transpose()
    }

    /// The generation state of each of `entries`.
    fn generations(&mut self, entries: impl Iterator<Item = usize>) -> Vec<&mut Generation> {
        let mut all: Vec<_> =
            self.running.iter_mut().map(|request| request.submission.job.generation.as_mut()).collect();
        entries.map(|entry| all[self.entries[entry].request].take().expect("a drawing request generates")).collect()
    }

    /// Finds each generating request's plausible set, and so how much of the weak model it needs.
    fn cut(&mut self, readouts: &Readouts) -> Result<Vec<Draw>> {
        let entries = self.entries.iter().copied().enumerate();
        let drawing: Vec<_> = entries.filter(|(_, entry)| entry.work.outputs > entry.scoring).collect();
        let vocabulary = self.vocabulary;
        let generations = self.generations(drawing.iter().map(|(index, _)| *index));
        // Evidence needs the whole weak row, which rides on the original's pass over the head where it can.
        let spots = drawing.iter().zip(&generations).map(|((_, entry), generation)| {
            let riding = entry.weak.filter(|weak| generation.wants_evidence && weak.0 == Network::Original);
            (nth(entry.original, entry.scoring), riding.map(|weak| nth(weak, entry.scoring)))
        });
        let rows = readouts.pairs(spots)?;
        let inputs = drawing.iter().zip(generations).zip(rows).collect();
        let draws = pool::map(inputs, |((&(index, entry), generation), (original_row, weak_row))| {
            let only_the_best = generation.chooser.is_greedy() && !generation.wants_evidence;
            let alpha = entry.contrast.map_or(if only_the_best { 1.0 } else { 0.0 }, |contrast| contrast.alpha);
            let plausible = generation.chooser.plausible(&original_row[..vocabulary], alpha)?;
            let need = match plausible.tokens().len() {
                _ if entry.weak.is_none() => WeakNeed::Nothing,
                _ if generation.wants_evidence => WeakNeed::WholeRow,
                1 => WeakNeed::Nothing,
                ..=SPARSE_LIMIT => WeakNeed::PlausibleSet,
                _ => WeakNeed::WholeRow,
            };
            Ok(Draw { entry: index, plausible, original_row, weak_row, need })
        });
        let mut kept = Vec::new();
        for ((index, entry), draw) in drawing.into_iter().zip(draws) {
            match draw {
                Err(error) => self.outcomes[index].drawn = Some(Err(error)),
                Ok(draw) => {
                    if entry.work.deferrable && draw.need == WeakNeed::Nothing {
                        self.outcomes[index].tokens[1] = 0;
                    }
                    kept.push(draw);
                }
            }
        }
        Ok(kept)
    }

    fn draw(&mut self, mut draws: Vec<Draw>, readouts: &Readouts) -> Result<()> {
        let (entries, vocabulary) = (self.entries.clone(), self.vocabulary);
        let weak_spot = |draw: &Draw| entries[draw.entry].weak.map(|weak| nth(weak, entries[draw.entry].scoring));
        let lacking = draws.iter_mut().filter(|draw| draw.need == WeakNeed::WholeRow && draw.weak_row.is_none());
        let (spots, lacking): (Vec<_>, Vec<_>) = lacking.filter_map(|draw| Some((weak_spot(draw)?, draw))).unzip();
        lacking.into_iter().zip(readouts.rows(&spots)?).for_each(|(draw, row)| draw.weak_row = Some(row));

        let indices: Vec<_> = draws.iter().map(|draw| draw.entry).collect();
        let inputs = draws.into_iter().zip(self.generations(indices.iter().copied())).collect();
        let drawn = pool::map(inputs, |(draw, generation): (Draw, &mut Generation)| {
            let Entry { contrast, top_logprobs, .. } = entries[draw.entry];
            let set = draw.plausible.tokens();
            let weak_logits = match (&draw.weak_row, weak_spot(&draw).filter(|_| draw.need != WeakNeed::Nothing)) {
                (Some(row), _) => Some(gather(row, set)),
                (None, Some((network, place))) => Some(readouts.of(network)?.logits_of(place, set)?),
                (None, None) => None,
            };
            let plausible = contrast.map(|_| set.len());
            let (choice, scores) = generation.chooser.choose(draw.plausible, contrast.zip(weak_logits.as_deref()))?;
            let rows = Rows { original: &draw.original_row, weak: draw.weak_row.as_deref(), vocabulary };
            let evidence =
                generation.wants_evidence.then(|| Evidence::of_drawn(choice.token, rows, &scores, top_logprobs));
            generation.tokens_left -= 1;
            let ending = match () {
                _ if generation.end_tokens.contains(&choice.token) => Some(Ending::EndToken),
                _ if choice.completes_grammar => Some(Ending::Grammar),
                _ => (generation.tokens_left == 0).then_some(Ending::Length),
            };
            let generated =
                Generated { token: choice.token, changed: choice.changed, evidence: evidence.transpose()?, ending };
            Ok(Drawn { generated, plausible, skipped_weak: contrast.is_some() && weak_logits.is_none() })
        });
        indices.into_iter().zip(drawn).for_each(|(index, drawn)| self.outcomes[index].drawn = Some(drawn));
        Ok(())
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
            let inputs = group.iter().zip(readouts.pairs(spots)?).collect();
            let scored = pool::map(inputs, |(&(index, entry, _, (token, betas)), (original, weak))| {
                let rows = Rows { original: &original, weak: weak.as_deref(), vocabulary };
                (index, Evidence::of_given(token, rows, entry.contrast, entry.top_logprobs, betas))
            });
            scored.into_iter().for_each(|(index, evidence)| self.outcomes[index].scored.push(evidence));
        }
        Ok(())
    }
}

/// The final states of each network that ran.
struct Readouts<'a>([Option<Box<dyn Readout + 'a>>; 2]);

type RowPair = (Vec<f32>, Option<Vec<f32>>);

impl Readouts<'_> {
    fn of(&self, network: Network) -> Result<&dyn Readout> {
        self.0[network as usize].as_deref().context("logits were read from a network that did not run")
    }

    /// Whole rows of logits, from one pass over each head.
    fn rows(&self, spots: &[Spot]) -> Result<Vec<Vec<f32>>> {
        let mut order: Vec<usize> = (0..spots.len()).collect();
        order.sort_by_key(|&index| (spots[index].0 as usize, spots[index].1.adapted));
        let mut rows = vec![Vec::new(); spots.len()];
        for run in order.chunk_by(|&a, &b| spots[a].0 == spots[b].0) {
            let places: Vec<Place> = run.iter().map(|&index| spots[index].1).collect();
            run.iter().zip(self.of(spots[run[0]].0)?.logits(&places)?).for_each(|(&index, row)| rows[index] = row);
        }
        Ok(rows)
    }

    fn pairs(&self, spots: impl Iterator<Item = (Spot, Option<Spot>)>) -> Result<Vec<RowPair>> {
        let (originals, weaks): (Vec<_>, Vec<_>) = spots.unzip();
        let mut rows = self.rows(&originals.iter().chain(weaks.iter().flatten()).copied().collect::<Vec<_>>())?;
        let mut weak_rows = rows.split_off(originals.len()).into_iter();
        Ok(rows.into_iter().zip(weaks).map(|(row, weak)| (row, weak.and_then(|_| weak_rows.next()))).collect())
    }
}
