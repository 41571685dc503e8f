//! Liveness, readiness and metrics. None of them waits on the engine.

use std::time::Duration;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use super::State;
use super::error::{ErrorResponse, Result};
use crate::error::Error;

#[derive(Serialize, ToSchema)]
pub struct Status {
    status: &'static str,
}

/// Whether the process lives.
#[utoipa::path(get, path = "/health", security(()), responses((status = 200, description = "It does", body = Status)))]
pub async fn health() -> Json<Status> {
    Json(Status { status: "ok" })
}

/// Whether the engine makes progress and the server is not shutting down.
#[utoipa::path(get, path = "/ready", security(()), responses((status = 200, description = "It is ready", body = Status)))]
pub async fn ready(app: State) -> Result<Json<Status>> {
    if app.lifecycle.is_leaving() {
        return Err(Error::ShuttingDown.into());
    }
    if !app.service.engine.makes_progress(Duration::from_secs(app.settings.stall_timeout.get())) {
        let message = "The engine has not finished a step within stall_timeout.";
        return Err(ErrorResponse::new(StatusCode::SERVICE_UNAVAILABLE, "engine_stalled", message));
    }
    Ok(Json(Status { status: "ready" }))
}

/// Metrics in Prometheus's text format.
#[utoipa::path(get, path = "/metrics", responses((status = 200, description = "The metrics", body = String)))]
pub async fn metrics(app: State) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], app.service.metrics.render())
}
