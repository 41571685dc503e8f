//! Streamed answers.

use serde_json::{Value, json};

use crate::support::*;

fn streamed(server: &Client, route: &str, request: &Value) -> Vec<Value> {
    server.post(route, &with(request, json!({"stream": true}))).chunks()
}

/// The chunks' entries for one choice.
pub fn of_choice(chunks: &[Value], index: usize) -> Vec<&Value> {
    chunks.iter().flat_map(|chunk| items(&chunk["choices"])).filter(|choice| choice["index"] == index).collect()
}

pub fn joined(choices: &[&Value], pointer: &str) -> String {
    choices.iter().filter_map(|choice| choice.pointer(pointer)?.as_str()).collect()
}

fn listed(choices: &[&Value], pointer: &str) -> Vec<Value> {
    choices.iter().filter_map(|choice| choice.pointer(pointer)).flat_map(items).cloned().collect()
}

#[test]
fn usage_comes_once_and_only_if_asked_for() {
    let server = Server::start(&LLAMA);
    let request = question(json!({"n": 2, "cache_salt": "a"}));
    let chunks = streamed(&server, CHAT, &with(&request, json!({"stream_options": {"include_usage": true}})));
    let (last, rest) = chunks.split_last().unwrap();
    assert_eq!(last["choices"], json!([]));
    assert_eq!(last["usage"], server.chat(&with(&request, json!({"cache_salt": "b"})))["usage"]);
    assert!(rest.iter().chain(&streamed(&server, CHAT, &request)).all(|chunk| !items(&chunk["choices"]).is_empty()));
}

#[test]
fn a_stream_adds_up_to_the_whole_answer_for_every_ending() {
    let server = Server::start(&LLAMA);
    let mut endings = std::collections::BTreeSet::new();
    for seed in 0..30 {
        let free = question(
            json!({"seed": seed, "n": 2, "temperature": 2, "contrast_alpha": 0, "max_tokens": 60, "logprobs": true}),
        );
        let stop: String = server.content(&free).chars().skip(20).take(seed % 6).collect();
        let request = with(&free, json!({"stop": stop}));
        let (whole, chunks) = (server.chat(&request), streamed(&server, CHAT, &request));
        for (index, expected) in items(&whole["choices"]).iter().enumerate() {
            let choices = of_choice(&chunks, index);
            let (last, rest) = choices.split_last().unwrap();
            assert_eq!(choices[0]["delta"]["role"], "assistant");
            assert!(rest.iter().all(|choice| choice["finish_reason"].is_null()));
            assert_eq!(last["finish_reason"], expected["finish_reason"]);
            assert_eq!(joined(&choices, "/delta/content"), expected["message"]["content"]);
            assert_eq!(&listed(&choices, "/logprobs/content"), items(&expected["logprobs"]["content"]));
            endings.insert(text(&last["finish_reason"]).to_owned());
        }
        if !stop.is_empty() {
            assert_eq!(whole["choices"][0]["message"]["content"], server.content(&free).split(&stop).next().unwrap());
        }
        assert!(
            chunks.iter().all(|chunk| chunk["contrast"].is_null() == chunk["choices"][0]["finish_reason"].is_null())
        );
        let changed: f64 = chunks.iter().filter_map(|chunk| chunk["contrast"]["changed_tokens"].as_f64()).sum();
        assert_eq!(changed, number(&whole["contrast"]["changed_tokens"]));
    }
    assert_eq!(Vec::from_iter(endings), ["length", "stop"]);
}

#[test]
fn a_split_character_is_sent_whole_and_its_bytes_are_raw() {
    for (model, end) in [("models/llama", "<|im_end|>"), ("models/mistral", "</s>")] {
        let rig = Rig::replying(model, &format!("a🦀𐍈{end}"));
        let chunks = streamed(&rig, CHAT, &question(json!({"logprobs": true})));
        let choices = of_choice(&chunks, 0);
        assert_eq!(joined(&choices, "/delta/content"), "a🦀𐍈");
        let tokens = listed(&choices, "/logprobs/content");
        let bytes: Vec<u8> = tokens.iter().flat_map(|token| items(&token["bytes"])).map(|b| number(b) as u8).collect();
        assert!(tokens.len() > 4 && bytes.ends_with("a🦀𐍈".as_bytes()));
    }
}

#[test]
fn no_part_of_a_stop_string_is_sent_even_in_logprobs() {
    let rig = Rig::replying("models/llama", "xQZ QZJ never<|im_end|>");
    let chunks = streamed(&rig, CHAT, &question(json!({"stop": ["QZJ"], "logprobs": true})));
    let choices = of_choice(&chunks, 0);
    assert_eq!(joined(&choices, "/delta/content"), "xQZ ");
    assert_eq!(
        listed(&choices, "/logprobs/content").iter().map(|token| text(&token["token"])).collect::<String>(),
        "xQZ "
    );
}

#[test]
fn a_long_echo_is_cut_into_small_events() {
    let server = Server::start(&LLAMA);
    let request = json!({"prompt": vec![70; 900], "echo": true, "logprobs": 20, "max_tokens": 4, "seed": 1});
    let (whole, chunks) = (server.post(COMPLETIONS, &request).json(), streamed(&server, COMPLETIONS, &request));
    assert!(whole.to_string().len() > 64 << 10);
    assert_eq!(joined(&of_choice(&chunks, 0), "/text"), whole["choices"][0]["text"]);
    assert_eq!(
        &listed(&of_choice(&chunks, 0), "/logprobs/token_logprobs"),
        items(&whole["choices"][0]["logprobs"]["token_logprobs"])
    );
}

#[test]
fn keep_alive_comments_come_only_if_set() {
    let (rig, gate) = Rig::gated(&["--stream-keep-alive", "1"]);
    let lines = std::io::BufRead::lines(std::io::BufReader::new(rig.open(&question(json!({"stream": true})))));
    assert!(lines.map(Result::unwrap).any(|line| line == ":"));
    gate.allow(usize::MAX);
}
