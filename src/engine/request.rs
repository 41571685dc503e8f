//! A job in progress.

use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::job::{Event, Job, WeakSource};
use crate::cache::{BlockPool, BlockTable};
use crate::decode::draft::Drafter;
use crate::model::{Chunk, View};

/// The most tokens that a separate weak checkpoint may fall behind.
const MAX_LAG: usize = 16;

/// Which network reads a stream. It indexes the block pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    Original,
    Checkpoint,
}

/// A job on its way to the engine's thread.
pub struct Submission {
    pub job: Job,
    pub events: mpsc::Sender<Event>,
    pub arrived: Instant,
    pub _place_in_queue: OwnedSemaphorePermit,
}

/// One sequence of tokens: a prompt, then those given, then those generated.
pub struct Stream {
    pub network: Network,
    pub view: View,
    tokens: Vec<u32>,
    prompt_len: usize,
    computed: usize,
    blocks: Option<BlockTable>,
}

pub struct Request {
    pub submission: Submission,
    /// The original's stream, then the weak one unless the first serves both.
    pub streams: Vec<Stream>,
    /// How many tokens after the prompt have been scored or generated.
    pub read: usize,
    drafter: Option<Drafter>,
    /// How many guesses end each stream's tokens. There are none between steps.
    drafted: usize,
    pub last_token_at: Option<Instant>,
    pub started: bool,
    pub finished: bool,
}

/// A request's share of one step.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// Tokens for each stream.
    pub tokens: [usize; 2],
    /// How many of the last of them give a token to score or generate.
    pub outputs: usize,
    /// Whether the weak checkpoint may sit this step out.
    pub deferrable: bool,
}

impl Stream {
    pub fn chunk(&self, tokens: usize, outputs: usize) -> Chunk<'_> {
        let blocks = self.blocks.as_ref().expect("a running stream has blocks").ids();
        Chunk {
            tokens: &self.tokens[self.computed..][..tokens],
            start: self.computed,
            blocks,
            view: self.view,
            outputs,
        }
    }

    /// The position whose output predicts the next unread token.
    fn frontier(&self, read: usize) -> usize {
        self.prompt_len - 1 + read
    }

    fn publish(&mut self, upto: usize) {
        self.blocks.iter_mut().for_each(|blocks| blocks.publish(&self.tokens[..upto]));
    }
}

impl Request {
    pub fn new(submission: Submission, shares_trunk: bool, drafts: bool) -> Self {
        let job = &submission.job;
        let stream = |network, view, prompt: &[u32]| {
            let tokens = [prompt, &job.given].concat();
            Stream { network, view, tokens, prompt_len: prompt.len(), computed: 0, blocks: None }
        };
        let mut streams = vec![stream(Network::Original, View::Base, &job.prompt)];
        if let Some(weak) = &job.weak {
            match weak.source {
                WeakSource::Adapter if shares_trunk && weak.prompt == job.prompt => streams[0].view = View::Both,
                WeakSource::Adapter => streams.push(stream(Network::Original, View::Adapted, &weak.prompt)),
                WeakSource::Original => streams.push(stream(Network::Original, View::Base, &weak.prompt)),
                WeakSource::Checkpoint => streams.push(stream(Network::Checkpoint, View::Base, &weak.prompt)),
            }
        }
        let finished = job.given.is_empty() && job.generation.is_none();
        Self {
            submission,
            streams,
            read: 0,
            drafter: drafts.then(Drafter::default),
            drafted: 0,
            last_token_at: None,
            started: false,
            finished,
        }
    }

    pub fn job(&self) -> &Job {
        &self.submission.job
    }

    /// Never waits: the channel has room for every event of the job, so a slow reader holds up no one.
    pub fn send(&self, event: Event) {
        self.submission.events.try_send(event).ok();
    }

    pub fn is_over(&self) -> bool {
        self.finished || self.submission.events.is_closed()
    }

    /// Whether it is generating, with nothing to catch up on.
    pub fn is_decoding(&self) -> bool {
        self.read > self.job().given.len() && self.streams[0].computed == self.streams[0].frontier(self.read)
    }

