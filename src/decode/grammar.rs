//! Holds an answer to a JSON schema, through llguidance.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Map, Value, json};

use crate::text::tokenizer::Piece;

/// One form that an answer may take: a JSON value, perhaps with fixed text around it.
#[derive(Default)]
pub struct Form {
    /// A control token that opens it.
    pub control: Option<u32>,
    pub before: String,
    pub schema: Map<String, Value>,
    pub after: &'static str,
}

/// Compiles grammars for one vocabulary.
pub struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    pub fn new(pieces: &[Piece], end_tokens: &[u32]) -> Result<Self> {
        ensure!(!end_tokens.is_empty(), "the model has no end-of-text token");
        let word = |(id, piece): (u32, &Piece)| match piece.is_control || end_tokens.contains(&id) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], &*piece.bytes].concat(),
            false => piece.bytes.to_vec(),
        };
        let words: Vec<_> = (0..).zip(pieces).map(word).collect();
        let trie =
            TokTrie::from(&TokRxInfo::new(words.len() as u32, end_tokens[0]), &words).with_eos_tokens(end_tokens);
        let mut factory = ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))?;
        // Its messages quote the text so far, which must stay out of logs and errors.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// A grammar for an answer that takes one of `forms`. Fails unless every keyword of theirs can be enforced.
    pub fn compile(&self, forms: Vec<Form>) -> Result<Grammar> {
        let literal = |text: &str| if text.is_empty() { String::new() } else { json!(text).to_string() };
        let (mut alternatives, mut rules) = (Vec::new(), String::new());
        for (index, Form { control, before, mut schema, after }) in forms.into_iter().enumerate() {
            // Free whitespace lets a small model write blanks until it runs out of tokens.
            let layout = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
            schema.insert("x-guidance".into(), layout);
            let control = control.map(|token| format!("<[{token}]>")).unwrap_or_default();
            alternatives.push(format!("{control} {} value_{index} {}", literal(&before), literal(after)));
            rules += &format!("value_{index}: %json {}\n", Value::Object(schema));
        }
        let grammar = TopLevelGrammar::from_lark(format!("start: {}\n{rules}", alternatives.join(" | ")));
        let mut matcher = Matcher::new(Ok(self.0.create_parser(grammar)?));
        if let Some(warning) = matcher.grammar_warnings().first() {
            bail!("{warning}");
        }
        matcher.compute_mask()?;
        Ok(Grammar(matcher))
    }
}

/// A grammar, and how far an answer has come through it.
pub struct Grammar(Matcher);

impl Clone for Grammar {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl Grammar {
    /// For each token, 0 if it may come next, else minus infinity.
    pub(super) fn mask(&mut self, vocabulary: usize) -> Result<Vec<f32>> {
        let allowed = self.0.compute_mask_or_eos()?;
        ensure!(!allowed.is_zero(), "no token can continue the grammar");
        let mut mask = vec![f32::NEG_INFINITY; vocabulary];
        allowed.iter_set_entries(|token| mask[token] = 0.0);
        Ok(mask)
    }

    /// Advances by `token`, and returns whether nothing more can follow.
    pub(super) fn accept(&mut self, token: u32) -> Result<bool> {
        self.0.consume_token(token)?;
        Ok(self.0.is_stopped())
    }
}
