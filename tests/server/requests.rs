//! Request fields, and the shapes of answers.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn null_is_absent_and_unknown_fields_are_ignored() {
    let server = Server::start(&LLAMA);
    let fields = "model stream stream_options n temperature top_p top_k min_p stop logit_bias logprobs top_logprobs \
        presence_penalty frequency_penalty repetition_penalty max_completion_tokens response_format tools tool_choice \
        parallel_tool_calls contrast contrast_alpha contrast_beta contrast_messages documents detect cache_salt functions";
    let nulls: Value = fields.split_whitespace().map(|field| (field, Value::Null)).collect();
    let expected = server.content(&question(json!({})));
    assert_eq!(server.content(&question(nulls)), expected);
    assert_eq!(server.content(&question(json!({"user": "u", "store": true, "new_field": [1]}))), expected);

    let reply = server.chat(&question(json!({})))["choices"][0]["message"].clone();
    server.chat(&question(
        json!({"messages": [{"role": "user", "content": "a", "name": null}, reply, {"role": "user", "content": "b"}]}),
    ));
}

#[test]
fn a_bad_value_is_a_400_that_names_its_field() {
    let server = Server::start(&LLAMA);
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    for (field, value) in [
        ("contrast_alhpa", json!(0.1)),
        ("contrastBeta", json!(1)),
        ("contrast_alpha", json!(1.01)),
        ("contrast_beta", json!(0)),
        ("contrast_messages", json!([])),
        ("messages", json!([])),
        ("messages", json!(null)),
        ("messages", image),
        ("messages", json!([{"role": "wizard", "content": "a"}])),
        ("temperature", json!(2.1)),
        ("temperature", json!("hot")),
        ("top_p", json!(-0.1)),
        ("top_k", json!(-2)),
        ("n", json!(0)),
        ("n", json!(129)),
        ("max_tokens", json!(0)),
        ("max_tokens", json!(-1)),
        ("stop", json!(vec!["a"; 65])),
        ("stop", json!("a".repeat(1025))),
        ("logit_bias", json!({"99999": 1})),
        ("logit_bias", json!({"1": 101})),
        ("frequency_penalty", json!(3)),
        ("repetition_penalty", json!(0)),
        ("top_logprobs", json!(21)),
        ("tool_choice", json!("required")),
        ("functions", json!([{"name": "f"}])),
    ] {
        server.post(CHAT, &question(json!({field: value}))).assert_error(400, &format!("`{field}"));
    }
}

#[test]
fn the_ends_of_each_range_are_accepted() {
    let server = Server::start(&LLAMA);
    let greedy = server.content(&question(json!({"temperature": 0})));
    for changes in [
        json!({"temperature": 0, "seed": -5}),
        json!({"temperature": 0, "seed": u64::MAX, "stop": [], "top_k": -1}),
        json!({"temperature": 2, "top_p": 0}),
        json!({"top_k": 1, "top_p": 1, "stop": ""}),
        json!({"min_p": 1}),
    ] {
        assert_eq!(server.content(&question(changes)), greedy);
    }
    let plain = server.content(&question(json!({"temperature": 0, "contrast": false})));
    assert_ne!(plain, greedy);
    assert_eq!(server.content(&question(json!({"contrast_alpha": 1, "contrast_beta": 100}))), plain);
}

#[test]
fn max_completion_tokens_wins() {
    let server = Server::start(&LLAMA);
    for (changes, expected) in
        [(json!({"max_tokens": 3}), 3), (json!({"max_tokens": 3, "max_completion_tokens": 5}), 5)]
    {
        assert_eq!(server.chat(&question(changes))["usage"]["completion_tokens"], expected);
    }
}

#[test]
fn sampling_defaults_come_from_the_generation_config() {
    let model = edited("models/llama", "generation_config.json", json!({"top_k": 1}));
    let server = Server::start(&["--model", path(&model)]);
    let texts = |top_k| {
        (0..6).map(|seed| server.content(&question(json!({"seed": seed, "top_k": top_k})))).collect::<BTreeSet<_>>()
    };
    assert_eq!(texts(json!(null)).len(), 1);
    assert!(texts(json!(0)).len() > 1);
}