    /// Takes blocks for all its tokens, reusing cached ones, and returns how many tokens of the prompt those hold.
    /// Takes nothing if fewer than `spare` blocks would be left.
    pub fn acquire_blocks(&mut self, pools: &[BlockPool], spare: usize) -> Option<usize> {
        for stream in &mut self.streams {
            let scope = [&[stream.view as u8], self.submission.job.cache_salt.as_bytes()].concat();
            let table = pools[stream.network as usize].table(&scope, &stream.tokens[..stream.frontier(self.read)]);
            (stream.computed, stream.blocks) = (table.capacity(), Some(table));
        }
        // Checked first, since taking blocks evicts what they held.
        let fits = pools.iter().enumerate().all(|(network, pool)| {
            let streams = self.streams.iter().filter(|stream| stream.network as usize == network);
            let needed =
                streams.map(|stream| (stream.tokens.len() - stream.computed).div_ceil(crate::cache::BLOCK_TOKENS));
            needed.sum::<usize>() + spare <= pool.available()
        });
        if fits && self.grow() {
            return Some(self.streams[0].computed);
        }
        self.release_blocks();
        None
    }

    /// Makes room for the tokens generated since the last call.
    pub fn grow(&mut self) -> bool {
        self.streams.iter_mut().all(|stream| stream.blocks.as_mut().is_some_and(|b| b.reserve(stream.tokens.len())))
    }

    pub fn release_blocks(&mut self) {
        self.streams.iter_mut().for_each(|stream| stream.blocks = None);
    }

    /// Claims up to `budget` tokens. Each stream first catches up alone; then they advance together.
    pub fn plan(&mut self, budget: &mut usize) -> Work {
        let mut tokens = [0; 2];
        let mut caught_up = true;
        for (stream, tokens) in self.streams.iter().zip(&mut tokens) {
            let behind = stream.frontier(self.read) - stream.computed;
            *tokens = behind.min(*budget);
            *budget -= *tokens;
            caught_up &= *tokens == behind;
        }
        let unread = self.job().given.len().saturating_sub(self.read) + usize::from(self.job().generation.is_some());
        let outputs = if caught_up { unread.min(budget.div_ceil(self.streams.len())) } else { 0 };
        *budget = budget.saturating_sub(outputs * self.streams.len());
        tokens[..self.streams.len()].iter_mut().for_each(|tokens| *tokens += outputs);
        let has_checkpoint = self.streams.last().is_some_and(|stream| stream.network == Network::Checkpoint);
        let deferrable = has_checkpoint && self.is_decoding() && outputs == 1 && tokens[1] <= MAX_LAG;
        if !deferrable {
            // Published before they are filled, so that the choices of one request share a prefill within a step.
            self.streams.iter_mut().zip(tokens).for_each(|(stream, tokens)| stream.publish(stream.computed + tokens));
        }
        Work { tokens, outputs, deferrable }
    }

    /// Adds up to `most` guesses to a step of decoding, for as long as `pays` for one with that chance.
    pub fn draft(&mut self, work: &mut Work, most: usize, mut pays: impl FnMut(f32) -> bool) {
        let needed = self.job().generation.as_ref().map_or(0, |generation| generation.tokens_left - 1);
        let guesses =
            self.drafter.iter().flat_map(|drafter| drafter.guesses(&self.streams[0].tokens)).take(most.min(needed));
        let guesses: Vec<_> = guesses.take_while(|&(_, chance)| pays(chance)).map(|(token, _)| token).collect();
        self.streams.iter_mut().for_each(|stream| stream.tokens.extend(&guesses));
        self.drafted = guesses.len();
        if !self.grow() {
            self.drop_drafts();
        }
        work.outputs += self.drafted;
        work.tokens[..self.streams.len()].iter_mut().for_each(|tokens| *tokens += self.drafted);
    }

    pub fn drafts(&self) -> &[u32] {
        &self.streams[0].tokens[self.streams[0].tokens.len() - self.drafted..]
    }

    /// Returns how many there were.
    pub fn drop_drafts(&mut self) -> usize {
        self.streams.iter_mut().for_each(|stream| stream.tokens.truncate(stream.tokens.len() - self.drafted));
        std::mem::take(&mut self.drafted)
    }

    /// Counts the tokens that a step ran as computed, but for the guesses that it did not confirm.
    pub fn advance(&mut self, tokens: [usize; 2]) {
        for (stream, tokens) in self.streams.iter_mut().zip(tokens) {
            stream.computed = stream.frontier(self.read).min(stream.computed + tokens);
            stream.publish(stream.computed);
        }
    }

    pub fn append(&mut self, token: u32) {
        self.streams.iter_mut().for_each(|stream| stream.tokens.push(token));
        self.drafter.iter_mut().for_each(|drafter| drafter.observe(&self.streams[0].tokens));
    }
}
