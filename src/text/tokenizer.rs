//! A model's tokenizer, with the bytes of each token and a way to keep users' text from becoming control tokens.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use aho_corasick::AhoCorasick;
use anyhow::{Context, Result, anyhow, bail};
use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Token};

use crate::files::Papers;

/// Written into a control token's spelling so that it is not recognised, and removed before the text is split.
/// Unicode reserves this noncharacter for such internal use.
const BREAK: char = '\u{FDD0}';

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pieces: Vec<Piece>,
    control_spellings: AhoCorasick,
    longest_piece: usize,
    /// Whether encoding puts a space before a text, which decoding takes off again.
    pub adds_leading_space: bool,
}

#[derive(Clone, Default)]
pub struct Piece {
    pub bytes: Box<[u8]>,
    pub is_control: bool,
}

impl Tokenizer {
    pub fn load(folder: &Path) -> Result<Self> {
        Self::read(&Papers::of(folder))
    }

    pub fn read(papers: &Papers) -> Result<Self> {
        let mut inner = tokenizers::Tokenizer::from_bytes(papers.text("tokenizer.json")?)
            .map_err(|error| anyhow!("cannot parse tokenizer.json: {error}"))?;
        inner.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        let decoder = serde_json::to_string(&inner.get_decoder())?;
        let byte_level = decoder.contains("ByteLevel").then(byte_level_alphabet);

        let (vocabulary, added) = (inner.get_vocab(true), inner.get_added_tokens_decoder());
        let size = vocabulary.values().max().context("the tokenizer has no tokens")? + 1;
        let mut pieces = vec![Piece::default(); size as usize];
        for (spelling, id) in vocabulary {
            let bytes = match (added.contains_key(&id), &byte_level) {
                (true, _) => spelling.into_bytes(),
                (false, Some(alphabet)) => spelling.chars().filter_map(|c| alphabet.get(&c).copied()).collect(),
                (false, None) => sentence_piece_bytes(&spelling),
            };
            pieces[id as usize] = Piece { bytes: bytes.into(), is_control: added.get(&id).is_some_and(|t| t.special) };
        }
        Ok(Self {
            control_spellings: AhoCorasick::new(pieces.iter().filter(|p| p.is_control).map(|piece| &piece.bytes))?,
            longest_piece: pieces.iter().map(|piece| piece.bytes.len()).max().unwrap_or(1),
            adds_leading_space: byte_level.is_none() && (decoder.contains("Strip") || decoder.contains("Metaspace")),
            inner,
            pieces,
        })
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    pub fn piece(&self, token: u32) -> &Piece {
        &self.pieces[token as usize]
    }

    pub fn id_of(&self, spelling: &str) -> Option<u32> {
        self.inner.token_to_id(spelling)
    }

    /// The text of `tokens`, with control tokens spelt out.
    pub fn spell(&self, tokens: &[u32]) -> String {
        let pieces = tokens.iter().filter_map(|&token| self.pieces.get(token as usize));
        let bytes: Vec<u8> = pieces.flat_map(|piece| &piece.bytes).copied().collect();
        let bytes = bytes.strip_prefix(b" ").filter(|_| self.adds_leading_space).unwrap_or(&bytes);
        String::from_utf8_lossy(bytes).into_owned()
    }

    /// A lower bound on a text's tokens, for refusing a huge one without reading it.
    pub fn fewest_tokens(&self, text: &str) -> usize {
        text.len() / self.longest_piece
    }

    /// Makes `text` safe to put in a prompt: [`Self::encode`] will read all of it as ordinary text.
    pub fn escape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let mut starts: Vec<_> =
            self.control_spellings.find_overlapping_iter(text).map(|found| found.start()).collect();
        if starts.is_empty() {
            return text.into();
        }
        starts.sort_unstable();
        let broken = |(at, c)| [Some(c), starts.binary_search(&at).ok().map(|_| BREAK)];
        text.char_indices().flat_map(broken).flatten().collect()
    }

