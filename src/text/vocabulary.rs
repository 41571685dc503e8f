//! Builds a `tokenizer.json` from a bare vocabulary, as GGUF files and SentencePiece models hold it.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use serde_json::{Map, Value, json};

const CONTRACTIONS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
const TEKKEN_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
);
const BLANKS: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Ordinary,
    Control,
    /// Found whole in a text, and never merged.
    Added,
    /// A byte or a filler, which no merge makes.
    Other,
}

impl Kind {
    /// From SentencePiece's number for it, which GGUF shares.
    pub fn of(number: i32) -> Self {
        match number {
            1 => Self::Ordinary,
            2 | 3 => Self::Control,
            4 => Self::Added,
            _ => Self::Other,
        }
    }
}

pub struct Vocabulary {
    pub pieces: Vec<(String, Kind)>,
    /// The token that goes before a raw prompt.
    pub opener: Option<usize>,
    pub unknown: Option<usize>,
}

impl Vocabulary {
    /// Byte-pair merges over bytes, after the splitting that llama.cpp knows by the name `splitter`.
    pub fn byte_level(&self, merges: &[String], splitter: &str) -> Result<Value> {
        let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits});
        let split = |words: &str, digits: &str, slash: &str| {
            let pattern = format!(r"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*|{BLANKS}");
            vec![
                json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
                bytes(false),
            ]
        };
        let (steps, takes_whole_words, normalizer) = match splitter {
            "gpt-2" => (vec![bytes(true)], false, None),
            "smollm" => (vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)], false, None),
            "llama-bpe" | "llama3" | "llama-v3" => (split(CONTRACTIONS, "{1,3}", ""), true, None),
            "qwen2" | "deepseek-r1-qwen" => (split(CONTRACTIONS, "", ""), false, Some(json!({"type": "NFC"}))),
            "tekken" => (split(TEKKEN_WORDS, "", "/"), true, None),
            _ => bail!(
                "the pre-tokenizer {splitter:?} is not implemented; gpt-2, smollm, llama-bpe, qwen2 and tekken are"
            ),
        };
        let mut tokenizer = self.tokenizer(json!({"merges": merges, "ignore_merges": takes_whole_words}));
        tokenizer["normalizer"] = json!(normalizer);
        tokenizer["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
        tokenizer["decoder"] = bytes(true);
        Ok(tokenizer)
    }

    /// SentencePiece's byte-pair model, in which the pair that makes the piece with the highest score merges first.
    pub fn sentence_piece(&self, scores: &[f32], adds_space: bool) -> Value {
        let ordinary = self.pieces.iter().zip(scores).enumerate().filter(|(_, ((_, kind), _))| *kind == Kind::Ordinary);
        let mut ordinary: Vec<_> =
            ordinary.map(|(id, ((spelling, _), score))| (spelling.as_str(), id, *score)).collect();
        ordinary.sort_by(|a, b| b.2.total_cmp(&a.2));
        let ids: HashMap<&str, usize> = ordinary.iter().map(|&(spelling, id, _)| (spelling, id)).collect();
        let cuts = ordinary
            .iter()
            .flat_map(|(spelling, ..)| spelling.char_indices().skip(1).map(|(at, _)| spelling.split_at(at)));
        let merges: Vec<_> = cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)).collect();

        let unknown = self.unknown.and_then(|id| Some(&self.pieces.get(id)?.0));
        let mut tokenizer =
            self.tokenizer(json!({"merges": merges, "unk_token": unknown, "fuse_unk": true, "byte_fallback": true}));
        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let (mut normalizers, mut decoders) = (
            vec![replace(" ", "▁")],
            vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})],
        );
        if adds_space {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        tokenizer["normalizer"] = json!({"type": "Sequence", "normalizers": normalizers});
        tokenizer["decoder"] = json!({"type": "Sequence", "decoders": decoders});
        tokenizer
    }

    fn tokenizer(&self, mut model: Value) -> Value {
        let pieces = || self.pieces.iter().enumerate();
        model["type"] = json!("BPE");
        model["vocab"] =
            pieces().map(|(id, (spelling, _))| (spelling.clone(), json!(id))).collect::<Map<_, _>>().into();
        let added = pieces().filter(|(_, (_, kind))| matches!(kind, Kind::Control | Kind::Added)).map(
            |(id, (spelling, kind))| {
                json!({
                    "id": id, "content": spelling, "special": *kind == Kind::Control,
                    "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
                })
            },
        );
        let framing = self.opener.and_then(|id| {
            let spelling = &self.pieces.get(id)?.0;
            let [opener, first, second] = [("SpecialToken", &spelling[..]), ("Sequence", "A"), ("Sequence", "B")]
                .map(|(kind, id)| json!({kind: {"id": id, "type_id": 0}}));
            Some(json!({
                "type": "TemplateProcessing", "single": [opener, first], "pair": [opener, first, opener, second],
                "special_tokens": {spelling: {"id": spelling, "ids": [id], "tokens": [spelling]}},
            }))
        });
        json!({"version": "1.0", "model": model, "added_tokens": added.collect::<Vec<_>>(), "post_processor": framing})
    }
}

/// The fields of a `tokenizer.model` that we read.
#[derive(Message)]
struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<PieceProto>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<TrainerProto>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<NormalizerProto>,
}

#[derive(Message)]
struct PieceProto {
    #[prost(string, tag = "1")]
    spelling: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    kind: Option<i32>,
}

#[derive(Message)]
struct TrainerProto {
    #[prost(int32, tag = "3")]
    algorithm: i32,
}

#[derive(Message)]
struct NormalizerProto {
    #[prost(bytes, tag = "2")]
    character_map: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    adds_space: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    merges_blanks: Option<bool>,
}

/// A SentencePiece model's vocabulary, its scores, and whether it puts a space before a text.
pub fn read_sentence_piece(file: &[u8]) -> Result<(Vocabulary, Vec<f32>, bool)> {
    const BYTE_PAIRS: i32 = 2;
    const UNKNOWN: i32 = 2;
    let model = ModelProto::decode(file).ok().context("it is not a SentencePiece model")?;
    let normalizer = model.normalizer.unwrap_or_default();
    let is_implemented = model.trainer.is_some_and(|trainer| trainer.algorithm == BYTE_PAIRS)
        && normalizer.character_map.is_empty()
        && !normalizer.merges_blanks();
    ensure!(is_implemented, "only byte-pair models that keep text as it is are implemented; add a tokenizer.json");
    let (scores, unknown) = (
        model.pieces.iter().map(|piece| piece.score).collect(),
        model.pieces.iter().position(|piece| piece.kind() == UNKNOWN),
    );
    let pieces = model
        .pieces
        .into_iter()
        .map(|piece| (piece.kind(), piece))
        .map(|(kind, piece)| (piece.spelling, Kind::of(kind)));
    Ok((Vocabulary { pieces: pieces.collect(), opener: None, unknown }, scores, normalizer.adds_space()))
}
