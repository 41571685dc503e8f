//! Config files, variables and flags.

use std::fs;

use serde_json::json;
use tempfile::NamedTempFile;

use crate::support::*;

fn config(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}

#[test]
fn flags_win_over_variables_which_win_over_the_file() {
    let file = config(
        "\u{feff}model = 'models/llama'\r\n\r\ncontrast_alpha = 0.2\r\ncontrast_beta = 3\r\nmax_context = 300\r\n",
    );
    let mut command = icd(&["serve", "--config", path(&file), "--contrast-alpha", "0.5"]);
    let server = Server::try_spawn(command.env("ICD_CONTRAST_ALPHA", "0.4").env("ICD_CONTRAST_BETA", "4")).unwrap();
    let applied = server.chat(&question(json!({})))["contrast"].clone();
    assert_eq!((number(&applied["alpha"]), number(&applied["beta"])), (0.5, 4.0));
    assert_eq!(server.get("/v1/models").json()["data"][0]["max_model_len"], 300);
}

#[test]
fn a_bad_setting_stops_start_up_with_its_name_and_place() {
    for (text, name) in [
        ("weak_adaptor = 'x'", "`weak_adaptor`; did you mean `weak_adapter`"),
        ("[server]\nport = 1", "`server`"),
        ("max_queue = 'many'", "`max_queue`"),
        ("max_running = 0", "`max_running`"),
        ("contrast_alpha = 2", "`contrast_alpha`: must be a number from 0 to 1"),
        ("quant = 'q3'", "`quant`"),
        ("\nquant = ", "line 2"),
    ] {
        let file = config(text);
        let message = refusal(&["--model", "models/llama", "--config", path(&file)]);
        assert_holds(&message, name);
        assert_holds(&message, path(&file));
    }
    for variable in ["ICD_MAX_QUEUE", "ICD_APIKEY"] {
        assert_holds(
            &Server::try_spawn(icd(&["serve", "--model", "models/llama"]).env(variable, "x")).err().unwrap(),
            variable,
        );
    }
}

#[test]
fn every_example_config_loads() {
    let examples: Vec<_> = fs::read_dir(fixture("../../config")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(examples.len() >= 5);
    for example in examples {
        // Tiny stand-ins for whatever the example would download.
        let text = fs::read_to_string(&example).unwrap();
        let stand_ins =
            [("weak_model", "models/llama"), ("weak_adapter", "adapters/llama-top"), ("adapter", "adapters/llama-qkv")];
        let stand_ins =
            stand_ins.iter().filter(|(key, _)| text.lines().any(|line| line.starts_with(&format!("{key} ="))));
        let mut command = icd(&["serve", "--config", path(&example), "--model", "models/llama", "--host", "127.0.0.1"]);
        command.args(stand_ins.map(|(key, folder)| format!("--{}={folder}", key.replace('_', "-"))));
        let answer = Server::try_spawn(&mut command).unwrap().chat(&question(json!({})));
        assert!(answer["contrast"].is_object(), "{}", example.display());
    }
}

#[test]
fn a_port_in_use_is_named() {
    let server = Server::start(&LLAMA);
    let port = server.address.rsplit(':').next().unwrap();
    assert_holds(
        &refusal(&["--model", "models/llama", "--port", port]),
        &format!("cannot listen on {}", server.address),
    );
}
