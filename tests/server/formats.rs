//! Checkpoints as users have them: GGUF, PyTorch files, and SentencePiece models.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

fn logprobs(server: &Server, prompt: &Value) -> Vec<f64> {
    let request = json!({"prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 0, "contrast": false});
    let answer = server.post(COMPLETIONS, &request).json();
    items(&answer["choices"][0]["logprobs"]["token_logprobs"])[1..].iter().map(number).collect()
}

fn gaps<'a>(ours: &'a [f64], theirs: &'a [f64]) -> impl Iterator<Item = f64> + 'a {
    assert_eq!(ours.len(), theirs.len());
    ours.iter().zip(theirs).map(|(ours, theirs)| (ours - theirs).abs())
}

#[test]
fn every_format_gives_its_source_s_tokens_and_logprobs() {
    for case in cases("formats.json") {
        let (name, mut flags) = (&case["name"], vec!["--model", text(&case["model"]), "--quant", "none"]);
        flags.extend(case["adapter"].as_str().into_iter().flat_map(|adapter| ["--adapter", adapter]));
        let server = Server::start(&flags);
        let ours = logprobs(&server, &case["ids"]);
        assert_eq!(logprobs(&server, &case["text"]), ours, "{name}");
        let worst = gaps(&ours, &items(&case["logprobs"]).iter().map(number).collect::<Vec<_>>()).fold(0.0, f64::max);
        assert!(worst < 0.05, "{name}: {worst}");

        let settings = json!({"max_tokens": 1, "temperature": 0, "contrast": false});
        let chat = server.chat(&with(&settings, json!({"messages": case["messages"], "logprobs": true})));
        let raw =
            server.post(COMPLETIONS, &with(&settings, json!({"prompt": case["prompt_ids"], "logprobs": 0}))).json();
        assert_eq!(chat["usage"]["prompt_tokens"], items(&case["prompt_ids"]).len(), "{name}");
        let first = &chat["choices"][0]["logprobs"]["content"][0]["logprob"];
        assert!((number(first) - number(&raw["choices"][0]["logprobs"]["token_logprobs"][0])).abs() < 1e-6, "{name}");
        assert_eq!(server.chat(&question(json!({})))["contrast"]["weak"], "prompt", "{name}");
    }
}

#[test]
fn a_real_model_loses_more_at_q4_than_at_q8_and_little_in_all() {
    let case = &cases("smollm2.json")[0];
    let [exact, q8, q4] = ["none", "q8", "q4"]
        .map(|quant| logprobs(&Server::start(&["--model", text(&case["model"]), "--quant", quant]), &case["content"]));
    let [q8, q4] = [q8, q4].map(|rounded| gaps(&exact, &rounded).sum::<f64>() / exact.len() as f64);
    assert!(0.0 < q8 && q8 < 0.06 && q8 < q4 && q4 < 0.6, "{q8} {q4}");
}

#[test]
fn a_cut_file_is_named_in_one_line() {
    let (desk, cases) = (Desk::new(), cases("formats.json"));
    let whole =
        fs::read(fixture(text(&cases.iter().find(|case| text(&case["model"]).ends_with(".gguf")).unwrap()["model"])))
            .unwrap();
    for len in [0, 100, whole.len() - 100] {
        fs::write(desk.at("cut.gguf"), &whole[..len]).unwrap();
        assert_holds(&refusal(&["--model", &desk.at("cut.gguf")]), "cut off");
    }
    assert_holds(&refusal(&["--model", "./none.gguf"]), "no such file");
    assert_holds(&refusal(&["--model", "owner/name:../up.gguf"]), "no such file");
    let model = edited("models/llama-bin", "config.json", json!({}));
    fs::write(model.path().join("pytorch_model-00002-of-00002.bin"), b"PK").unwrap();
    assert_holds(&refusal(&["--model", path(&model)]), "00002.bin: it is cut off");
}
