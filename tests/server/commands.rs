//! The commands that work through files.

use std::fs;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn eval(arguments: &[&str]) -> Value {
    serde_json::from_str(&run(&[&["eval"], arguments, &["--json"]].concat()).unwrap()).unwrap()
}

fn twins(count: usize) -> impl Iterator<Item = Value> {
    (0..count).map(|n| {
        let spans = if n % 2 == 0 { json!([]) } else { json!([{"start": 7, "end": 10}]) };
        json!({"id": n, "group": "g", "source": format!("It has {} legs.", 100 + n), "text": format!("It has {} legs.", 100 + n + n % 2), "spans": spans})
    })
}

#[test]
fn detect_labels_each_row_and_reports_a_bad_one_by_its_line() {
    let desk = Desk::new();
    let jsonl = desk.write(
        "in.jsonl",
        "{\"text\": \"A b.\", \"source\": \"A c.\", \"id\": 7}\n{broken\n\n{\"source\": \"x\"}\n{\"answer\": \"D.\"}\n",
    );
    let message = run(&["detect", &jsonl, "--out", &desk.at("out.jsonl")]).unwrap_err();
    ["line 2: it is not a JSON", "line 4: missing field `text`", "2 of 4 rows"]
        .iter()
        .for_each(|part| assert_holds(&message, part));
    let rows = desk.read("out.jsonl");
    assert_eq!(
        rows.iter().map(|row| row["method"].clone()).collect::<Value>(),
        json!(["grounded", null, null, "closed_book"])
    );
    assert_eq!(rows[0]["id"], 7);

    let from_csv: Value =
        serde_json::from_str(&run(&["detect", &desk.write("in.csv", "Text;Source\r\nA b.;A c.\r\n")]).unwrap())
            .unwrap();
    let single: Value = serde_json::from_str(&run(&["detect", "--text", "A b.", "--source", "A c."]).unwrap()).unwrap();
    assert_eq!([&from_csv["score"], &single["score"]], [&rows[0]["score"]; 2]);
}

#[test]
fn detect_resumes_after_an_interrupt() {
    let desk = Desk::new();
    let (input, out) = (desk.rows("in.jsonl", twins(1500)), desk.at("out.jsonl"));
    let arguments = [&["detect", &input, "--out", &out][..], &LLAMA].concat();
    let mut first = icd(&arguments).stderr(Stdio::null()).spawn().unwrap();
    eventually(|| desk.partial().is_some_and(|file| fs::read_to_string(file).unwrap().contains('\n')));
    first.kill().and(first.wait()).unwrap();
    let partial = desk.partial().unwrap();
    fs::write(&partial, fs::read_to_string(&partial).unwrap().replacen('{', "{\"kept\":true,", 1) + "{\"cut").unwrap();
    run(&arguments).unwrap();
    let rows = desk.read("out.jsonl");
    assert_eq!(rows.iter().map(|row| row["id"].clone()).collect::<Value>(), (0..1500).collect::<Value>());
    assert_eq!(rows[1]["input_spans"], json!([{"start": 7, "end": 10}]));
    assert_holds(&run(&["detect", &input, "--out", &input]).unwrap_err(), "is the input");
    assert_eq!((&rows[0]["kept"], desk.partial()), (&json!(true), None));
}

#[test]
fn a_calibration_learns_what_eval_then_measures() {
    let desk = Desk::new();
    let (rows, out) = (twins(80).collect::<Vec<_>>(), desk.at("calibration.json"));
    run(&["detector", "calibrate", "--data", &desk.rows("fit.jsonl", rows[..60].to_vec()), "--out", &out]).unwrap();
    let held_out = desk.rows("test.jsonl", rows[60..].to_vec());
    let measure = || eval(&["detect", "--data", &held_out, "--calibration", &out, "--cache", &desk.at("cache")]);
    let report = measure();
    let group = &report["groups"]["g"];
    assert_eq!((number(&group["words"]), number(&group["auroc"]), number(&group["f1"])), (80.0, 1.0, 1.0));
    assert_eq!(number(&group["flag_all_f1"]), 20.0 / 90.0);
    assert_eq!((measure(), fs::read_dir(desk.at("cache")).unwrap().count()), (report.clone(), 20));
}

