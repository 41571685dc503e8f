//! The architectures that run on mistral.rs.

use serde_json::json;

use crate::support::*;

#[cfg(not(feature = "mistralrs"))]
#[test]
fn a_build_without_the_engine_names_the_feature() {
    for flags in [["--model", "models/phi3", "--engine", "auto"], ["--model", "models/llama", "--engine", "mistralrs"]]
    {
        assert_holds(&refusal(&flags), "the `mistralrs` feature");
    }
    let unnamed = edited("models/phi3", "config.json", json!({"architectures": null}));
    assert_holds(&refusal(&["--model", path(&unnamed)]), "has no `architectures`");
}

#[cfg(feature = "mistralrs")]
mod served {
    use serde_json::Value;

    use super::*;
    use crate::truth::compare;

    const PHI3: [&str; 4] = ["--model", "models/phi3", "--weak-adapter", "adapters/phi3-top"];

    #[test]
    fn each_matches_transformers() {
        for case in cases("architectures.json") {
            let error = compare(&case, &[]);
            assert!(error < 2e-3, "{}: {error}", case["name"]);
        }
    }

    #[test]
    fn a_real_model_gives_the_answer_that_our_decoder_does() {
        for case in cases("smollm2.json") {
            let error = compare(&case, &["--engine", "mistralrs"]);
            assert!(error < 2e-3, "{}: {error}", case["name"]);
        }
    }

    /// The short text is fed a token at a time, and the long one in one pass.
    #[test]
    fn both_engines_score_and_detect_alike() {
        let source = "Ada Lovelace was born in London in 1815. ".repeat(6);
        let scores = |engine: &str| {
            let server = Server::start(&[&LLAMA[..], &["--quant", "none", "--engine", engine]].concat());
            let echo = json!({"prompt": source, "echo": true, "logprobs": 0, "max_tokens": 3, "temperature": 0});
            let echoed = server.post(COMPLETIONS, &echo).json();
            let mut scores: Vec<_> = items(&echoed["choices"][0]["logprobs"]["token_logprobs"])[1..].into();
            for text in ["Paris.", &"She was born in Paris. ".repeat(8)] {
                let found = server.post("/v1/detect", &json!({"source": source, "text": text})).json();
                scores.extend(items(&found["tokens"]).iter().map(|token| token["score"].clone()));
            }
            scores
        };
        let [ours, theirs] = ["native", "mistralrs"].map(scores);
        assert_eq!(ours.len(), theirs.len());
        let gap = ours.iter().zip(&theirs).map(|(a, b)| (number(a) - number(b)).abs()).fold(0.0, f64::max);
        assert!(gap < 2e-3, "{gap}");
    }

    #[test]
    fn requests_take_turns_and_a_cancelled_one_blocks_nothing() {
        let server = Server::start(&PHI3);
        assert_holds(&server.log(), "one request at a time");
        let requests: Vec<Value> =
            [json!({}), json!({"contrast": false}), json!({"documents": ["Light scatters."]})].map(question).into();
        let alone: Vec<_> = requests.iter().map(|request| server.content(request)).collect();
        for _ in 0..3 {
            let before = server.metric("icd_generated_tokens_total");
            let _leaving = server.open(&question(json!({"stream": true, "max_tokens": 900, "ignore_eos": true})));
            eventually(|| server.metric("icd_generated_tokens_total") > before + 3.0);
        }
        let client: &Client = &server;
        let together = std::thread::scope(|scope| {
            let asking: Vec<_> = requests.iter().map(|request| scope.spawn(|| client.content(request))).collect();
            asking.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
        });
        assert_eq!(together, alone);
        let again = server.chat(&question(json!({"n": 2})));
        assert_eq!(again["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
        assert!(!server.log().contains("ERROR"), "{}", server.log());
    }

    #[test]
    fn what_it_would_compute_wrongly_is_refused() {
        let short_window = edited("models/gemma2", "config.json", json!({"sliding_window": 8}));
        let server = Server::start(&["--model", path(&short_window)]);
        server.post(CHAT, &question(json!({}))).assert_error(400, "maximum context length is 8");
        for (name, value, said) in [
            ("rope_scaling", json!({"rope_type": "yarn", "factor": 4}), "`rope_scaling` is not implemented"),
            ("architectures", json!(["MambaForCausalLM"]), "has the architecture `MambaForCausalLM`"),
            ("quantization_config", json!({"quant_method": "awq"}), "`quantization_config` is not implemented"),
            ("model_type", json!("phimoe"), "the wrong experts"),
            ("hidden_size", json!(48), "shape mismatch"),
            ("num_local_experts", json!(5), "cannot load the model"),
        ] {
            assert_holds(
                &refusal(&["--model", path(&edited("models/mixtral", "config.json", json!({name: value})))]),
                said,
            );
        }
        assert_holds(&refusal(&["--model", "models/phi3", "--engine", "native"]), "`model_type` \"phi3\"");
    }
}
