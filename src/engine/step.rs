//! One step: run the planned tokens through the networks, then choose and score.

use anyhow::{Context, Result};

use super::Models;
use super::job::{Generated, Generation};
use super::request::{Network, Request, Work};
use super::scheduler::Plan;
use crate::decode::contrast::{Contrast, Plausible, gather};
use crate::decode::evidence::{Evidence, Rows};
use crate::kernels::pool;
use crate::model::{Chunk, Place, Readout, View};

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

/// No request changes until all that may run out of memory is done, so a failed step can be run again.
pub fn run(models: &mut Models, running: &mut [Request], plan: &Plan) -> Result<Vec<Outcome>> {
    let mut step = Step::new(running, plan, models.vocabulary);
    let (readouts, draws, picks);
    if models.on_gpu {
        readouts = step.forward_together(models)?;
        picks = step.pick(&readouts)?;
        draws = step.cut(step.drawing(true), &readouts)?;
    } else {
        let original = step.chunks(Network::Original).map(|chunks| models.original.forward(&chunks));
        let mut so_far = Readouts([original.transpose()?, None]);
        draws = step.cut([step.drawing(false), step.drawing(true)].concat(), &so_far)?;
        // After the cut, which shows whether the checkpoint is needed at all.
        let checkpoint = models.checkpoint.as_mut().zip(step.chunks(Network::Checkpoint));
        so_far.0[1] = checkpoint.map(|(model, chunks)| model.forward(&chunks)).transpose()?;
        (readouts, picks) = (so_far, Vec::new());
    }
    step.score(&readouts)?;
    step.draw(draws, &readouts)?;
    step.accept(picks);
    Ok(step.outcomes)
}

/// An output of one of the networks.
type Spot = (Network, Place);

pub struct Step<'a> {
    running: &'a mut [Request],
    pub entries: Vec<Entry>,
    pub outcomes: Vec<Outcome>,
    pub vocabulary: usize,
}

/// A planned request, and where its first outputs will be.
#[derive(Clone, Copy)]
pub struct Entry {
    request: usize,
    work: Work,
    /// How many of its outputs score given tokens. One more, if there is one, generates.
    pub scoring: usize,
    pub contrast: Option<Contrast>,
    top_logprobs: usize,
    pub original: Spot,
    pub weak: Option<Spot>,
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

pub fn nth((network, place): Spot, output: usize) -> Spot {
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

    /// The generation state of each of `entries`.
    fn generations(&mut self, entries: impl Iterator<Item = usize>) -> Vec<&mut Generation> {
        let mut all: Vec<_> =
            self.running.iter_mut().map(|request| request.submission.job.generation.as_mut()).collect();
        entries.map(|entry| all[self.entries[entry].request].take().expect("a drawing request generates")).collect()
    }

    /// Finds each generating request's plausible set, and so how much of the weak model it needs.
    fn cut(&mut self, drawing: Vec<(usize, Entry)>, readouts: &Readouts) -> Result<Vec<Draw>> {
        let vocabulary = self.vocabulary;
        let generations = self.generations(drawing.iter().map(|(index, _)| *index));
        // Evidence needs the whole weak row, which rides on the original's pass over the head where it can.
        let spots = drawing.iter().zip(&generations).map(|((_, entry), generation)| {
            let riding = entry.weak.filter(|weak| generation.wants_evidence && weak.0 == Network::Original);
            (nth(entry.original, entry.scoring), riding.map(|weak| nth(weak, entry.scoring)))
        });
        let rows = readouts.pairs(spots, on_host)?;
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
        lacking.into_iter().zip(readouts.rows(&spots, on_host)?).for_each(|(draw, row)| draw.weak_row = Some(row));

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
            let generated = generation.conclude(choice, evidence.transpose()?);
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

/// The final states of each network that ran.
pub struct Readouts<'a>(pub [Option<Box<dyn Readout + 'a>>; 2]);

fn on_host(readout: &dyn Readout, places: &[Place]) -> Result<Vec<Vec<f32>>> {
    readout.logits(places)
}

impl Readouts<'_> {
    fn of(&self, network: Network) -> Result<&dyn Readout> {
        self.0[network as usize].as_deref().context("logits were read from a network that did not run")
    }

    /// Whole rows of logits, from one `read` of each head. The original's comes first.
    fn rows<Row>(
        &self,
        spots: &[Spot],
        mut read: impl FnMut(&dyn Readout, &[Place]) -> Result<Vec<Row>>,
    ) -> Result<Vec<Row>> {
        let mut order: Vec<usize> = (0..spots.len()).collect();
        order.sort_by_key(|&index| (spots[index].0 as usize, spots[index].1.adapted));
        let mut rows = Vec::new();
        for run in order.chunk_by(|&a, &b| spots[a].0 == spots[b].0) {
            let places: Vec<Place> = run.iter().map(|&index| spots[index].1).collect();
            rows.extend(run.iter().zip(read(self.of(spots[run[0]].0)?, &places)?));
        }
        rows.sort_by_key(|(index, _)| **index);
        Ok(rows.into_iter().map(|(_, row)| row).collect())
    }

    pub fn pairs<Row>(
        &self,
        spots: impl Iterator<Item = (Spot, Option<Spot>)>,
        read: impl FnMut(&dyn Readout, &[Place]) -> Result<Vec<Row>>,
    ) -> Result<Vec<(Row, Option<Row>)>> {
        let (originals, weaks): (Vec<_>, Vec<_>) = spots.unzip();
        let mut rows = self.rows(&originals.iter().chain(weaks.iter().flatten()).copied().collect::<Vec<_>>(), read)?;
        let mut weak_rows = rows.split_off(originals.len()).into_iter();
        Ok(rows.into_iter().zip(weaks).map(|(row, weak)| (row, weak.and_then(|_| weak_rows.next()))).collect())
    }
}
