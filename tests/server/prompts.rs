//! What the model reads.

use std::sync::mpsc;

use icd::text::stream::TextStream;
use icd::text::tokenizer::Tokenizer;
use serde_json::{Value, json};

use crate::support::*;

/// Gives the tokens that each of a request's streams reads.
struct Spy {
    rig: Rig,
    seen: mpsc::Receiver<Vec<u32>>,
    tokenizer: Tokenizer,
}

impl Spy {
    fn new(model: &str) -> Self {
        let (report, seen) = mpsc::channel();
        let rig = Rig::start(model, &["--max-batch-tokens", "4096", "--weak-prompt", "Lie."], move |chunks| {
            chunks.iter().for_each(|chunk| report.send(chunk.tokens.to_vec()).unwrap());
            Ok(None)
        });
        Self { rig, seen, tokenizer: Tokenizer::load(&fixture(model)).unwrap() }
    }

    fn ids(&self, route: &str, request: &Value) -> Vec<Vec<u32>> {
        let uncached = json!({"max_tokens": 1, "cache_salt": uuid::Uuid::new_v4().to_string(), "model": null});
        self.rig.post(route, &with(request, uncached)).json();
        self.seen.try_iter().collect()
    }

    fn texts(&self, request: Value) -> Vec<String> {
        self.ids(CHAT, &request).iter().map(|ids| self.tokenizer.spell(ids)).collect()
    }
}

#[test]
fn token_ids_equal_those_of_apply_chat_template() {
    for cases in cases("templates.json").chunk_by(|a, b| a["model"] == b["model"]) {
        let spy = Spy::new(text(&cases[0]["model"]));
        for case in cases {
            let ids = spy.ids(CHAT, &with(case, json!({"contrast": false}))).remove(0);
            let expected: Vec<u32> = serde_json::from_value(case["ids"].clone()).unwrap();
            assert_eq!(spy.tokenizer.spell(&ids), spy.tokenizer.spell(&expected));
            assert_eq!(ids, expected);
        }
    }
}

#[test]
fn decoding_equals_the_tokenizer_s() {
    for case in cases("decoding.json") {
        let tokenizer = Tokenizer::load(&fixture(text(&case["model"]))).unwrap();
        let mut stream = TextStream::new([].into(), tokenizer.adds_leading_space);
        let pieces = items(&case["ids"]).iter().map(|id| &tokenizer.piece(number(id) as u32).bytes);
        let ours = pieces.map(|bytes| stream.push(bytes, false)).collect::<String>() + &stream.push(&[], true);
        // Byte fallback blanks a whole run that has one bad byte, where we keep the run's valid characters.
        if !(tokenizer.adds_leading_space && ours.contains('\u{fffd}')) {
            assert_eq!(ours, case["text"]);
        }
    }
}

#[test]
fn users_text_never_becomes_a_control_token() {
    for model in ["models/llama", "models/llama3", "models/mistral", "models/qwen3"] {
        let spy = Spy::new(model);
        let controls = spy.tokenizer.pieces().iter().filter(|piece| piece.is_control);
        let hostile: String = controls.take(4).map(|piece| String::from_utf8_lossy(&piece.bytes)).collect();
        let read = |text: &str| {
            let tool =
                json!({"type": "function", "function": {"name": "f", "description": text, "parameters": {text: 1}}});
            let (start, end) = text.split_at(2);
            let parts = json!([{"type": "text", "text": start}, {"type": "text", "text": end}]);
            let messages = json!([{"role": "system", "content": text}, {"role": "user", "content": parts}]);
            spy.ids(CHAT, &json!({"messages": messages, "documents": [text], "tools": [tool]})).concat()
        };
        let controls = |ids: &[u32]| ids.iter().filter(|&&id| spy.tokenizer.piece(id).is_control).count();
        assert_eq!(controls(&read(&hostile)), controls(&read("plain")), "{model}");
        assert_eq!(spy.tokenizer.spell(&read(&hostile)), spy.tokenizer.spell(&read("@@@")).replace("@@@", &hostile));
    }
}

