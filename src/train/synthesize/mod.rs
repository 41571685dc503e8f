//! Makes labelled hallucinations from true pairs: noise the target, rewrite it blind, and mark what changed.

mod align;
mod noise;
mod rewrite;

use anyhow::{Result, ensure};
pub use noise::{Noise, WordPool};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
pub use rewrite::Rewriter;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::rows::Row;
use crate::service::options::Strings;

/// Aligning takes memory in the square of this.
const MOST_WORDS: usize = 1000;

#[derive(Clone, Deserialize)]
pub struct Pair {
    #[serde(skip)]
    pub line: usize,
    source: Strings,
    question: Option<String>,
    pub target: String,
}

impl Pair {
    pub fn read(row: &Row) -> Result<Self> {
        let pair = Self { line: row.line, ..row.parse(&[])? };
        let words = pair.target.split_whitespace().count();
        ensure!(
            (1..=MOST_WORDS).contains(&words),
            "line {}: `target` has {words} words, not 1 to {MOST_WORDS}",
            row.line
        );
        let has_source = pair.source.clone().into_vec().iter().any(|passage| !passage.trim().is_empty());
        ensure!(has_source, "line {}: `source` is empty", row.line);
        Ok(pair)
    }

    /// From the content, so that how the file was saved changes nothing.
    fn digest(&self, salt: impl serde::Serialize) -> [u8; 32] {
        Sha256::digest(json!([self.source.clone().into_vec(), self.target, salt]).to_string()).into()
    }
}

pub struct Synthesizer {
    pub rewriter: Rewriter,
    pub noise: Noise,
    pub words: WordPool,
    pub seed: u64,
}

impl Synthesizer {
    /// A labelled row for each `(pair, copy)`. How the rows are batched changes none of them.
    pub fn rows(&self, copies: &[(Pair, usize)], report: impl FnMut(usize)) -> Result<Vec<Value>> {
        let noised = copies.iter().map(|(pair, copy)| {
            let mut rng = ChaCha8Rng::from_seed(pair.digest((self.seed, copy)));
            (self.noise.apply(&pair.target, &self.words, &mut rng), rng.random())
        });
        let noised: Vec<_> = noised.collect();
        let inputs = noised.iter().map(|(words, seed)| Ok((self.rewriter.encode(words)?, *seed)));
        let texts = self.rewriter.rewrite(&inputs.collect::<Result<Vec<_>>>()?, report)?;
        let rows = copies.iter().zip(&noised).zip(texts).map(|(((pair, copy), (words, _)), text)| {
            let mut passages = pair.source.clone().into_vec();
            let mut row = json!({
                "id": format!("{:08x}-{copy}", bytemuck::cast::<_, [u32; 8]>(pair.digest(()))[0]),
                "group": "synthetic",
                "source": if passages.len() == 1 { json!(passages.remove(0)) } else { json!(passages) },
                "target": pair.target,
                "noised": words.iter().map(|word| word.unwrap_or("<mask>")).collect::<Vec<_>>().join(" "),
                "text": text,
                "spans": align::changed_spans(&pair.target, &text),
            });
            pair.question.iter().for_each(|question| row["question"] = json!(question));
            row
        });
        Ok(rows.collect())
    }
}
