//! The one place where failures get a status and OpenAI's error shape.

use std::any::Any;

use axum::Json;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::error::Error;

/// Messages quote users' values, which may be huge.
const MAX_MESSAGE_CHARS: usize = 1000;

pub type Result<T, E = ErrorResponse> = std::result::Result<T, E>;

#[derive(Debug, Serialize, ToSchema)]
pub struct ErrorResponse {
    #[serde(skip)]
    status: StatusCode,
    error: ErrorDetail,
}

#[derive(Debug, Serialize, ToSchema)]
struct ErrorDetail {
    message: String,
    #[serde(rename = "type")]
    kind: &'static str,
    #[schema(required)]
    param: Option<String>,
    code: &'static str,
}

impl ErrorResponse {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        let kind = match status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            _ if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let message = message.to_string().chars().take(MAX_MESSAGE_CHARS).collect();
        Self { status, error: ErrorDetail { message, kind, param: None, code } }
    }
}

impl From<Error> for ErrorResponse {
    fn from(error: Error) -> Self {
        let (status, code, param) = match &error {
            Error::Invalid { param, .. } => (StatusCode::BAD_REQUEST, "invalid_value", param.clone()),
            Error::ContextOverflow { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded", None),
            Error::UnknownModel { .. } => (StatusCode::NOT_FOUND, "model_not_found", Some("model".into())),
            Error::Overloaded { .. } => (StatusCode::TOO_MANY_REQUESTS, "queue_full", None),
            Error::ShuttingDown => (StatusCode::SERVICE_UNAVAILABLE, "shutting_down", None),
            Error::Internal(_) => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error", None),
        };
        let mut response = Self::new(status, code, error);
        response.error.param = param;
        response
    }
}

impl IntoResponse for ErrorResponse {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        let mut response = (self.status, Json(self)).into_response();
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

pub async fn unknown_route() -> ErrorResponse {
    ErrorResponse::new(StatusCode::NOT_FOUND, "unknown_url", "There is no such route. /openapi.yaml lists them.")
}

pub async fn wrong_method(method: Method) -> ErrorResponse {
    ErrorResponse::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        format!("This route does not take {method}."),
    )
}

pub fn panicked(_: Box<dyn Any + Send>) -> Response {
    ErrorResponse::from(Error::internal("a handler panicked; the server's log has the cause")).into_response()
}
