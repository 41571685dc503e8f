//! Reads JSON request bodies, whatever their Content-Type says.

use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{BodyDataStream, Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::sync::OwnedSemaphorePermit;
use tower_http::timeout::TimeoutError;

use super::App;
use super::error::{ErrorResponse, Result};
use crate::engine::Admission;
use crate::error::Error;
use crate::service::off_thread;

/// How long the body of a refused request is still read, and thrown away.
const LINGER: Duration = Duration::from_secs(3);

/// A request's body, not yet parsed.
pub struct Body(Bytes, OwnedSemaphorePermit);

impl FromRequest<Arc<App>> for Body {
    type Rejection = ErrorResponse;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let too_large = || {
            let message = format!("The body is over the limit of {} MiB (max_body_mb).", app.settings.max_body_mb);
            ErrorResponse::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
        };
        let declared = request.headers().get(header::CONTENT_LENGTH).and_then(|len| len.to_str().ok()?.parse().ok());
        if declared.is_some_and(|len: usize| len > app.settings.max_body_bytes()) {
            return Err(too_large());
        }
        let bytes = Bytes::from_request(request, app).await.map_err(|rejection| {
            let mut causes = std::iter::successors(rejection.source(), |&cause| cause.source());
            match rejection.status() {
                StatusCode::PAYLOAD_TOO_LARGE => too_large(),
                _ if causes.any(|cause| cause.is::<TimeoutError>()) => {
                    let message = format!("The body stalled for {} seconds (idle_timeout).", app.settings.idle_timeout);
                    ErrorResponse::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
                }
                status => ErrorResponse::new(status, "unreadable_body", rejection.body_text()),
            }
        })?;
        Ok(Self(bytes, Admission::Refuse.enter(&app.preparing, 1, app.service.engine.limits().waiting).await?))
    }
}

impl Body {
    /// Parses the body and runs `prepare` on it off the async threads.
    pub async fn prepare<T: Send + 'static>(
        self,
        prepare: impl FnOnce(Fields) -> Result<T, Error> + Send + 'static,
    ) -> Result<T> {
        let parse_and_prepare = move || {
            let Self(bytes, _place) = self;
            let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
            let invalid =
                |error| Error::Invalid { param: None, message: format!("The body is not a JSON object: {error}") };
            let mut fields: Map<String, Value> = serde_json::from_slice(json).map_err(invalid)?;
            fields.retain(|_, value| !value.is_null());
            prepare(Fields(fields))
        };
        Ok(off_thread(parse_and_prepare).await?)
    }
}

/// A body's fields, less the null ones.
pub struct Fields(pub Map<String, Value>);

impl Fields {
    /// Reads the fields that `T` knows. An error names the one at fault.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_path_to_error::deserialize(&self.0).map_err(|error| {
            let (path, problem) = (error.path().to_string(), error.into_inner().to_string());
            let missing = problem.strip_prefix("missing field `").and_then(|rest| rest.strip_suffix('`'));
            match missing {
                Some(name) if path == "." => Error::invalid(name, "is required"),
                _ => Error::invalid(&path, problem),
            }
        })
    }
}

/// A body that is read to its end even if no one wants it.
struct Lingering(Option<BodyDataStream>);

impl Drop for Lingering {
    fn drop(&mut self) {
        if let (Some(rest), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(tokio::time::timeout(LINGER, rest.try_for_each(|_| async { Ok(()) })));
        }
    }
}

/// Closing a socket with unread data resets it, and a client that is still sending never sees why it was refused.
pub async fn linger(request: Request) -> Request {
    if request.body().is_end_stream() {
        return request;
    }
    let next = |mut body: Lingering| async move {
        let piece = body.0.as_mut()?.next().await;
        body.0.take_if(|_| piece.is_none());
        Some((piece?, body))
    };
    request.map(|body| axum::body::Body::from_stream(stream::unfold(Lingering(Some(body.into_data_stream())), next)))
}
