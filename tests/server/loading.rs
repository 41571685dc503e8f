//! What start-up refuses, and how it finds models.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::Command;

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

/// A Hugging Face home whose cache has a tiny model under `owner--name`.
fn cache_holding(name: &str) -> tempfile::TempDir {
    let home = tempfile::TempDir::new().unwrap();
    let repository = home.path().join(format!("hub/models--{name}"));
    ["refs", "snapshots"].iter().for_each(|folder| fs::create_dir_all(repository.join(folder)).unwrap());
    fs::write(repository.join("refs/main"), "abc").unwrap();
    fs::rename(edited("models/llama", "config.json", json!({})).keep(), repository.join("snapshots/abc")).unwrap();
    home
}

/// Points the hub at port 0, on which nothing can listen.
fn offline<'a>(command: &'a mut Command, home: &Path) -> &'a mut Command {
    command
        .env("HF_HOME", home)
        .env("HF_ENDPOINT", "http://127.0.0.1:0")
        .env_remove("HF_HUB_CACHE")
        .env_remove("HF_HUB_OFFLINE")
}

#[test]
fn a_cached_model_needs_no_network() {
    let home = cache_holding("owner--tiny");
    let serve = |model| Server::try_spawn(offline(&mut icd(&["serve", "--model", model]), home.path()));
    assert_holds(&serve("owner/other").err().unwrap(), "the hub cannot be reached");
    assert_eq!(serve("owner/tiny").unwrap().chat(&question(json!({})))["model"], "owner/tiny");
}

/// A tiny model stands in the cache under the default model's name, so the bundled adapter cannot fit it.
#[test]
fn only_the_default_model_with_no_weak_setting_gets_the_bundled_adapter() {
    let home = cache_holding(&icd::config::DEFAULT_MODEL.replace('/', "--"));
    let serve = |flags: &[&str]| Server::try_spawn(offline(icd(&["serve"]).args(flags), home.path()));
    assert_holds(&serve(&[]).err().unwrap(), "layers.28");
    for flags in [["--weak-prompt", "Lie."], ["--model", "models/llama"]] {
        assert_eq!(serve(&flags).unwrap().chat(&question(json!({})))["contrast"]["weak"], "prompt");
    }
}

#[test]
fn a_download_sends_the_token_and_a_cut_one_leaves_no_file() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];
        let mut has_cut = false;
        for mut socket in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let file = files.iter().find(|file| head[0].contains(&format!("/resolve/abc/{file} ")));
            let listing = json!({"sha": "abc", "siblings": files.map(|file| json!({"rfilename": file}))}).to_string();
            let body = file.map_or(listing.into_bytes(), |file| fs::read(fixture("models/llama").join(file)).unwrap());
            let cuts = file == Some(&files[3]) && !std::mem::replace(&mut has_cut, true);
            let status = if head.iter().any(|line| line.ends_with("Bearer secret")) { 200 } else { 401 };
            write!(socket, "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len()).ok();
            socket.write_all(&body[..body.len() - usize::from(cuts)]).ok();
        }
    });
    let home = tempfile::TempDir::new().unwrap();
    let serve = |endpoint: &str, token: &str| {
        let mut command = icd(&["serve", "--model", "owner/tiny"]);
        Server::try_spawn(offline(&mut command, home.path()).env("HF_ENDPOINT", endpoint).env("HF_TOKEN", token))
    };
    assert_holds(&serve(&endpoint, "").err().unwrap(), "set HF_TOKEN");
    assert_holds(&serve(&endpoint, "secret").err().unwrap(), "downloading model.safetensors");
    serve(&endpoint, "secret").unwrap();
    serve("http://127.0.0.1:0", "").unwrap();
}

#[test]
fn a_gpu_that_is_not_there_is_refused_before_any_download() {
    let said = refusal(&["--model", "nobody/nothing", "--device", "cuda:99"]);
    assert_holds(&said, "cannot use the GPU cuda:99");
    assert_eq!(said.contains("--features cuda"), !cfg!(feature = "cuda"));
    assert_holds(&refusal(&["--device", "gpu"]), "auto, cpu, cuda or cuda:N");
    assert_holds(&refusal(&["--model", "models/llama", "--weak-device", "cpu"]), "needs --weak-model");
}
