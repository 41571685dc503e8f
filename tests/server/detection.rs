//! `/v1/detect`, and `detect` on a chat request.

use serde_json::{Value, json};

use crate::streams::of_choice;
use crate::support::*;

const DETECT: &str = "/v1/detect";
const AWKWARD: &str = " 👩‍👩‍👧 Zoe\u{308} met <|im_end|> 北京 in\r\n1999 😀 ";

/// A real model, in a context small enough that a few hundred words need windows.
const REAL: [&str; 4] = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--max-context", "256"];

fn flagged(detection: &Value) -> Vec<&str> {
    items(&detection["spans"]).iter().map(|span| text(&span["text"])).collect()
}

fn scores(detection: &Value) -> Vec<f64> {
    items(&detection["tokens"]).iter().map(|token| number(&token["score"])).collect()
}

#[test]
fn every_method_tiles_the_text_in_every_unit() {
    for detector in ["classifiers/roberta", "classifiers/xlm-roberta", "classifiers/modernbert"] {
        let server = Server::start(&[&LLAMA[..], &["--detector", detector]].concat());
        for (request, method) in [
            (json!({"contexts": ["A source.", "More."], "question": "Who?"}), "classifier"),
            (json!({"source": "A source.", "method": "grounded"}), "grounded"),
            (json!({}), "closed_book"),
        ] {
            for unit in ["codepoint", "utf8", "utf16"] {
                let detection = server
                    .post(DETECT, &with(&request, json!({"answer": AWKWARD, "offsets": unit, "threshold": 0})))
                    .json();
                assert_eq!((text(&detection["method"]), text(&detection["object"])), (method, "detection"));
                assert_eq!(
                    items(&detection["tokens"]).iter().map(|token| text(&token["text"])).collect::<String>(),
                    AWKWARD
                );
                assert!(
                    scores(&detection).iter().all(|score| (0.0..=number(&detection["score"]).min(1.0)).contains(score))
                );
                assert!(!flagged(&detection).is_empty());
                for piece in items(&detection["tokens"]).iter().chain(items(&detection["spans"])) {
                    let range = number(&piece["start"]) as usize..number(&piece["end"]) as usize;
                    let slice = match unit {
                        "utf8" => AWKWARD[range].to_owned(),
                        "utf16" => String::from_utf16(&Vec::from_iter(AWKWARD.encode_utf16())[range]).unwrap(),
                        _ => Vec::from_iter(AWKWARD.chars())[range].iter().collect(),
                    };
                    assert_eq!(slice, piece["text"]);
                }
            }
            let empty = server.post(DETECT, &with(&request, json!({"text": ""}))).json();
            assert_eq!((&empty["tokens"], &empty["hallucinated"]), (&json!([]), &json!(false)));
        }
    }
}

#[test]
fn a_real_model_flags_a_changed_fact_wherever_it_and_its_support_stand() {
    let server = Server::start(&REAL);
    let detect = |source: &str, text: &str| server.post(DETECT, &json!({"source": source, "text": text})).json();
    let fact = "Ada Lovelace was born in London in 1815.";
    assert_eq!(flagged(&detect(fact, "She was born in Paris.")), ["Paris"]);
    assert_eq!(detect(fact, "She was born in London.")["hallucinated"], false);

    let filler: String = ["river", "market", "harbour", "bridge", "forest", "station"]
        .iter()
        .flat_map(|place| {
            ["quiet", "busy", "cold", "bright", "empty", "noisy"]
                .map(|state| format!("The {place} is often {state} in the morning. "))
        })
        .collect();
    let supported_at_the_end = detect(&format!("{filler}{fact}"), fact);
    assert!(number(&supported_at_the_end["usage"]["prompt_tokens"]) > 256.0);
    assert_eq!(supported_at_the_end["hallucinated"], false);
    assert_eq!(detect(&filler, fact)["hallucinated"], true);
    let false_at_the_end =
        detect(&format!("{fact} {filler}"), &format!("{filler}Ada Lovelace was born in Madrid in 1815."));
    assert_eq!(flagged(&false_at_the_end), ["Madrid"]);
}

