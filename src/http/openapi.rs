//! The OpenAPI specification, generated from the wire types.

use axum::http::header;
use axum::response::IntoResponse;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};

use super::error::ErrorResponse;
use super::{chat, completions, models, probes};

#[derive(OpenApi)]
#[openapi(
    info(title = "icd-server"),
    paths(
        chat::create,
        completions::create,
        models::list,
        models::retrieve,
        probes::health,
        probes::ready,
        probes::metrics,
        serve
    ),
    components(schemas(ErrorResponse)),
    security((), ("api_key" = []))
)]
struct Api;

pub fn specification() -> String {
    let mut api = Api::openapi();
    let key = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    api.components.get_or_insert_default().add_security_scheme("api_key", key);
    let error = Content::new(Some(Ref::from_schema_name("ErrorResponse")));
    let error = ResponseBuilder::new().description("An error").content("application/json", error).build();
    for operation in api.paths.paths.values_mut().flat_map(|path| path.get.iter_mut().chain(&mut path.post)) {
        operation.tags = None;
        operation.responses.responses.insert("default".into(), error.clone().into());
    }
    api.to_yaml().expect("the specification serialises")
}

/// This specification.
#[utoipa::path(
    get,
    path = "/openapi.yaml",
    operation_id = "specification",
    security(()),
    responses((status = 200, description = "The specification", body = String, content_type = "application/yaml"))
)]
pub async fn serve() -> impl IntoResponse {
    static SPECIFICATION: std::sync::LazyLock<String> = std::sync::LazyLock::new(specification);
    ([(header::CONTENT_TYPE, "application/yaml")], SPECIFICATION.as_str())
}