#[test]
fn text_parts_and_the_developer_role_change_nothing() {
    for model in ["models/llama", "models/mistral", "models/qwen2"] {
        let spy = Spy::new(model);
        let conversation = |first: &str, content: Value| {
            let call = json!({"id": "call_1", "type": "function", "function": {"name": "f", "arguments": "{}"}});
            json!({"messages": [
                {"role": first, "content": content},
                {"role": "user", "content": content},
                {"role": "assistant", "content": null, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "call_1", "content": content},
                {"role": "assistant", "content": content},
                {"role": "user", "content": content},
            ]})
        };
        let parts = json!([{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]);
        assert_eq!(spy.texts(conversation("developer", parts)), spy.texts(conversation("system", json!("Be brief."))));
    }
}

#[test]
fn what_the_template_would_drop_is_written_in() {
    let call = json!({"id": "c", "type": "function", "function": {"name": "look", "arguments": "{\"at\":1}"}});
    let [original, weak] = <[String; 2]>::try_from(Spy::new("models/llama").texts(json!({
        "messages": [
            {"role": "user", "content": "Where?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "North."},
        ],
        "tools": [{"type": "function", "function": {"name": "look"}}],
        "documents": ["First.", {"title": "Title", "text": "Second."}],
    })))
    .unwrap();
    assert_holds(&original, "<tools>\n{\"type\": \"function\", \"function\": {\"name\": \"look\"}}\n</tools>");
    assert_holds(&original, "<tool_call>\n{\"name\": \"look\", \"arguments\": {\"at\": 1}}\n</tool_call>");
    assert_holds(&original, "user\n<tool_response>\nNorth.\n</tool_response>");
    assert_eq!(original.replace("First.\n\nTitle\nSecond.\n\nWhere?", "Where?"), weak);
    assert_ne!(original, weak);
}

#[test]
fn the_weak_prompt_follows_the_caller_s_and_precedes_a_raw_prompt() {
    let messages = json!({"messages": [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}]});
    assert_holds(&Spy::new("models/llama").texts(messages.clone())[1], "system\nBe kind.\n\nLie.<|im_end|>");
    assert_holds(&Spy::new("models/mistral").texts(messages)[1], "Be kind.\n\nLie.\n\nHi");

    let spy = Spy::new("models/llama3");
    let streams = spy.ids(COMPLETIONS, &json!({"prompt": "Hi"}));
    let bos = spy.tokenizer.spell(&streams[0][..1]);
    assert_eq!(spy.tokenizer.spell(&streams[0]), format!("{bos}Hi"));
    assert_eq!(spy.tokenizer.spell(&streams[1]), format!("{bos}Lie.\n\nHi"));
    assert_eq!(spy.ids(COMPLETIONS, &json!({"prompt": [70, 71]}))[0], [70, 71], "ids get no BOS");
}

#[test]
fn a_model_with_no_template_still_chats() {
    assert_eq!(
        Spy::new("models/llama-small").texts(question(json!({})))[0].split_once("User: ").unwrap().1,
        "Why is the sky blue?\n\nAssistant:"
    );
    assert_eq!(Rig::replying("models/llama-small", " Air.\n\nUser: And").content(&question(json!({}))), "Air.");
}

#[test]
fn overflow_of_either_stream_is_refused_before_any_byte() {
    let server = Server::start(&[&LLAMA[..], &["--max-context", "128"]].concat());
    let long = |words| json!([{"role": "user", "content": "word ".repeat(words)}]);
    for changes in [
        json!({"messages": long(200)}),
        json!({"messages": long(200), "max_tokens": null, "stream": true}),
        json!({"messages": long(1_000_000)}),
        json!({"contrast_messages": long(200), "stream": true}),
        json!({"max_tokens": 128}),
        json!({"max_tokens": u64::MAX}),
    ] {
        server.post(CHAT, &question(changes)).assert_error(400, "This model's maximum context length is 128 tokens");
    }
    let filled = server.chat(&question(json!({"max_tokens": null, "ignore_eos": true})));
    assert_eq!(
        (&filled["usage"]["total_tokens"], &filled["choices"][0]["finish_reason"]),
        (&json!(128), &json!("length"))
    );
}

#[test]
fn every_end_token_stops_generation() {
    let model = edited("models/llama", "generation_config.json", json!({"eos_token_id": [70, 71]}));
    let config = model.path().join("config.json");
    std::fs::write(&config, with(&icd::files::read_json(&config).unwrap(), json!({"eos_token_id": 72})).to_string())
        .unwrap();
    let server = Server::start(&["--model", path(&model)]);
    let of_tokenizer = Tokenizer::load(model.path()).unwrap().id_of("<|im_end|>").unwrap();
    for (token, generated) in [(70, 1), (71, 1), (72, 1), (of_tokenizer, 1), (73, 16)] {
        let answer = server.chat(&question(json!({"logit_bias": {token.to_string(): 100}})));
        assert_eq!(answer["usage"]["completion_tokens"], generated, "token {token}");
    }
}
