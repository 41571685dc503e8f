//! Logs and counts requests. Only the matched route is recorded: paths, headers and bodies are users' text.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{MatchedPath, Request};
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;
use tower_http::trace::{HttpMakeClassifier, TraceLayer};
use tracing::Span;

use super::State;
use crate::metrics::Metrics;

/// nginx's status for a client that left before its answer.
const CLIENT_LEFT: u16 = 499;
const MAX_LOGGED_ID: usize = 64;

fn route(request: &Request) -> &str {
    request.extensions().get::<MatchedPath>().map_or("unmatched", MatchedPath::as_str)
}

type MakeSpan = fn(&Request) -> Span;
type OnResponse = fn(&Response, Duration, &Span);

pub fn tracing() -> TraceLayer<HttpMakeClassifier, MakeSpan, (), OnResponse, (), (), ()> {
    let make_span: MakeSpan = |request| {
        let id = request.headers().get("x-request-id").and_then(|id| id.to_str().ok()).unwrap_or_default();
        let (id, route) = (&id[..id.len().min(MAX_LOGGED_ID)], route(request));
        match route {
            // Polled many times a second.
            "/health" | "/ready" | "/metrics" => tracing::debug_span!("request", id, route),
            _ => tracing::info_span!("request", id, route),
        }
    };
    let on_response: OnResponse = |response, latency, span| {
        if !span.is_disabled() {
            tracing::info!(status = response.status().as_u16(), milliseconds = latency.as_millis() as u64, "answered");
        }
    };
    let layer = TraceLayer::new_for_http().make_span_with(make_span).on_request(()).on_response(on_response);
    layer.on_body_chunk(()).on_eos(()).on_failure(())
}

/// Recorded when it is dropped: after the last byte, or when the client leaves.
struct Tally {
    metrics: Arc<Metrics>,
    route: String,
    status: u16,
    arrived: Instant,
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.metrics.http_requests.with_label_values(&[&self.route, &self.status.to_string()]).inc();
        self.metrics.request_seconds.with_label_values(&[&self.route]).observe(self.arrived.elapsed().as_secs_f64());
    }
}

pub async fn count(app: State, request: Request, next: Next) -> Response {
    let metrics = app.service.metrics.clone();
    let mut tally = Tally { metrics, route: route(&request).to_owned(), status: CLIENT_LEFT, arrived: Instant::now() };
    let response = next.run(request).await;
    tally.status = response.status().as_u16();
    hold_until_sent(response, tally)
}

/// Keeps `guard` alive for as long as the response's body is.
pub fn hold_until_sent(response: Response, guard: impl Send + 'static) -> Response {
    let keep = move |error| {
        let _guard = &guard;
        error
    };
    response.map(|body| Body::new(body.map_err(keep)))
}
