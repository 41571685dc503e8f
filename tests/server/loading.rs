//! What start-up refuses, and how it finds models.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn a_model_setting_that_is_not_implemented_is_refused_by_name() {
    for (name, value) in [
        ("model_type", json!("gemma2")),
        ("hidden_act", json!("gelu")),
        ("rope_scaling", json!({"rope_type": "yarn", "factor": 4})),
        ("partial_rotary_factor", json!(0.5)),
        ("rope_interleaved", json!(true)),
        ("quantization_config", json!({"quant_method": "gptq"})),
        ("layer_types", json!(["linear_attention"])),
        ("sliding_window", json!(16)),
        ("num_attention_heads", json!(0)),
        ("hidden_size", json!("wide")),
    ] {
        assert_holds(&refusal(&["--model", path(&edited("models/llama", "config.json", json!({name: value})))]), name);
    }
}

#[test]
fn an_adapter_feature_that_is_not_implemented_is_refused_by_name() {
    for (name, value) in [
        ("peft_type", json!("IA3")),
        ("use_dora", json!(true)),
        ("bias", json!("all")),
        ("modules_to_save", json!(["lm_head"])),
        ("init_lora_weights", json!("pissa")),
        ("layer_replication", json!([[0, 2]])),
        ("a_feature_of_next_year", json!(1)),
    ] {
        let adapter = edited("adapters/llama-top", "adapter_config.json", json!({name: value}));
        assert_holds(&refusal(&["--model", "models/llama", "--weak-adapter", path(&adapter)]), name);
    }
}

#[test]
fn parts_that_do_not_fit_together_are_refused() {
    assert_holds(
        &refusal(&["--model", "models/llama", "--weak-model", "models/qwen2"]),
        "the tokenizers disagree: token",
    );
    assert_holds(&refusal(&["--model", "models/qwen3", "--weak-adapter", "adapters/llama-top"]), "trained on another");
    assert_holds(&refusal(&["--model", "models/llama", "--weak-adapter", "adapters/mistral-head"]), "lm_head");
}

#[test]
fn a_weak_checkpoint_reads_its_own_template() {
    let weak = edited("models/llama", "tokenizer_config.json", json!({"chat_template": "{{ messages[-1].content }}"}));
    let weak_logprob = |weak: &str| {
        let answer = Server::start(&["--model", "models/llama", "--weak-model", weak])
            .chat(&question(json!({"logprobs": true})));
        let first = &answer["choices"][0]["logprobs"]["content"][0];
        first["weak_logprob"] == first["original_logprob"]
    };
    assert_eq!([weak_logprob("models/llama"), weak_logprob(path(&weak))], [true, false]);
}

#[test]
fn missing_and_broken_files_are_named() {
    assert_holds(&refusal(&["--model", "./nowhere"]), "no such folder");
    let model = edited("models/mistral", "config.json", json!({}));
    let shards = fs::read_dir(model.path()).unwrap().map(|entry| entry.unwrap().path());
    let shard = shards.filter(|file| path(file).ends_with(".safetensors")).min().unwrap();
    fs::write(&shard, &fs::read(&shard).unwrap()[..5000]).unwrap();
    assert_holds(&refusal(&["--model", path(&model)]), &format!("{}: it is cut off", path(&shard)));
    fs::remove_file(&shard).unwrap();
    assert_holds(&refusal(&["--model", path(&model)]), "it has no model-00001");
}

#[test]
fn a_cached_model_needs_no_network() {
    let home = tempfile::TempDir::new().unwrap();
    let repository = home.path().join("hub/models--owner--tiny");
    let serve = || {
        let mut command = icd(&["serve", "--model", "owner/tiny"]);
        // Nothing can listen on port 0.
        command.env("HF_HOME", home.path()).env("HF_ENDPOINT", "http://127.0.0.1:0");
        Server::try_spawn(command.env_remove("HF_HUB_CACHE").env_remove("HF_HUB_OFFLINE"))
    };
    assert_holds(&serve().err().unwrap(), "the hub cannot be reached");
    ["refs", "snapshots"].iter().for_each(|folder| fs::create_dir_all(repository.join(folder)).unwrap());
    fs::write(repository.join("refs/main"), "abc").unwrap();
    fs::rename(edited("models/llama", "config.json", json!({})).keep(), repository.join("snapshots/abc")).unwrap();
    assert_eq!(serve().unwrap().chat(&question(json!({})))["model"], "owner/tiny");
}