#[test]
fn penalties_shift_logits_as_defined() {
    let server = Server::start(&LLAMA);
    let odds_of_repeating = |penalties: Value| {
        let bias = json!({"70": 100, "71": 85});
        let request = json!({"prompt": [72], "max_tokens": 3, "temperature": 0, "contrast": false, "logit_bias": bias, "logprobs": 2});
        let logprobs = server.post(COMPLETIONS, &with(&request, penalties)).json()["choices"][0]["logprobs"].clone();
        assert_eq!(logprobs["tokens"][0], logprobs["tokens"][2]);
        let top: Vec<f64> = logprobs["top_logprobs"][2].as_object().unwrap().values().map(number).collect();
        top[0] - top[1]
    };
    let free = odds_of_repeating(json!({}));
    assert!((free - odds_of_repeating(json!({"presence_penalty": 0.5})) - 0.5).abs() < 1e-3);
    assert!((free - odds_of_repeating(json!({"frequency_penalty": 0.5})) - 1.0).abs() < 1e-3);
    assert!(odds_of_repeating(json!({"repetition_penalty": 1.2})) < free);
}

#[test]
fn a_seed_gives_one_text_alone_under_load_and_cached() {
    let server = Server::start(&LLAMA);
    let request = |seed| question(json!({"seed": seed, "max_tokens": 40, "contrast_alpha": 0.001}));
    let alone: Vec<_> =
        (0..12).map(|seed| server.content(&with(&request(seed), json!({"cache_salt": seed.to_string()})))).collect();
    assert!(alone.iter().collect::<BTreeSet<_>>().len() > 6);
    std::thread::scope(|scope| {
        for (seed, expected) in alone.iter().enumerate() {
            let (server, request) = (&server, request(seed));
            scope.spawn(move || assert_eq!(&server.content(&request), expected));
        }
    });
}

#[test]
fn n_choices_draw_apart_from_one_prefill() {
    let server = Server::start(&LLAMA);
    let answer = server.chat(&question(json!({"n": 5, "contrast_alpha": 0.001, "ignore_eos": true})));
    let choices = items(&answer["choices"]);
    assert_eq!(choices.iter().map(|choice| number(&choice["index"])).collect::<Vec<_>>(), [0.0, 1.0, 2.0, 3.0, 4.0]);
    assert_eq!(choices.iter().map(|choice| text(&choice["message"]["content"])).collect::<BTreeSet<_>>().len(), 5);
    assert_eq!(answer["usage"]["completion_tokens"], 5 * 16);
    let whole_blocks = (number(&answer["usage"]["prompt_tokens"]) - 1.0).div_euclid(16.0) * 16.0;
    assert!(whole_blocks > 0.0);
    assert_eq!(server.metric("icd_prefix_cache_hit_tokens_total"), 4.0 * whole_blocks);
}

#[test]
fn logprobs_stay_finite_when_one_token_is_plausible() {
    let answer =
        Server::start(&LLAMA).chat(&question(json!({"contrast_alpha": 1, "logprobs": true, "top_logprobs": 20})));
    for token in items(&answer["choices"][0]["logprobs"]["content"]) {
        let top: Vec<f64> = items(&token["top_logprobs"]).iter().map(|entry| number(&entry["logprob"])).collect();
        assert_eq!(top, [&[0.0][..], &[-9999.0; 19]].concat());
        assert!(number(&token["original_logprob"]) < 0.0 && number(&token["weak_logprob"]) < 0.0);
    }
}

#[test]
fn completions_take_strings_ids_and_batches() {
    let server = Server::start(&LLAMA);
    let texts = |prompt: Value| {
        let answer = server.post(COMPLETIONS, &json!({"prompt": prompt, "temperature": 0})).json();
        items(&answer["choices"]).iter().map(|choice| text(&choice["text"]).to_owned()).collect::<Vec<_>>()
    };
    let tokenizer = icd::text::tokenizer::Tokenizer::load(&fixture("models/llama")).unwrap();
    let [sky, sea] = ["The sky", "A sea"].map(|text| tokenizer.encode(text).unwrap());
    let both = [texts(json!("The sky")), texts(json!(sea))].concat();
    assert_ne!(both[0], both[1]);
    assert_eq!(texts(json!(["The sky", "A sea"])), both);
    assert_eq!(texts(json!([sky, sea])), both);
    for prompt in [json!(""), json!([]), json!([99999]), json!([-1])] {
        server.post(COMPLETIONS, &json!({"prompt": prompt})).assert_error(400, "`prompt`");
    }
}

