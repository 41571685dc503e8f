//! The OpenAPI specification, generated from the wire types.

use axum::http::header;
use axum::response::IntoResponse;
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa::openapi::extensions::Extensions;
use utoipa::openapi::schema::AnyOfBuilder;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, ObjectBuilder, Ref, RefOr, ResponseBuilder, Schema, Type};

use super::error::ErrorResponse;
use super::{chat, completions, detect, models, probes};

#[derive(OpenApi)]
#[openapi(
    info(title = "icd-server"),
    paths(
        chat::create,
        completions::create,
        detect::create,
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
        if let Some(RefOr::T(success)) = operation.responses.responses.get_mut("200")
            && let Some(stream) = success.content.get_mut("text/event-stream")
        {
            stream.schema = Some(event_schema(&json!(stream.schema), &json!(Ref::from_schema_name("ErrorResponse"))));
        }
        operation.responses.responses.insert("default".into(), error.clone().into());
    }
    api.to_yaml().expect("the specification serialises").replace("x-contentSchema", "contentSchema")
}

/// A server-sent event, whose data is a chunk, an error or `[DONE]`.
fn event_schema(chunk: &Value, error: &Value) -> RefOr<Schema> {
    let text = || ObjectBuilder::new().schema_type(Type::String);
    // utoipa has no field for `contentSchema`.
    let content: Extensions = [("x-contentSchema", json!({"anyOf": [chunk, error]}))].into_iter().collect();
    let data = AnyOfBuilder::new()
        .item(text().enum_values(Some(["[DONE]"])))
        .item(text().content_media_type("application/json").extensions(Some(content)));
    ObjectBuilder::new().property("data", Schema::AnyOf(data.build())).required("data").into()
}

/// This specification.
#[utoipa::path(
    get,
    path = "/openapi.yaml",
    operation_id = "specification",
    security(()),
    responses((status = 200, description = "The specification", body = Object, content_type = "application/yaml"))
)]
pub async fn serve() -> impl IntoResponse {
    static SPECIFICATION: std::sync::LazyLock<String> = std::sync::LazyLock::new(specification);
    ([(header::CONTENT_TYPE, "application/yaml")], SPECIFICATION.as_str())
}
