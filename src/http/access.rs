//! Who may use the server: API keys, web origins and host names.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::State;
use super::error::{ErrorResponse, Result};
use crate::config::ServerSettings;

/// Every other path needs the key, routes added later included.
const OPEN_PATHS: [&str; 4] = ["/", "/health", "/ready", "/openapi.yaml"];

pub async fn guard(app: State, request: Request, next: Next) -> Result<Response> {
    let (settings, headers, path) = (&app.settings, request.headers(), request.uri().path());
    let forbid = |code, message| Err(ErrorResponse::new(StatusCode::FORBIDDEN, code, message));
    if settings.host.is_loopback() && !host_is_allowed(headers, settings) {
        return forbid("host_not_allowed", "This Host may not reach a loopback address. Add it to allowed_hosts.");
    }
    if !origin_is_allowed(headers, settings) {
        return forbid("origin_not_allowed", "Pages of this origin may not use the server. Add it to allowed_origins.");
    }
    let is_open = OPEN_PATHS.contains(&path) || (settings.open_metrics && path == "/metrics");
    if !is_open && settings.api_key.as_ref().is_some_and(|key| !has_key(headers, key)) {
        let message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.";
        return Err(ErrorResponse::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message));
    }
    Ok(next.run(request).await)
}

/// Answers preflights, and marks answers that listed origins may read.
pub fn cors(settings: &ServerSettings) -> CorsLayer {
    let origins = settings.allowed_origins.clone();
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(move |origin, _| is_listed(origin.to_str().unwrap_or_default(), &origins)))
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([HeaderName::from_static("x-request-id"), header::RETRY_AFTER])
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn is_listed(name: &str, list: &[String]) -> bool {
    list.iter().any(|listed| listed == "*" || listed.trim_end_matches('/').eq_ignore_ascii_case(name))
}

/// A page that points its own domain at 127.0.0.1 counts as same-origin, but still sends that domain as `Host`.
fn host_is_allowed(headers: &HeaderMap, settings: &ServerSettings) -> bool {
    let Some(host) = text(headers, "host") else { return true };
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
            || is_listed(name, &settings.allowed_hosts)
            || is_listed(host, &settings.allowed_hosts)
    })
}

/// CORS alone only hides the answer: a foreign page's plain POST would still run.
fn origin_is_allowed(headers: &HeaderMap, settings: &ServerSettings) -> bool {
    let Some(origin) = text(headers, "origin") else { return true };
    let is_own = origin.split_once("://").is_some_and(|(_, authority)| Some(authority) == text(headers, "host"));
    // Browsers set this one, which holds even behind a proxy that rewrites `Host`.
    is_own || text(headers, "sec-fetch-site") == Some("same-origin") || is_listed(origin, &settings.allowed_origins)
}

fn has_key(headers: &HeaderMap, key: &str) -> bool {
    let bearer = text(headers, "authorization").and_then(|value| value.split_once(' '));
    // Hashed, so that not even the key's length shows in the timing.
    bearer.is_some_and(|(scheme, sent)| {
        scheme.eq_ignore_ascii_case("bearer") && Sha256::digest(sent.trim()).ct_eq(&Sha256::digest(key)).into()
    })
}