#[test]
fn an_echo_scores_what_generation_scored() {
    let server = Server::start(&["--model", "models/llama3"]);
    let request = json!({"prompt": [70, 80], "logprobs": 1, "contrast_alpha": 0, "logit_bias": {}, "temperature": 0, "max_tokens": 1});
    let generated = server.post(COMPLETIONS, &request).json()["choices"][0]["logprobs"].clone();
    let tokenizer = icd::text::tokenizer::Tokenizer::load(&fixture("models/llama3")).unwrap();
    let id =
        tokenizer.pieces().iter().position(|piece| *piece.bytes == *text(&generated["tokens"][0]).as_bytes()).unwrap();

    let end = tokenizer.id_of("<|eot_id|>").unwrap().to_string();
    let echo = json!({"prompt": [70, 80, id], "echo": true, "contrast_alpha": 0.9, "logit_bias": {end: 100}});
    let echoed = server.post(COMPLETIONS, &with(&request, echo)).json()["choices"][0].clone();
    let logprobs = items(&echoed["logprobs"]["token_logprobs"]);
    assert_eq!((logprobs.len(), &logprobs[0], &echoed["finish_reason"]), (4, &Value::Null, &json!("stop")));
    assert!((number(&logprobs[2]) - number(&generated["token_logprobs"][0])).abs() < 1e-4);
    assert_eq!(echoed["logprobs"]["top_logprobs"][2][text(&generated["tokens"][0])], logprobs[2]);
    assert_eq!(echoed["logprobs"]["text_offset"][3], text(&echoed["text"]).chars().count());
}

#[test]
fn bodies_have_every_key_that_openai_requires() {
    let server = Server::start(&LLAMA);
    let (plain, scored) = (server.chat(&question(json!({}))), server.chat(&question(json!({"logprobs": true}))));
    for key in
        ["id", "object", "created", "model", "usage/total_tokens", "choices/0/logprobs", "choices/0/message/refusal"]
    {
        assert!(plain.pointer(&format!("/{key}")).is_some(), "{key}");
    }
    for key in ["refusal", "content/0/bytes", "content/0/top_logprobs"] {
        assert!(scored.pointer(&format!("/choices/0/logprobs/{key}")).is_some(), "{key}");
    }
    server.get("/v1/nothing").assert_error(404, "no such route");
    server.send("OPTIONS", "/v1/nothing", &[], "").assert_error(404, "no such route");
    server
        .post(CHAT, &question(json!({"n": 128, "max_tokens": 900, "logprobs": true, "top_logprobs": 20})))
        .assert_error(400, "the limit is");
    server.get(CHAT).assert_error(405, "GET");
    for body in ["{\"messages\": [", "", "[]", &"[".repeat(100_000)] {
        server.send("POST", CHAT, &[], body).assert_error(400, "not a JSON object");
    }
}

#[test]
fn models_have_names_aliases_and_a_plain_twin() {
    let server = Server::start(&[&LLAMA[..], &["--served-model-name", "gpt-4o"]].concat());
    let listed = server.get("/v1/models").json();
    let names: Vec<_> = items(&listed["data"]).iter().map(|model| text(&model["id"])).collect();
    assert_eq!(names, ["models/llama", "models/llama:plain", "gpt-4o", "gpt-4o:plain"]);
    assert_eq!(server.get("/v1/models/models/llama").json(), listed["data"][0]);
    server
        .post(CHAT, &question(json!({"model": "other"})))
        .assert_error(404, "models/llama, models/llama:plain, gpt-4o");

    assert_eq!(server.chat(&question(json!({})))["model"], "models/llama");
    assert_eq!(server.chat(&question(json!({"model": "gpt-4o"})))["contrast"]["weak"], "adapter");
    let plain = server.chat(&question(json!({"model": "gpt-4o:plain"})));
    assert_eq!(plain["contrast"], Value::Null);
    let without_adapter = Server::start(&LLAMA[..2]).content(&question(json!({"contrast": false})));
    assert_eq!(plain["choices"][0]["message"]["content"], without_adapter);
}

#[test]
fn the_committed_specification_is_the_served_one() {
    let committed = icd::files::read_text(&fixture("../../openapi.yaml")).unwrap();
    let advice = "openapi.yaml is stale: start a server and run `curl -o openapi.yaml localhost:8000/openapi.yaml`";
    assert!(Server::start(&LLAMA).get("/openapi.yaml").body == committed, "{advice}");
}
