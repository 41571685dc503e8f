//! API keys, web origins and host names.

use serde_json::json;

use crate::support::*;

#[test]
fn a_key_closes_all_but_the_listed_routes() {
    let flags = [&LLAMA[..], &["--api-key", "sesame"]].concat();
    let server = Server::start(&flags);
    for route in ["/health", "/ready", "/openapi.yaml"] {
        assert_eq!(server.get(route).status, 200);
    }
    for route in ["/metrics", "/v1/models", CHAT, COMPLETIONS, "/v1/detect", "/health/", "//v1/models", "/unknown"] {
        for authorization in ["", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame"] {
            server.send("GET", route, &[("Authorization", authorization)], "").assert_error(401, "API key");
        }
    }
    assert_eq!(server.send("GET", "/v1/models", &[("Authorization", "bearer sesame")], "").status, 200);

    let server = Server::start(&[&flags[..], &["--open-metrics"]].concat());
    assert_eq!([server.get("/metrics").status, server.get("/v1/models").status], [200, 401]);
    assert_holds(&refusal(&[&LLAMA[..], &["--api-key", ""]].concat()), "api_key");
}

#[test]
fn another_origin_needs_to_be_allowed() {
    let server = Server::start(&[&LLAMA[..], &["--allowed-origins", "https://app.example"]].concat());
    let from = |origin: &str| server.send("POST", CHAT, &[("Origin", origin)], &question(json!({})).to_string());
    for origin in ["https://evil.example", "https://app.example.evil.example", "null", "http://127.0.0.1:1"] {
        from(origin).assert_error(403, "allowed_origins");
    }
    assert_eq!(server.metric("icd_prompt_tokens_total"), 0.0);
    assert_eq!(from(&format!("http://{}", server.address)).status, 200);
    assert_eq!(from("https://app.example").header("access-control-allow-origin"), Some("https://app.example"));
    for (origin, allowed) in [("https://app.example", true), ("https://evil.example", false)] {
        let preflight =
            server.send("OPTIONS", CHAT, &[("Origin", origin), ("Access-Control-Request-Method", "POST")], "");
        assert_eq!(preflight.header("access-control-allow-origin").is_some(), allowed);
    }
}

#[test]
fn another_host_cannot_reach_a_loopback_bind() {
    let server = Server::start(&[&LLAMA[..], &["--allowed-hosts", "llm.example"]].concat());
    let as_host = |host: &str| server.send("GET", "/v1/models", &[("Host", host)], "");
    for host in ["evil.example:8000", "localhost.evil.example", "127.0.0.1.evil.example"] {
        as_host(host).assert_error(403, "allowed_hosts");
    }
    for host in ["localhost:8000", "[::1]:8000", "127.0.0.1", "LLM.example:443"] {
        assert_eq!(as_host(host).status, 200, "{host}");
    }
}
