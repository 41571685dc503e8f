//! Labelled rows, as the inputs and targets of the detector's two losses.

use std::ops::Range;

use anyhow::{Result, ensure};
use rand::Rng;
use serde::{Deserialize, Serialize};

use crate::detect::classifier::plain_prompt;
use crate::detect::{blank_separated, in_code_points, touches};
use crate::service::labelled::LabelledRow;
use crate::service::options::Strings;
use crate::text::tokenizer::Tokenizer;

/// A row in tokens.
#[derive(Serialize, Deserialize)]
pub struct Example {
    source: Vec<u32>,
    /// Empty unless the row is synthetic.
    target: Vec<u32>,
    text: Vec<u32>,
    /// Each token of the text, in code points, and whether it is hallucinated.
    pub tokens: Vec<(Range<usize>, bool)>,
    pub words: Vec<(Range<usize>, bool)>,
    /// Whether the source and the text do not fit together.
    pub is_cut: bool,
}

/// A sequence, and the class to learn at some of its positions, in rising order.
#[derive(Deserialize)]
pub struct Input {
    pub ids: Vec<u32>,
    pub labels: Vec<(usize, u32)>,
}

pub struct Layout<'a> {
    pub tokenizer: &'a Tokenizer,
    pub max_tokens: usize,
    /// The class that means hallucinated.
    pub bad: u32,
    /// The share of the true target's tokens that the classifier does not see.
    pub target_dropout: f64,
    /// The share of them that the masked language model fills in.
    pub mlm_mask: f64,
}

impl Layout<'_> {
    pub fn example(&self, row: &LabelledRow) -> Result<Example> {
        let passages = row.source.clone().map(Strings::into_vec).unwrap_or_default();
        ensure!(passages.iter().any(|passage| !passage.trim().is_empty()), "the row has no `source`");
        let encode = |text: &str| {
            let (mut ids, offsets) = self.tokenizer.encode_text(text)?;
            ids.truncate(self.max_tokens);
            anyhow::Ok((ids, offsets))
        };
        let (source, (mut text, offsets)) =
            (encode(&plain_prompt(&passages, row.question.as_deref()))?.0, encode(&row.text)?);
        let is_cut = source.len() + offsets.len() > self.room()?;
        // As when serving, a long text has at least half the room.
        text.truncate((self.room()? / 2).max(self.room()?.saturating_sub(source.len())));
        let label = |range: Range<usize>| (range.clone(), touches(&row.spans, &range));
        let tokens: Vec<_> = in_code_points(&row.text, &offsets[..text.len()]).into_iter().map(label).collect();
        let read = tokens.last().map_or(0, |(range, _)| range.end);
        let words = blank_separated(&row.text).into_iter().filter(|word| word.start < read).map(label).collect();
        Ok(Example { source, target: encode(row.true_target().unwrap_or_default())?.0, text, tokens, words, is_cut })
    }

    /// The tokens left once a pair is framed.
    fn room(&self) -> Result<usize> {
        Ok(self.max_tokens.saturating_sub(self.tokenizer.frame_pair(&[], &[])?.0.len()))
    }

    /// The source, what is left of the true target, and the text. With no `rng` there is no target, as when serving.
    pub fn labelled(&self, example: &Example, rng: Option<&mut dyn rand::RngCore>) -> Result<Input> {
        let mut hint = Vec::new();
        if let Some(rng) = rng {
            hint.extend(example.target.iter().filter(|_| !rng.random_bool(self.target_dropout)));
        }
        let room = self.room()? - example.text.len();
        if !hint.is_empty() {
            // The token that closes a sequence sets it apart from the source.
            hint.splice(..0, self.tokenizer.frame(&[])?.pop());
            hint.truncate(room / 2);
        }
        let source = &example.source[..example.source.len().min(room - hint.len())];
        let (ids, start) = self.tokenizer.frame_pair(&[source, &hint].concat(), &example.text)?;
        let classes = example.tokens.iter().map(|(_, is_bad)| if *is_bad { self.bad } else { 1 - self.bad });
        Ok(Input { ids, labels: (start..).zip(classes).collect() })
    }

    /// The source, and the true target with some tokens to fill in.
    pub fn masked(&self, example: &Example, rng: &mut impl Rng) -> Result<Input> {
        let target = &example.target[..example.target.len().min(self.room()? / 2)];
        let source = &example.source[..example.source.len().min(self.room()? - target.len())];
        let (mut ids, start) = self.tokenizer.frame_pair(source, target)?;
        let mask = self.tokenizer.mask_token()?;
        let hidden = (start..start + target.len()).filter(|_| rng.random_bool(self.mlm_mask));
        let labels = hidden.map(|at| (at, std::mem::replace(&mut ids[at], mask))).collect();
        Ok(Input { ids, labels })
    }
}

impl Example {
    pub fn has_target(&self) -> bool {
        !self.target.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rand::SeedableRng;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(64))]

        #[test]
        fn inputs_fit_and_their_labels_sit_on_the_right_tokens(
            (source, target, text) in (1..60usize, 1..60usize, 1..60usize),
            (max_tokens, is_synthetic) in (16..200usize, any::<bool>()),
        ) {
            let tokenizer = &Tokenizer::load(&crate::fixture("encoders/xlm-roberta")).unwrap();
            let layout = Layout { tokenizer, max_tokens, bad: 1, target_dropout: 0.3, mlm_mask: 0.3 };
            let row = json!({
                "source": "one ".repeat(source), "target": "the ".repeat(target), "noised": is_synthetic.then_some(""),
                "text": format!("é {}", "sea ".repeat(text)), "spans": [{"start": 2, "end": 5}],
            });
            let example = layout.example(&serde_json::from_value(row).unwrap()).unwrap();
            prop_assert_eq!(example.has_target(), is_synthetic);
            let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
            let (labelled, masked) = (layout.labelled(&example, Some(&mut rng)).unwrap(), layout.masked(&example, &mut rng).unwrap());
            prop_assert!(labelled.ids.len() <= max_tokens && masked.ids.len() <= max_tokens);
            let bad: Vec<_> = labelled.labels.iter().filter(|(_, class)| *class == 1).map(|(at, _)| labelled.ids[*at]).collect();
            let spelt = tokenizer.spell(&bad);
            prop_assert!(!spelt.trim().is_empty() && "sea".starts_with(spelt.trim()), "{spelt:?}");
            let mask = tokenizer.mask_token().unwrap();
            prop_assert!(masked.labels.iter().all(|(at, id)| masked.ids[*at] == mask && example.target.contains(id)));
        }
    }
}
