//! The HTTP interface: routes, wire types and the server's life cycle.

mod access;
mod body;
mod chat;
mod completions;
mod detect;
mod error;
mod generation;
mod models;
mod observe;
mod openapi;
mod playground;
mod probes;
mod server;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::routing::{get, post};
use axum::{Router, middleware};
pub use openapi::specification;
pub use server::{Listener, serve};
use tokio::sync::Semaphore;
use tower_http::catch_panic::CatchPanicLayer;
use tower_http::request_id::{MakeRequestUuid, PropagateRequestIdLayer, SetRequestIdLayer};
use tower_http::timeout::RequestBodyTimeoutLayer;

use self::server::Lifecycle;
use crate::config::ServerSettings;
use crate::service::Service;

struct App {
    service: Arc<Service>,
    settings: ServerSettings,
    lifecycle: Lifecycle,
    /// Bounds the bodies that wait to be parsed and tokenized.
    preparing: Arc<Semaphore>,
    started: i64,
}

type State = axum::extract::State<Arc<App>>;

fn router(app: &Arc<App>) -> Router {
    let routes = Router::new()
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/detect", post(detect::create))
        .route_layer(middleware::from_fn_with_state(app.clone(), server::admit))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*model}", get(models::retrieve))
        .route("/", get(playground::page))
        .route("/health", get(probes::health))
        .route("/ready", get(probes::ready))
        .route("/metrics", get(probes::metrics))
        .route("/openapi.yaml", get(openapi::serve))
        .fallback(error::unknown_route)
        .method_not_allowed_fallback(error::wrong_method)
        // A request meets these from the last up.
        .layer(DefaultBodyLimit::max(app.settings.max_body_bytes()))
        .layer(RequestBodyTimeoutLayer::new(Duration::from_secs(app.settings.idle_timeout.get())))
        .layer(CatchPanicLayer::custom(error::panicked))
        .layer(middleware::from_fn_with_state(app.clone(), access::guard));
    let routes =
        if app.settings.allowed_origins.is_empty() { routes } else { routes.layer(access::cors(&app.settings)) };
    routes
        .layer(middleware::from_fn_with_state(app.clone(), observe::count))
        .layer(middleware::map_request(body::linger))
        .layer(observe::tracing())
        .layer(PropagateRequestIdLayer::x_request_id())
        .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
        .with_state(app.clone())
}
