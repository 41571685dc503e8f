//! Has BART rewrite noised sentences, in batches.

use anyhow::{Context, Result, ensure};

use crate::decode::{Adjustments, Chooser, Sampling};
use crate::files::read_json;
use crate::kernels::pool;
use crate::model::bart::Bart;
use crate::model::weights::Weights;
use crate::model::{Placement, hub, ops};
use crate::text::tokenizer::Tokenizer;
use crate::train::course::passes;

/// Input tokens in one batch.
const BATCH_TOKENS: usize = 4096;
/// Sampling leaves out tokens this much less likely than the best, which keeps rewrites fluent.
const LEAST_PLAUSIBLE: f32 = 0.02;

pub struct Rewriter {
    model: Bart,
    tokenizer: Tokenizer,
    mask: u32,
    sampling: Sampling,
    /// Forbids every control token but the end.
    adjustments: Adjustments,
}

impl Rewriter {
    pub fn load(name: &str, placement: Placement, temperature: f32) -> Result<Self> {
        let folder = hub::model_folder(name)?;
        let load = || {
            let model = Bart::load(Weights::of_model(&folder)?, &read_json(&folder.join("config.json"))?, placement)?;
            let tokenizer = Tokenizer::load(&folder)?;
            let controls =
                (0..).zip(tokenizer.pieces()).filter(|(id, piece)| piece.is_control && *id != model.end_token);
            let logit_bias = controls.map(|(id, _)| (id, f32::NEG_INFINITY)).collect();
            anyhow::Ok(Self {
                mask: tokenizer.mask_token()?,
                sampling: Sampling { temperature, ..Sampling::default() },
                adjustments: Adjustments { logit_bias, ..Adjustments::default() },
                model,
                tokenizer,
            })
        };
        load().with_context(|| format!("cannot load the model `{name}`"))
    }

    /// The tokens of words and masks. A mask takes the blank before it, as in BART's training.
    pub fn encode(&self, words: &[Option<&str>]) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for run in words.chunk_by(|a, b| a.is_some() && b.is_some()) {
            let text = run.iter().flatten().map(|word| format!(" {word}")).collect::<String>();
            match run[0] {
                None => tokens.push(self.mask),
                Some(_) => tokens.extend(self.tokenizer.encode_text(&text[usize::from(tokens.is_empty())..])?.0),
            }
        }
        // The target itself fits, so only what noise added is lost.
        tokens.truncate(self.room()?);
        self.tokenizer.frame(&tokens)
    }

    pub fn require_fit(&self, target: &str) -> Result<()> {
        let (tokens, room) = (self.tokenizer.encode_text(target)?.0.len(), self.room()?);
        ensure!(tokens <= room, "`target` has {tokens} tokens, and the model reads {room}; split it");
        Ok(())
    }

    fn room(&self) -> Result<usize> {
        Ok(self.model.context.saturating_sub(self.tokenizer.frame(&[])?.len()))
    }

    /// A rewrite of each `(tokens, seed)`. It reports how many each batch finished.
    pub fn rewrite(&self, inputs: &[(Vec<u32>, u64)], mut report: impl FnMut(usize)) -> Result<Vec<String>> {
        // Sentences of like length end together, so a batch stays full.
        let mut order: Vec<_> = inputs.iter().enumerate().collect();
        order.sort_by_key(|(_, (tokens, _))| tokens.len());
        let mut texts = vec![String::new(); inputs.len()];
        for batch in passes(&order, BATCH_TOKENS, |(_, (tokens, _))| tokens.len()) {
            let written = self.decode(&batch.iter().map(|(_, input)| *input).collect::<Vec<_>>())?;
            for ((index, _), tokens) in batch.iter().zip(written) {
                texts[*index] = self.tokenizer.spell(&tokens).trim().to_owned();
            }
            report(batch.len());
        }
        Ok(texts)
    }

    fn decode(&self, inputs: &[&(Vec<u32>, u64)]) -> Result<Vec<Vec<u32>>> {
        let [start, opener] = self.model.opening;
        let room = |tokens: &[u32]| (2 * tokens.len() + 8 + self.model.opening.len()).min(self.model.context);
        let mut decoding =
            self.model.read(&inputs.iter().map(|(tokens, _)| (&tokens[..], room(tokens))).collect::<Vec<_>>())?;
        decoding.feed(&(0..inputs.len()).map(|sequence| (sequence, start)).collect::<Vec<_>>())?;

        let chooser = |seed: u64| Chooser::new(self.sampling, self.adjustments.clone(), None, (seed, 0), &[]);
        let mut live: Vec<_> = inputs.iter().enumerate().map(|(at, (_, seed))| (at, opener, chooser(*seed))).collect();
        let (mut written, vocabulary) = (vec![Vec::new(); inputs.len()], self.tokenizer.pieces().len());
        while !live.is_empty() {
            let states =
                decoding.feed(&live.iter().map(|(sequence, token, _)| (*sequence, *token)).collect::<Vec<_>>())?;
            let logits = decoding.logits(&states)?;
            let width = logits.dim(1)?;
            ensure!(vocabulary <= width, "its tokenizer has more tokens than `vocab_size`");
            let drawn = ops::with_values(&logits, |logits| {
                pool::map(live.iter_mut().zip(logits.chunks(width)).collect(), |((_, token, chooser), row)| {
                    let plausible = chooser.plausible(&row[..vocabulary], LEAST_PLAUSIBLE)?;
                    chooser.choose(plausible, None).map(|(choice, _)| *token = choice.token)
                })
            });
            drawn?.into_iter().collect::<Result<()>>()?;
            live.retain(|&(sequence, token, _)| {
                written[sequence].extend((token != self.model.end_token).then_some(token));
                token != self.model.end_token
                    && written[sequence].len() + self.model.opening.len() < room(&inputs[sequence].0)
            });
        }
        Ok(written)
    }
}
