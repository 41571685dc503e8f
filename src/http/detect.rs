//! `/v1/detect`.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;

use super::State;
use super::body::Body;
use super::error::Result;
use crate::engine::Admission;
use crate::service::detection::{Detection, Query};
use crate::service::off_thread;

#[derive(Deserialize)]
struct Named {
    model: Option<String>,
}

/// Marks the tokens of a text that its source does not support or, with no source, that the model doubts.
#[utoipa::path(
    post,
    path = "/v1/detect",
    operation_id = "detect",
    request_body(content = Query, example = json!({"source": "Ada was born in London.", "text": "She was born in Paris."})),
    responses((status = 200, description = "A score for each token, and the flagged spans", body = Detection))
)]
pub async fn create(app: State, body: Body) -> Result<Response> {
    let shared = app.0.clone();
    let query = body.prepare(move |fields| {
        let model = fields.read::<Named>()?.model;
        shared.model_name(model.filter(|name| Some(name.as_str()) != shared.service.detector_name()))?;
        // Ignoring a misspelt source would answer a different question without a word.
        for name in ["context", "sources", "document", "documents", "knowledge", "passage"] {
            let meant = if name == "context" { "contexts" } else { "source" };
            crate::error::require!(!fields.0.contains_key(name), name, "is not a field; did you mean `{meant}`?");
        }
        fields.read()
    });
    let detection = app.service.detect(query.await?, Admission::Refuse).await?;
    Ok(off_thread(move || Ok(Json(detection).into_response())).await?)
}
