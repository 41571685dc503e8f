//! One stream's tokens, and the engine that reads them.

use anyhow::{Result, ensure};

use super::engine::{Engine, Sequence};
use crate::model::Chunk;

/// About how many tokens of a prompt mistral.rs reads in the time of one step of decoding.
const TOKENS_PER_STEP: usize = 8;
/// Scoring in one pass makes logits for every token. Past this many values, tokens are fed one at a time instead.
const MOST_LOGITS: usize = 1 << 28;

pub struct Lane {
    vocabulary: usize,
    tokens: Vec<u32>,
    /// A sequence that waits for its next token, and how many it has read.
    waiting: Option<(Sequence, usize)>,
    engine: Engine,
}

impl Lane {
    /// It reads a prompt, since mistral.rs loads a checkpoint that lacks tensors and fails only when it runs.
    pub fn new(engine: Engine, vocabulary: usize) -> Result<Self> {
        engine.score(&[0, 0], 1)?;
        Ok(Self { vocabulary, tokens: Vec::new(), waiting: None, engine })
    }

    pub fn clear(&mut self) {
        self.tokens.clear();
        self.waiting = None;
    }

    /// The logits of the chunk's outputs. Nothing runs until there are some, since a prompt must go in whole.
    pub fn read(&mut self, chunk: &Chunk) -> Result<Vec<Vec<f32>>> {
        if chunk.start == 0 {
            self.clear();
        }
        ensure!(chunk.start == self.tokens.len(), "mistral.rs was given the tokens of two requests at once");
        self.tokens.extend(chunk.tokens);
        let (all, outputs) = (self.tokens.len(), chunk.outputs);
        if outputs == 0 {
            return Ok(Vec::new());
        }
        if outputs > 1 && outputs * TOKENS_PER_STEP >= all && all * self.vocabulary <= MOST_LOGITS {
            self.waiting = None;
            return self.engine.score(&self.tokens, outputs);
        }
        let (mut sequence, mut read, mut rows) = match self.waiting.take() {
            Some((sequence, read)) => (sequence, read, Vec::new()),
            None => {
                let mut sequence = self.engine.start(&self.tokens[..=all - outputs])?;
                let first = sequence.logits()?;
                (sequence, all - outputs + 1, vec![first])
            }
        };
        while read < all {
            sequence.append(self.tokens[read])?;
            rows.push(sequence.logits()?);
            read += 1;
        }
        self.waiting = Some((sequence, read));
        Ok(rows.split_off(rows.len() - outputs))
    }
}
