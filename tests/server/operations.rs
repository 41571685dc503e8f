//! Cancellation, overload, failure, shutdown and what operators see.

use std::io::Read;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use serde_json::{Value, json};

use crate::support::*;

const GAUGES: [&str; 3] = ["icd_requests_running", "icd_requests_waiting", "icd_kv_cache_usage_ratio"];
const ABORTS: &str = "icd_requests_finished_total{reason=\"abort\"}";

fn endless(changes: Value) -> Value {
    with(&question(json!({"max_tokens": 800, "ignore_eos": true, "contrast": false})), changes)
}

#[test]
fn a_client_that_leaves_frees_its_work_within_a_step() {
    // One step leaves the first request in prefill, and twenty in mid-answer. The second is always queued.
    for (steps, stream) in [(1, false), (1, true), (20, false), (20, true)] {
        let (rig, gate) = Rig::gated(&["--max-running", "1", "--max-batch-tokens", "16"]);
        let clients = [0; 2].map(|_| rig.open(&endless(json!({"stream": stream}))));
        eventually(|| rig.metric("icd_requests_running") == 1.0);
        gate.allow(steps);
        eventually(|| gate.begun() == steps + 1);
        drop(clients);
        eventually(|| rig.metric(ABORTS) == 2.0);
        gate.allow(usize::MAX);
        eventually(|| GAUGES.iter().all(|gauge| rig.metric(gauge) == 0.0));
        assert_eq!(gate.begun(), steps + 1);
    }
}

#[test]
fn a_client_that_stops_reading_stalls_no_one_and_is_dropped() {
    let server = Server::start(&[&LLAMA[..], &["--max-running", "1", "--idle-timeout", "1"]].concat());
    let _stalled = server.open(&endless(json!({"stream": true, "n": 32, "logprobs": true, "top_logprobs": 20})));
    eventually(|| server.metric("icd_generated_tokens_total") > 0.0);
    server.chat(&question(json!({})));
    eventually(|| server.metric(ABORTS) > 0.0);
}

#[test]
fn a_full_queue_answers_at_once_and_so_do_the_probes() {
    let (rig, gate) = Rig::gated(&["--max-running", "1", "--max-queue", "2", "--stall-timeout", "1"]);
    let _held = rig.open(&question(json!({"n": 2})));
    eventually(|| gate.begun() == 1);
    let refused = rig.post(CHAT, &question(json!({"n": 2, "stream": true})));
    refused.assert_error(429, "max_queue");
    assert_eq!(refused.header("retry-after"), Some("1"));
    rig.post(CHAT, &question(json!({"n": 4}))).assert_error(400, "the limit is 3");
    assert_eq!(GAUGES.map(|gauge| rig.metric(gauge) > 0.0), [true; 3]);

    eventually(|| rig.get("/ready").status == 503);
    assert_eq!(rig.get("/health").status, 200);
    gate.allow(usize::MAX);
    rig.chat(&question(json!({})));
    assert_eq!(rig.get("/ready").status, 200);
}

#[test]
fn a_request_without_max_tokens_locks_no_one_out() {
    // The cache holds little more than one full context.
    let (rig, gate) = Rig::gated(&["--kv-cache-mb", "1"]);
    let _clients = rig.open(&endless(json!({"max_tokens": null, "n": 8})));
    gate.allow(5);
    eventually(|| gate.begun() == 6);
    assert_eq!(rig.metric("icd_requests_running"), 8.0);
    gate.allow(usize::MAX);
}

#[test]
fn a_failed_step_fails_its_requests_and_the_server_goes_on() {
    static FAULT: AtomicUsize = AtomicUsize::new(0);
    let rig = Rig::start("models/llama", &[], |_| match FAULT.swap(0, Ordering::Relaxed) {
        1 => anyhow::bail!("a broken kernel"),
        2 => panic!("a broken kernel"),
        _ => Ok(None),
    });
    let expected = rig.content(&question(json!({"cache_salt": "apart"})));
    for fault in [1, 2] {
        let request = question(json!({"cache_salt": fault.to_string()}));
        FAULT.store(fault, Ordering::Relaxed);
        rig.post(CHAT, &request).assert_error(500, "The model failed");
        FAULT.store(fault, Ordering::Relaxed);
        let stream = rig.post(CHAT, &with(&request, json!({"stream": true}))).body;
        assert!(stream.trim_end().lines().last().unwrap().starts_with("data: {\"error\":{\"message\":"), "{stream}");
        // The blocks that the failed steps never filled are not reused.
        assert_eq!(rig.content(&request), expected);
    }
    assert_eq!((rig.get("/ready").status, rig.metric("icd_requests_finished_total{reason=\"error\"}")), (200, 4.0));
}