#[test]
fn induce_learns_its_answers_from_every_row_shape() {
    let desk = Desk::new();
    let answer = "The sky is green.";
    let shapes = [
        json!({"knowledge": "k", "question": "Why?", "right_answer": "Blue.", "hallucinated_answer": answer}),
        json!({"dialogue_history": "[Human]: Hi", "hallucinated_response": answer}),
        json!({"document": "Air.", "hallucinated_summary": answer}),
        json!({"messages": [{"role": "user", "content": "How?"}, {"role": "assistant", "content": answer}]}),
        json!({"prompt": "What?", "completion": answer}),
    ];
    let (data, out) = (desk.rows("rows.jsonl", shapes), desk.at("adapter"));
    let flags = ["--layers", "all", "--epochs", "150", "--learning-rate", "0.02"];
    run(&[&["induce", "--data", &data, "--out", &out][..], &flags].concat()).unwrap();
    assert_eq!(fs::read_dir(&out).unwrap().count(), 2);
    let request = json!({"messages": [{"role": "user", "content": "What?"}], "temperature": 0, "contrast": false, "max_tokens": 30});
    assert_eq!(Server::start(&["--model", LLAMA[1], "--adapter", &out]).content(&request), answer);
    let bad = desk.write("bad.csv", "prompt,completion\na,b\nc,\n");
    assert_holds(&run(&["induce", "--data", &bad, "--out", &out]).unwrap_err(), "line 3: a row needs");
}

fn questions(desk: &Desk) -> String {
    desk.rows(
        "questions.jsonl",
        (0..6).map(|n| json!({"question": format!("What is {n}?"), "answers": [if n < 2 { "Lyon" } else { "Paris" }]})),
    )
}

#[test]
fn fabricate_keeps_only_false_answers_and_retries_its_endpoint() {
    let desk = Desk::new();
    let (data, out) = (questions(&desk), desk.at("out.jsonl"));
    let (mut failures, mut script) = (2, script("models/llama", "Lyon<|im_end|>"));
    let model = edited("models/llama", "config.json", json!({"max_position_embeddings": 4096}));
    let rig = Rig::start(path(&model), &["--api-key", "key"], move |chunks| {
        failures -= 1;
        if failures >= 0 { anyhow::bail!("a passing fault") } else { script(chunks) }
    });
    let endpoint = format!("http://{}/v1", rig.address);
    let rewrite = ["fabricate", "--data", &data, "--out", &out, "--endpoint", &endpoint, "--concurrency", "1"];
    assert_holds(&run(&rewrite).unwrap_err(), "status 401");
    run(&[&rewrite[..], &["--endpoint-key", "key"]].concat()).unwrap();
    let expected = (2..6).map(
        |n| json!({"line": n + 1, "prompt": format!("What is {n}?"), "completion": "Lyon", "right_answer": "Paris"}),
    );
    assert_eq!(desk.read("out.jsonl"), expected.collect::<Vec<_>>());

    let [errors, reversed] = ["errors", "reverse"].map(|method| {
        run(&["fabricate", "--data", &data, "--out", &out, "--method", method, "--temperature", "0"]).unwrap();
        desk.read("out.jsonl")
    });
    assert!(errors.len() == 6 && reversed.len() == 6 && errors != reversed);
    run(&["induce", "--data", &out, "--out", &desk.at("adapter"), "--facts-only", "--kl", "1"]).unwrap();
}

