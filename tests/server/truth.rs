//! Answers against those of transformers and peft, which `python -m scripts.fixtures` recorded.

use serde_json::{Value, json};

use crate::support::*;

/// Returns the largest error in a logprob.
pub fn compare(case: &Value, flags: &[&str]) -> f64 {
    let mut command = icd(&["serve", "--quant", "none"]);
    command.args(flags);
    for setting in ["model", "adapter", "weak_model", "weak_adapter", "weak_prompt"] {
        command.args(case[setting].as_str().map(|value| format!("--{}={value}", setting.replace('_', "-"))));
    }
    let server = Server::try_spawn(&mut command).unwrap();
    let request = with(case, json!({"temperature": 0, "model": null, "name": null}));
    let answer = server.chat(&with(&request, json!({"logprobs": true})));
    let (name, tokens) = (&case["name"], items(&answer["choices"][0]["logprobs"]["content"]));
    assert_eq!(answer["usage"]["prompt_tokens"], items(&case["prompt_ids"]).len(), "{name}");
    assert_eq!(answer["choices"][0]["message"]["content"], case["content"], "{name}");
    // Without logprobs, the sparse head and the lazy checkpoint take over.
    assert_eq!(server.content(&request), case["content"], "{name}");
    assert_eq!(tokens.len(), items(&case["steps"]).len(), "{name}");
    let errors = tokens.iter().zip(items(&case["steps"])).flat_map(|(ours, theirs)| {
        assert_eq!(ours["weak_logprob"].is_null(), theirs["weak_logprob"].is_null(), "{name}");
        let fields = ["logprob", "original_logprob", "weak_logprob"].into_iter().filter(|&key| !theirs[key].is_null());
        fields.map(|key| (number(&ours[key]) - number(&theirs[key])).abs())
    });
    errors.fold(0.0, f64::max)
}

#[test]
fn every_family_and_weak_model_matches_transformers() {
    for case in cases("generation.json") {
        let error = compare(&case, &[]);
        assert!(error < 2e-3, "{}: {error}", case["name"]);
    }
}

/// Downloads SmolLM2-135M-Instruct (270 MB) the first time.
#[test]
fn a_real_model_matches_transformers() {
    for case in cases("smollm2.json") {
        let error = compare(&case, &[]);
        assert!(error < 2e-3, "{}: {error}", case["name"]);
    }
}
