//! The names under which the model is served.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use serde::Serialize;
use utoipa::ToSchema;

use super::error::Result;
use super::{App, State};
use crate::error::Error;

/// Turns contrast off, for gateways that drop unknown request fields.
pub const PLAIN_SUFFIX: &str = ":plain";

#[derive(Serialize, ToSchema)]
pub struct Model {
    id: String,
    object: &'static str,
    created: i64,
    owned_by: &'static str,
    /// The most tokens in a prompt and its answer.
    max_model_len: usize,
}

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<Model>,
}

impl App {
    fn model_names(&self) -> Vec<String> {
        let names = [&self.service.name].into_iter().chain(&self.settings.served_model_name);
        names.flat_map(|name| [name.clone(), format!("{name}{PLAIN_SUFFIX}")]).collect()
    }

    /// The name that a request asked for, if it is one of ours.
    pub(super) fn model_name(&self, asked: Option<String>) -> Result<String, Error> {
        let (asked, served) = (asked.unwrap_or_else(|| self.service.name.clone()), self.model_names());
        if served.contains(&asked) { Ok(asked) } else { Err(Error::UnknownModel { asked, served }) }
    }

    fn model(&self, id: String) -> Model {
        Model {
            id,
            object: "model",
            created: self.started,
            owned_by: "icd-server",
            max_model_len: self.service.context(),
        }
    }
}

/// Lists the model's names. Those that end in `:plain` turn contrast off.
#[utoipa::path(get, path = "/v1/models", operation_id = "list_models", responses((status = 200, description = "The names", body = ModelList)))]
pub async fn list(app: State) -> Json<ModelList> {
    Json(ModelList { object: "list", data: app.model_names().into_iter().map(|id| app.model(id)).collect() })
}

/// Describes one of the model's names.
#[utoipa::path(
    get,
    path = "/v1/models/{model}",
    operation_id = "retrieve_model",
    params(("model" = String, Path)),
    responses((status = 200, description = "The model", body = Model))
)]
pub async fn retrieve(app: State, name: Result<Path<String>, PathRejection>) -> Result<Json<Model>> {
    Ok(Json(app.model(app.model_name(Some(name.map(|name| name.0).unwrap_or_default()))?)))
}