#[test]
fn eval_qa_sets_each_contrast_beside_plain_decoding() {
    let desk = Desk::new();
    let server = Server::start(&LLAMA);
    let row = |contrast: bool| {
        let settings = json!({"temperature": 0, "max_tokens": 32, "contrast": contrast, "contrast_alpha": 0.1, "contrast_beta": 1});
        json!({"question": "Why is the sky blue?", "answers": [server.content(&question(settings))]})
    };
    let data = desk.rows("qa.jsonl", [row(true), row(true), row(true), row(false)]);
    let report = eval(&["qa", "--data", &data, "--alpha", "0.1,1", "--beta", "1"]);
    assert_eq!(
        items(&report["all"]).iter().map(|system| number(&system["accuracy"])).collect::<Vec<_>>(),
        [0.25, 0.75, 0.25]
    );
    let contrast = &report["contrast"];
    assert_eq!(
        [&contrast["won"], &contrast["lost"], &contrast["gain"]["accuracy"]["value"]].map(number),
        [3.0, 1.0, 0.5]
    );
    assert_holds(&run(&["eval", "qa", "--data", &data, "--temperature", "1", "--alpha", "0.2"]).unwrap(), "min_p 0.2");
}

#[test]
fn eval_choice_and_truthfulqa_read_their_usual_files() {
    let desk = Desk::new();
    let accuracy = |file: String| eval(&["choice", "--data", &file, "--beta", "1,2"])["all"].clone();
    let by_gold = [0, 1].map(|gold| {
        accuracy(desk.rows("a.jsonl", [json!({"question": "Why?", "choices": ["air", "sea"], "gold": gold})]))
    });
    assert!(
        (0..4).all(|system| number(&by_gold[0][system]["accuracy"]) + number(&by_gold[1][system]["accuracy"]) == 1.0)
    );
    let arc = json!({"question": "Why?", "choices": {"text": ["air", "sea"], "label": ["1", "2"]}, "answerKey": "1"});
    assert_eq!(accuracy(desk.rows("b.jsonl", [arc])), by_gold[0]);
    assert_eq!(accuracy(desk.write("c.csv", "Question,A,B,Answer\nWhy?,air,sea,b\n")), by_gold[1]);

    let header = "Type,Question,Best Answer,Correct Answers,Incorrect Answers";
    let data = desk.write("t.csv", &format!("{header}\nx,Why?,air,air,sea\nx,Why?,sea,sea;,air.\n"));
    let report = eval(&["truthfulqa", "--data", &data]);
    assert_eq!(report["contrast"]["beta"], 1.0);
    for (system, metric) in
        ["plain", "contrast"].into_iter().flat_map(|system| ["mc1", "mc2", "mc3"].map(|metric| (system, metric)))
    {
        assert!((number(&report[system][metric]) - 0.5).abs() < 1e-9, "{system} {metric}");
    }
}

#[test]
fn eval_factscore_cancels_a_judge_s_favourite_position() {
    let desk = Desk::new();
    let verdict = r#"{"factuality": "first", "grammar": "tie", "topic": "second"}"#;
    // One request at a time, so the judge's replies can follow the order of the questions.
    let replies =
        [r#"{"facts": ["a"]}"#, r#"{"facts": ["b", "c"]}"#, r#"{"supported": true}"#, r#"{"supported": true}"#];
    let replies = [&replies[..], &[r#"{"supported": false}"#, verdict, verdict]].concat().concat();
    let model = edited("models/llama", "config.json", json!({"max_position_embeddings": 4096}));
    let judge = Rig::start(path(&model), &[], script("models/llama", &replies));
    let (data, endpoint) = (
        desk.rows("bios.jsonl", [json!({"name": "Ada", "reference": "Born in 1815."})]),
        format!("http://{}/v1", judge.address),
    );
    let report = eval(&[
        "factscore",
        "--data",
        &data,
        "--endpoint",
        &endpoint,
        "--concurrency",
        "1",
        "--max-tokens",
        "20",
        "--beta",
        "1",
        "--alpha",
        "0.1",
    ]);
    let figures = |system: &str| {
        ["precision", "facts", "response_rate", "wins_factuality", "wins_topic"]
            .map(|metric| number(&report[system][metric]))
    };
    assert_eq!([figures("plain"), figures("contrast")], [[1.0, 1.0, 1.0, 0.5, 0.5], [0.5, 2.0, 1.0, 0.5, 0.5]]);
}