#[test]
fn shutdown_fails_ready_then_refuses_work_then_finishes_answers() {
    let (mut rig, gate) = Rig::gated(&["--shutdown-delay", "3"]);
    let client = Client::clone(&rig);
    let running = thread::spawn(move || client.chat(&question(json!({}))));
    eventually(|| gate.begun() == 1);
    rig.stop();
    eventually(|| rig.get("/ready").status == 503);
    let probe = || rig.post(CHAT, &question(json!({"n": 0})));
    assert_eq!(probe().status, 400, "work is still taken during the delay");
    eventually(|| probe().status == 503);
    gate.allow(usize::MAX);
    assert_eq!(running.join().unwrap()["usage"]["completion_tokens"], 16);
    rig.thread.take().unwrap().join().unwrap().unwrap();
}

#[test]
fn shutdown_has_a_deadline() {
    let (mut rig, gate) = Rig::gated(&["--shutdown-timeout", "1"]);
    let _stuck = rig.open(&question(json!({})));
    eventually(|| gate.begun() == 1);
    rig.stop();
    rig.thread.take().unwrap().join().unwrap().unwrap();
}

#[cfg(unix)]
#[test]
fn sigterm_exits_with_zero() {
    let mut server = Server::start(&LLAMA);
    let kill = format!("kill -TERM {}", server.process.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    assert_eq!(server.process.wait().unwrap().code(), Some(0));
}

#[test]
fn slow_and_large_requests_are_refused_by_name() {
    let server =
        Server::start(&[&LLAMA[..], &["--max-body-mb", "1", "--header-timeout", "1", "--idle-timeout", "1"]].concat());
    let answer = |request: &str| {
        let mut answer = Vec::new();
        server.connect(request).read_to_end(&mut answer).ok();
        String::from_utf8(answer).unwrap()
    };
    let head = format!("POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n");
    assert!(!answer(&head).contains("200"), "the connection is closed");
    assert_holds(&answer(&format!("{head}Content-Length: 9\r\n\r\n{{")), "idle_timeout");
    assert_holds(&answer(&format!("{head}Content-Length: 2000000\r\n\r\n")), "max_body_mb");
    server.send("POST", CHAT, &[], &"a".repeat(20 << 20)).assert_error(413, "max_body_mb");
    let chunk = "a".repeat((1 << 20) + 1);
    assert_holds(
        &answer(&format!("{head}Transfer-Encoding: chunked\r\n\r\n{:x}\r\n{chunk}\r\n", chunk.len())),
        "max_body_mb",
    );
}

#[test]
fn metrics_count_what_happened_with_bounded_labels() {
    let server = Server::start(&[&LLAMA[..], &["--vllm-metric-names"]].concat());
    let answer = server.chat(&question(json!({"max_tokens": 50, "ignore_eos": true})));
    server.get("/secret-path");
    server.get("/v1/models/secret-name");
    for (series, expected) in [
        ("icd_prompt_tokens_total", number(&answer["usage"]["prompt_tokens"])),
        ("icd_generated_tokens_total", 50.0),
        ("icd_contrast_changed_tokens_total", number(&answer["contrast"]["changed_tokens"])),
        ("icd_plausible_set_size_count", 50.0),
        ("icd_weak_steps_skipped_total", server.metric("icd_plausible_set_size_bucket{le=\"1\"}")),
        ("icd_time_to_first_token_seconds_count", 1.0),
        ("icd_time_between_tokens_seconds_count", 49.0),
        ("icd_http_requests_total{route=\"/v1/chat/completions\",status=\"200\"}", 1.0),
        ("icd_http_requests_total{route=\"unmatched\",status=\"404\"}", 1.0),
    ] {
        assert!(expected > 0.0 && server.metric(series) == expected, "{series}");
    }
    for gauge in ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"] {
        eventually(|| server.metric(gauge) == 0.0);
    }
    assert!(!server.get("/metrics").body.contains("secret"));
}

#[test]
fn logs_hold_request_ids_but_no_prompts_or_keys() {
    let mut command = icd(&[&["serve", "--log-format", "json", "--api-key", "secret-key"][..], &LLAMA].concat());
    let server = Server::try_spawn(command.env("RUST_LOG", "icd=trace,tower_http=trace")).unwrap();
    let ask = |body: Value| server.send("POST", CHAT, &[("Authorization", "Bearer secret-key")], &body.to_string());
    let reply = ask(question(json!({"messages": [{"role": "user", "content": "secret prompt"}]})));
    ask(question(json!({"messages": "secret prompt"})));
    let id = uuid::Uuid::parse_str(reply.header("x-request-id").unwrap()).unwrap();
    let lines: Vec<Value> = server.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["span"]["id"] == id.to_string() && line["fields"]["status"] == 200));
    assert!(!server.log().contains("secret"));
}
