//! Chooses tokens on the host: the cut, as much of the weak model as that leaves a need for, then the draw.

use std::collections::VecDeque;

use anyhow::Result;

use super::job::Generation;
use super::readouts::{Readouts, nth, on_host};
use super::request::Network;
use super::step::{Drawn, Entry, Step};
use crate::decode::contrast::{Plausible, gather};
use crate::decode::evidence::{Evidence, Rows};
use crate::kernels::pool;

/// Above this many plausible tokens, the whole weak head is cheaper than its pieces.
const SPARSE_LIMIT: usize = 256;

/// A token about to be generated.
pub struct Draw {
    turn: Turn,
    plausible: Plausible,
    need: WeakNeed,
}

/// One of an entry's outputs.
struct Turn {
    entry: usize,
    output: usize,
    /// The original's logits and perhaps the weak model's, for this output and those that follow guesses.
    rows: VecDeque<(Vec<f32>, Option<Vec<f32>>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WeakNeed {
    Nothing,
    PlausibleSet,
    WholeRow,
}

impl Step<'_> {
    /// The generation state of each of `entries`.
    fn generations(&mut self, entries: impl Iterator<Item = usize>) -> Vec<&mut Generation> {
        let mut all: Vec<_> =
            self.running.iter_mut().map(|request| request.submission.job.generation.as_mut()).collect();
        entries.map(|entry| all[self.entries[entry].request].take().expect("a drawing request generates")).collect()
    }

    /// Runs the original's head, and makes each entry's first cut.
    pub(super) fn start_draws(&mut self, drawing: Vec<(usize, Entry)>, readouts: &Readouts) -> Result<Vec<Draw>> {
        let mut spots = Vec::new();
        for &(index, Entry { original, weak, scoring, work, .. }) in &drawing {
            // Evidence needs the whole weak row, which rides on the original's pass over the head where it can.
            let riding = weak.filter(|weak| self.generation(index).wants_evidence && weak.0 == Network::Original);
            spots.extend((scoring..work.outputs).map(|at| (nth(original, at), riding.map(|weak| nth(weak, at)))));
        }
        let mut rows = readouts.pairs(spots.into_iter(), on_host)?.into_iter();
        let turn = |(entry, Entry { scoring, work, .. })| Turn {
            entry,
            output: scoring,
            rows: rows.by_ref().take(work.outputs - scoring).collect(),
        };
        let draws = self.cut(drawing.into_iter().map(turn).collect());
        for Draw { turn, need, .. } in &draws {
            if self.entries[turn.entry].work.deferrable && *need == WeakNeed::Nothing {
                self.outcomes[turn.entry].tokens[1] = 0;
            }
        }
        Ok(draws)
    }

    /// Finds each turn's plausible set, and so how much of the weak model it needs.
    fn cut(&mut self, turns: Vec<Turn>) -> Vec<Draw> {
        let (entries, vocabulary) = (self.entries.clone(), self.vocabulary);
        let generations = self.generations(turns.iter().map(|turn| turn.entry));
        let draws = pool::map(turns.into_iter().zip(generations).collect(), |(turn, generation): (Turn, _)| {
            let entry = entries[turn.entry];
            let alpha = generation.chooser.alpha(entry.contrast, generation.wants_evidence);
            let plausible = generation.chooser.plausible(&turn.rows[0].0[..vocabulary], alpha);
            let plausible = plausible.map_err(|error| (turn.entry, error))?;
            let need = match plausible.tokens().len() {
                _ if entry.weak.is_none() => WeakNeed::Nothing,
                _ if generation.wants_evidence => WeakNeed::WholeRow,
                1 => WeakNeed::Nothing,
                ..=SPARSE_LIMIT => WeakNeed::PlausibleSet,
                _ => WeakNeed::WholeRow,
            };
            Ok(Draw { turn, plausible, need })
        });
        let mut fail = |(entry, error): (usize, _)| self.outcomes[entry].drawn.push(Err(error));
        draws.into_iter().filter_map(|draw| draw.map_err(&mut fail).ok()).collect()
    }

    /// Draws a token for each, and returns the next draws of those that drew what had been guessed.
    pub(super) fn draw(&mut self, mut draws: Vec<Draw>, readouts: &Readouts) -> Result<Vec<Draw>> {
        let (entries, vocabulary) = (self.entries.clone(), self.vocabulary);
        let weak_spot = |turn: &Turn| entries[turn.entry].weak.map(|weak| nth(weak, turn.output));
        let lacking = draws.iter_mut().filter(|draw| draw.need == WeakNeed::WholeRow && draw.turn.rows[0].1.is_none());
        let (spots, lacking): (Vec<_>, Vec<_>) =
            lacking.filter_map(|draw| Some((weak_spot(&draw.turn)?, draw))).unzip();
        lacking
            .into_iter()
            .zip(readouts.rows(&spots, on_host)?)
            .for_each(|(draw, row)| draw.turn.rows[0].1 = Some(row));

        let generations = self.generations(draws.iter().map(|draw| draw.turn.entry));
        let choose = |turn: &Turn, plausible: Plausible, need, generation: &mut Generation| {
            let (Entry { contrast, top_logprobs, .. }, (original, weak)) = (entries[turn.entry], &turn.rows[0]);
            let set = plausible.tokens();
            let weak_logits = match (weak, weak_spot(turn).filter(|_| need != WeakNeed::Nothing)) {
                (Some(row), _) => Some(gather(row, set)),
                (None, Some((network, place))) => Some(readouts.of(network)?.logits_of(place, set)?),
                (None, None) => None,
            };
            let set_size = contrast.map(|_| set.len());
            let (choice, scores) = generation.chooser.choose(plausible, contrast.zip(weak_logits.as_deref()))?;
            let rows = Rows { original, weak: weak.as_deref(), vocabulary };
            let evidence =
                generation.wants_evidence.then(|| Evidence::of_drawn(choice.token, rows, &scores, top_logprobs));
            let generated = generation.conclude(choice, evidence.transpose()?);
            anyhow::Ok(Drawn {
                generated,
                plausible: set_size,
                skipped_weak: contrast.is_some() && weak_logits.is_none(),
            })
        };
        let drawn = pool::map(draws.into_iter().zip(generations).collect(), |(draw, generation): (Draw, _)| {
            (choose(&draw.turn, draw.plausible, draw.need, generation), draw.turn)
        });

        let mut confirmed = Vec::new();
        for (drawn, mut turn) in drawn {
            let Entry { request, scoring, .. } = entries[turn.entry];
            let going_on = drawn.as_ref().ok().map(|drawn| &drawn.generated).filter(|it| it.ending.is_none());
            let guess = self.running[request].drafts().get(turn.output - scoring);
            let is_confirmed = going_on.is_some_and(|generated| Some(&generated.token) == guess);
            self.outcomes[turn.entry].drawn.push(drawn);
            turn.rows.pop_front();
            confirmed.extend(is_confirmed.then_some(Turn { output: turn.output + 1, ..turn }));
        }
        let mut next = self.cut(confirmed);
        // A checkpoint that sat this step out has no logits. The next step starts from where it is needed.
        next.retain(|Draw { turn, need, .. }| {
            *need == WeakNeed::Nothing
                || !entries[turn.entry].work.deferrable
                || self.outcomes[turn.entry].tokens[1] > 0
        });
        Ok(next)
    }
}
