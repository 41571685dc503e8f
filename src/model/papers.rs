//! A model's small files, with those that an older or a packed checkpoint lacks made from what it has.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::gguf::{Gguf, is_gguf};
use super::hub::{SENTENCE_PIECE, TOKENIZER};
use crate::files::Papers;
use crate::kernels::map_file;
use crate::text::vocabulary::{Kind, read_sentence_piece};

/// `path` is a folder or a GGUF file.
pub fn read(path: &Path) -> Result<Papers> {
    if is_gguf(path) && path.is_file() {
        return Gguf::parse(&map_file(&std::fs::File::open(path)?)?)?.papers();
    }
    let mut papers = Papers::of(path);
    if papers.has(TOKENIZER) {
        return Ok(papers);
    }
    let (mut vocabulary, scores, adds_space) =
        read_sentence_piece(&std::fs::read(path.join(SENTENCE_PIECE))?).context(SENTENCE_PIECE)?;
    let [config, generation, mut settings]: [Value; 3] = [
        papers.optional_json("config.json")?,
        papers.optional_json("generation_config.json")?,
        papers.optional_json("tokenizer_config.json")?,
    ];
    let mut added: BTreeMap<usize, String> = BTreeMap::new();
    added.extend(
        papers.optional_json::<HashMap<String, usize>>("added_tokens.json")?.into_iter().map(|(text, id)| (id, text)),
    );
    let listed = settings["added_tokens_decoder"].as_object().into_iter().flatten();
    added.extend(listed.filter_map(|(id, token)| Some((id.parse().ok()?, token["content"].as_str()?.into()))));
    for (id, spelling) in added.split_off(&vocabulary.pieces.len()) {
        ensure!(id == vocabulary.pieces.len(), "the ids of its added tokens have a gap before {id}");
        vocabulary.pieces.push((spelling, Kind::Control));
    }
    let id = |json: &Value, name: &str| json[name].as_u64().map(|id| id as usize);
    vocabulary.opener = id(&config, "bos_token_id").filter(|_| settings["add_bos_token"] != false);
    // Baichuan has no template. Its chats are turns that each open with a token, which users must not be able to spell.
    let mut marker = |name: &str| {
        let (spelling, kind) = vocabulary.pieces.get_mut(id(&generation, name)?)?;
        *kind = Kind::Control;
        Some(spelling.clone())
    };
    if let Some((user, assistant)) = marker("user_token_id").zip(marker("assistant_token_id")) {
        (settings["user_token"], settings["assistant_token"]) = (json!(user), json!(assistant));
        settings["chat_template"] = json!(
            "{% for message in messages %}{% if message.role == 'user' %}{{ user_token }}\
             {% elif message.role == 'assistant' %}{{ assistant_token }}\
             {% elif message.role != 'system' %}{{ raise_exception('unknown role') }}{% endif %}\
             {{ message.content }}{% endfor %}{{ assistant_token }}"
        );
        papers = papers.with("tokenizer_config.json", settings);
    }
    Ok(papers.with(TOKENIZER, vocabulary.sentence_piece(&scores, adds_space)))
}
