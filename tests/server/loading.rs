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
        ("num_hidden_layers", json!(1u64 << 40)),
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

/// A hub whose one repository has `files` of a fixture folder, for the token `secret`. It cuts the last file short the
/// first time, and each listing names a new commit if `moves`.
fn hub(folder: &'static str, files: &'static [&str], moves: bool) -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut has_cut, mut commit) = (false, 0xabc);
        for mut socket in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let file = files.iter().find(|file| head[0].contains(&format!("/resolve/{commit:x}/{file} ")));
            commit += u32::from(moves && file.is_none());
            let siblings: Vec<_> = files.iter().map(|file| json!({"rfilename": file})).collect();
            let listing = json!({"sha": format!("{commit:x}"), "siblings": siblings}).to_string();
            let body = file.map_or(listing.into_bytes(), |file| fs::read(fixture(folder).join(file)).unwrap());
            let cuts = file == files.last() && !std::mem::replace(&mut has_cut, true);
            let status = if head.iter().any(|line| line.ends_with("Bearer secret")) { 200 } else { 401 };
            write!(socket, "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len()).ok();
            socket.write_all(&body[..body.len() - usize::from(cuts)]).ok();
        }
    });
    endpoint
}

#[test]
fn a_gguf_file_is_downloaded_once_by_name() {
    let endpoint = hub("gguf", &["llama-bf16.gguf", "qwen2-f16.gguf", "mistral-f16.gguf"], true);
    let home = tempfile::TempDir::new().unwrap();
    let serve = |endpoint: &str, model: &str| {
        let mut command = icd(&["serve", "--model", model]);
        Server::try_spawn(offline(&mut command, home.path()).env("HF_ENDPOINT", endpoint).env("HF_TOKEN", "secret"))
    };
    assert_holds(&serve(&endpoint, "owner/tiny").err().unwrap(), "such as `owner/tiny:llama-bf16.gguf`");
    assert_holds(&serve(&endpoint, "owner/tiny:other.gguf").err().unwrap(), "it has no other.gguf");
    assert_holds(&serve(&endpoint, "owner/tiny:mistral-f16.gguf").err().unwrap(), "run the command again");
    for endpoint in [&endpoint, "http://127.0.0.1:0"] {
        for model in ["owner/tiny:llama-bf16.gguf", "owner/tiny:qwen2-f16.gguf"] {
            assert_eq!(serve(endpoint, model).unwrap().chat(&question(json!({})))["model"], model);
        }
    }
}

#[test]
fn a_model_too_large_for_memory_is_refused_with_what_to_try() {
    let model = edited("models/llama", "config.json", json!({}));
    let header =
        json!({"model.layers.0.huge": {"dtype": "BF16", "shape": [1 << 20, 1 << 21], "data_offsets": [0, 1u64 << 42]}});
    let header = header.to_string();
    let mut file = fs::File::create(model.path().join("model.safetensors")).unwrap();
    file.write_all(&[&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();
    // A sparse file, which takes no room.
    file.set_len(8 + header.len() as u64 + (1 << 42)).unwrap();
    let said = refusal(&["--model", path(&model)]);
    assert_holds(&said, "GiB free; try ");
    assert_eq!(said.lines().count(), 1, "{said}");
}

#[test]
fn a_download_sends_the_token_and_a_cut_one_leaves_no_file() {
    let endpoint =
        hub("models/llama", &["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"], false);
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