    /// The tokens of a rendered prompt. No token is added.
    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        Ok(self.encoding(prompt)?.get_ids().to_vec())
    }

    /// The tokens of a raw prompt, with those that the tokenizer adds, such as a BOS.
    pub fn encode_raw(&self, prompt: &str) -> Result<Vec<u32>> {
        Ok(self.add_framing(self.encoding(prompt)?, None)?.get_ids().to_vec())
    }

    /// The tokens of a user's text, none of them a control token, with byte offsets into `text`.
    pub fn encode_text(&self, text: &str) -> Result<(Vec<u32>, Vec<Range<usize>>)> {
        let escaped = self.escape(text);
        let encoding = self.encoding(&escaped)?;
        let mut original = text.chars().peekable();
        let inserted = escaped.char_indices().filter(|(_, c)| original.next_if_eq(c).is_none());
        let inserted: Vec<usize> = inserted.map(|(at, _)| at).collect();
        let restore = |at: usize| at - inserted.partition_point(|&place| place < at) * BREAK.len_utf8();
        let offsets = encoding.get_offsets().iter().map(|&(start, end)| restore(start)..restore(end));
        Ok((encoding.get_ids().to_vec(), offsets.collect()))
    }

    /// Two sequences with the control tokens that go around a pair, and where the second starts.
    pub fn frame_pair(&self, first: &[u32], second: &[u32]) -> Result<(Vec<u32>, usize)> {
        const STAND_INS: [u32; 2] = [u32::MAX - 1, u32::MAX];
        let [one, two] = STAND_INS.map(|id| Encoding::from_tokens(vec![Token::new(id, "x".into(), (0, 1))], 0));
        let (mut ids, mut start) = (Vec::new(), 0);
        for &id in self.add_framing(one, Some(two))?.get_ids() {
            if id == STAND_INS[1] {
                start = ids.len();
            }
            ids.extend(
                STAND_INS.iter().position(|&stand_in| stand_in == id).map_or(&[id][..], |which| [first, second][which]),
            );
        }
        Ok((ids, start))
    }

    /// One sequence, with the control tokens that go around it.
    pub fn frame(&self, tokens: &[u32]) -> Result<Vec<u32>> {
        let tokens = tokens.iter().map(|&id| Token::new(id, String::new(), (0, 0))).collect();
        Ok(self.add_framing(Encoding::from_tokens(tokens, 0), None)?.get_ids().to_vec())
    }

    /// The token that stands for hidden text in a masked language model.
    pub fn mask_token(&self) -> Result<u32> {
        self.id_of("<mask>").or(self.id_of("[MASK]")).context("its tokenizer has no mask token")
    }

    fn add_framing(&self, first: Encoding, second: Option<Encoding>) -> Result<Encoding> {
        self.inner.post_process(first, second, true).map_err(anyhow::Error::from_boxed)
    }

    fn encoding(&self, text: &str) -> Result<Encoding> {
        let encode = || {
            let mut splits = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
            if text.contains(BREAK) {
                splits.normalize(|split| {
                    split.filter(|c| c != BREAK);
                    Ok(())
                })?;
            }
            self.inner.get_pre_tokenizer().map(|splitter| splitter.pre_tokenize(&mut splits)).transpose()?;
            splits.tokenize(|word| self.tokenize_word(word.get()))?;
            splits.into_encoding(None, 0, OffsetType::Byte)
        };
        encode().map_err(anyhow::Error::from_boxed)
    }

    /// A Unigram vocabulary holds its control tokens as ordinary pieces too. A word that spells one is cut finer.
    fn tokenize_word(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let tokens = self.inner.get_model().tokenize(word)?;
        if !tokens.iter().any(|token| self.piece(token.id).is_control) || !self.control_spellings.is_match(word) {
            return Ok(tokens);
        }
        let mut finer = Vec::new();
        for (at, character) in word.char_indices() {
            let offsets = (at, at + character.len_utf8());
            finer.extend(
                self.inner
                    .get_model()
                    .tokenize(&word[offsets.0..offsets.1])?
                    .into_iter()
                    .map(|token| Token { offsets, ..token }),
            );
        }
        Ok(finer)
    }

    /// Fails, naming a token, unless `weak` gives each of our tokens the same id.
    pub fn require_same_ids(&self, weak: &Self) -> Result<()> {
        let differs = |id: &usize| weak.pieces.get(*id).is_none_or(|piece| piece.bytes != self.pieces[*id].bytes);
        if let Some(id) = (0..self.pieces.len()).find(differs) {
            let spell = |side: &Self| side.inner.id_to_token(id as u32).map_or("absent".into(), |t| format!("{t:?}"));
            bail!("the tokenizers disagree: token {id} is {} in the original and {} here", spell(self), spell(weak));
        }
        Ok(())
    }
}

/// Byte-level BPE spells printable bytes as themselves, and numbers the others from U+0100.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) = (0..=255).partition(|b| matches!(b, 33..=126 | 161..=172 | 174..));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}

fn sentence_piece_bytes(spelling: &str) -> Vec<u8> {
    let hex = spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
        Some(byte) => vec![byte],
        None => spelling.replace('▁', " ").into_bytes(),
    }
}
