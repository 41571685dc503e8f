//! From unlabelled pairs to a detector, and from its labels to an adapter.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const WORDS: [&str; 6] = ["the", "sea", "is", "one", "more", "word"];

fn sentence(n: usize) -> String {
    (0..5).map(|place| WORDS[n / (place + 1) % WORDS.len()]).collect::<Vec<_>>().join(" ")
}

/// Rows of which every other one has a word that gives itself away.
fn labelled(count: usize) -> impl Iterator<Item = Value> {
    (0..count).map(|n| {
        let (source, end) = (format!("{n} {}", sentence(n)), sentence(n).len());
        match n % 2 {
            0 => json!({"source": source, "text": sentence(n), "spans": []}),
            _ => json!({"source": source, "text": sentence(n) + " 77", "spans": [{"start": end + 1, "end": end + 3}]}),
        }
    })
}

fn train(data: &str, model: &str, out: &str, flags: &[&str]) -> Result<String, String> {
    run(&[&["detector", "train", "--data", data, "--model", model, "--out", out], flags].concat())
}

#[test]
fn synthetic_rows_are_seeded_whatever_the_file_s_form_and_train_a_detector() {
    let desk = Desk::new();
    let pairs = desk.rows("pairs.jsonl", (0..6).map(|n| json!({"source": format!("s {n}"), "target": sentence(n)})));
    let table: String = (0..6).map(|n| format!("s {n};{}\r\n\r\n", sentence(n))).collect();
    let table = desk.write("pairs.csv", &format!("\u{feff}My pairs\r\nSource;TARGET\r\n{table}"));
    let synthesize = |data: &str, seed: &str| {
        run(&[
            "detector",
            "synthesize",
            "--model",
            "bart",
            "--data",
            data,
            "--out",
            &desk.at("rows.jsonl"),
            "--seed",
            seed,
        ])?;
        Ok::<_, String>(desk.read("rows.jsonl"))
    };
    let other = synthesize(&pairs, "1").unwrap();
    let rows = synthesize(&pairs, "0").unwrap();
    assert!(rows.len() == 24 && rows != other && rows == synthesize(&table, "0").unwrap());
    assert!(rows.iter().any(|row| text(&row["noised"]).contains("<mask>")));
    assert_holds(
        &synthesize(&desk.rows("bad.jsonl", [json!({"source": "s", "target": " "})]), "0").unwrap_err(),
        "line 1",
    );

    let data = desk.rows("all.jsonl", rows.into_iter().chain(labelled(4)));
    train(&data, "encoders/roberta", &desk.at("detector"), &["--max-tokens", "64"]).unwrap();
    let again = train(&data, &desk.at("detector"), &desk.at("again"), &[]).unwrap_err();
    assert_holds(&again, "--mlm-weight 0");
    let foreign = edited("models/llama", "config.json", json!({}));
    assert_holds(&train(&data, "encoders/roberta", path(&foreign), &[]).unwrap_err(), "holds another model");
}

#[test]
fn each_family_learns_real_labels_and_its_detector_filters_a_corpus() {
    let desk = Desk::new();
    let data = desk.rows("rows.jsonl", labelled(120));
    for (family, frozen) in [("roberta", "0"), ("xlm-roberta", "0"), ("modernbert", "1")] {
        let (detector, flags) = (
            desk.at(family),
            ["--freeze-layers", frozen, "--learning-rate", "0.003", "--epochs", "12", "--batch-size", "8"],
        );
        train(&data, &format!("encoders/{family}"), &detector, &flags).unwrap();
        let filter = |rule: &[&str]| {
            let files = ["--out", &desk.at("kept.jsonl"), "--rejected", &desk.at("rejected.jsonl")];
            run(&[&["detect", &data, "--detector", &detector], &files[..], rule].concat()).unwrap();
            (desk.read("kept.jsonl"), desk.read("rejected.jsonl"))
        };
        let is_clean = |row: &&Value| items(&row["input_spans"]).is_empty();
        let (kept, rejected) = filter(&["--max-share", "0"]);
        let right = kept.iter().filter(is_clean).count() + rejected.iter().filter(|row| !is_clean(row)).count();
        assert!(kept.len() + rejected.len() == 120 && right >= 110, "{family}: {right}");
        let config: Value = icd::files::read_json(format!("{detector}/config.json").as_ref()).unwrap();
        assert_eq!(kept[0]["threshold"], config["icd_detector"]["threshold"]);
        run(&["finetune", "--data", &desk.at("rejected.jsonl"), "--out", &desk.at("adapter"), "--limit", "4"]).unwrap();
        let (best, rest) = filter(&["--best", "10"]);
        assert!(best.iter().filter(is_clean).count() == 10 && rest.len() == 110 && desk.partial().is_none());
    }
}

#[test]
fn a_detector_of_format_version_1_keeps_opening() {
    let record = |version| json!({"icd_detector": {"format_version": version, "threshold": 0.25, "layout": "pair", "run": "", "validation_f1": null}});
    let [first, later] = [1, 2].map(|version| edited("classifiers/modernbert", "config.json", record(version)));
    let detect = |flags: &[&str]| run(&[&["detect", "--text", "one more word", "--source", "the sea"], flags].concat());
    let [recorded, flagged] =
        [&["--detector", path(&first)][..], &["--detector", "classifiers/modernbert", "--detector-layout", "pair"]]
            .map(|flags| serde_json::from_str::<Value>(&detect(flags).unwrap()).unwrap());
    assert_eq!((&recorded["threshold"], &recorded["score"]), (&json!(0.25), &flagged["score"]));
    assert_holds(&detect(&["--detector", path(&later)]).unwrap_err(), "format version 2");
}

#[test]
fn finetune_learns_nothing_of_a_span() {
    let desk = Desk::new();
    let rows =
        (0..16).map(|n| json!({"source": sentence(n), "text": "the sea word", "spans": [{"start": 8, "end": 12}]}));
    let data = desk.rows("rows.jsonl", rows);
    let [truncated, whole] = [&[][..], &["--ignore-spans"]].map(|flags| {
        let out = desk.at("adapter");
        let recipe = ["finetune", "--data", &data, "--out", &out, "--layers", "all", "--epochs", "20", "--learning-rate", "0.02"];
        run(&[&recipe, flags].concat()).unwrap();
        assert_eq!(fs::read_dir(&out).unwrap().count(), 2);
        let request = json!({"messages": [{"role": "user", "content": sentence(3)}], "temperature": 0, "contrast": false, "max_tokens": 12});
        Server::start(&["--model", "models/llama", "--adapter", &out]).content(&request)
    });
    assert_eq!(whole, "the sea word");
    assert!(truncated.starts_with("the sea") && !truncated.contains("word"), "{truncated}");
    let outside =
        desk.rows("bad.jsonl", [json!({"prompt": "p", "completion": "é", "spans": [{"start": 0, "end": 2}]})]);
    assert_holds(&run(&["finetune", "--data", &outside, "--out", &desk.at("none")]).unwrap_err(), "outside the text");
}