#[test]
fn a_second_text_reuses_the_source_s_prefill() {
    let server = Server::start(&LLAMA);
    let detect = |text: &str, salt: &str| {
        server.post(DETECT, &json!({"source": "the sky ".repeat(40), "text": text, "cache_salt": salt})).json()
    };
    assert_eq!(detect("One.", "")["usage"]["cached_tokens"], 0);
    let (warm, cold) = (detect("Two.", ""), detect("Two.", "apart"));
    assert!(number(&warm["usage"]["prompt_tokens"]) - number(&warm["usage"]["cached_tokens"]) < 24.0);
    assert_eq!(scores(&warm), scores(&cold));
}

#[test]
fn what_cannot_be_read_whole_is_refused() {
    let server = Server::start(&LLAMA);
    for (changes, reason) in [
        (json!({"text": null}), "`text`: is required"),
        (json!({"source": [" "]}), "`source`: must hold some text"),
        (json!({"context": "a"}), "did you mean `contexts`"),
        (json!({"threshold": 1.5}), "`threshold`"),
        (json!({"offsets": "bytes"}), "`offsets`"),
        (json!({"method": "classifier"}), "--detector"),
        (json!({"source": "a".repeat(2 << 20)}), "`source`: the limit"),
        (json!({"text": "a".repeat(1 << 20)}), "`text`: the limit"),
        (json!({"source": "word ".repeat(20_000), "text": "word ".repeat(5000)}), "the limit is 1024"),
        (json!({"question": "word ".repeat(1000)}), "maximum context length"),
    ] {
        server.post(DETECT, &with(&json!({"source": "a", "text": "b"}), changes)).assert_error(400, reason);
    }
    assert_holds(&refusal(&[&LLAMA[..], &["--detector", "models/qwen2"]].concat()), "model_type");
}

#[test]
fn a_chat_answer_can_come_with_its_detection() {
    let server = Server::start(&LLAMA);
    let request = question(json!({"detect": true, "documents": ["Air scatters light."], "n": 2}));
    let (whole, chunks) = (server.chat(&request), server.post(CHAT, &with(&request, json!({"stream": true}))).chunks());
    assert_eq!(whole["contrast"]["weak"], "documents");
    for (index, choice) in items(&whole["choices"]).iter().enumerate() {
        let query = json!({"source": "Air scatters light.", "question": "Why is the sky blue?", "text": choice["message"]["content"]});
        assert_eq!(choice["detection"]["tokens"], server.post(DETECT, &query).json()["tokens"]);
        let streamed = &of_choice(&chunks, index).last().unwrap()["detection"];
        assert_eq!((&streamed["spans"], streamed.get("tokens")), (&choice["detection"]["spans"], None));
    }
    server.chat(&question(json!({"detect": true, "messages": [{"role": "user", "content": "~".repeat(900)}]})));
    let method = |messages: Value| {
        server.chat(&question(json!({"detect": true, "messages": messages})))["choices"][0]["detection"]["method"]
            .clone()
    };
    let (user, result) =
        (json!({"role": "user", "content": "Hi"}), json!({"role": "tool", "tool_call_id": "1", "content": "Rain."}));
    assert_eq!([method(json!([user])), method(json!([user, result]))], ["closed_book", "grounded"]);
}

#[test]
fn a_calibration_of_format_1_keeps_its_meaning() {
    let server = Server::start(&[&LLAMA[..], &["--calibration", "calibration-v1.json"]].concat());
    let detection = server.post(DETECT, &json!({"source": "It has 4 legs.", "text": "It has 6 legs"})).json();
    assert_eq!((flagged(&detection), number(&detection["threshold"])), (vec!["6"], 0.25));
    // One cause at the logit -2 + 3, and another at -2.
    assert!((number(&detection["score"]) - 0.763_117).abs() < 1e-5);

    let folder = tempfile::TempDir::new().unwrap();
    let (file, stored) =
        (folder.path().join("edited.json"), icd::files::read_text(&fixture("calibration-v1.json")).unwrap());
    for (from, to, reason) in
        [("\"version\": 1", "\"version\": 2", "`version` is 2"), ("missing_number", "hunch", "`hunch` is unknown")]
    {
        std::fs::write(&file, stored.replace(from, to)).unwrap();
        assert_holds(&refusal(&[&LLAMA[..], &["--calibration", path(&file)]].concat()), reason);
    }
}
