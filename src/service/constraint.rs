//! Turns `response_format` and `tool_choice` into a grammar.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::Service;
use crate::decode::grammar::{Form, Grammar, GrammarCompiler};
use crate::error::{Error, Result, require};
use crate::text::message::Tool;

const MAX_SCHEMA_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Clone, Debug, Deserialize, ToSchema)]
pub struct NamedSchema {
    #[schema(value_type = Option<Object>)]
    schema: Option<Map<String, Value>>,
}

#[derive(Clone, Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected none, auto, required, or {type: function, function: {name}}")]
pub enum ToolChoice {
    Mode(ToolMode),
    Named { function: FunctionName },
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ToolMode {
    None,
    Auto,
    Required,
}

#[derive(Clone, Debug, Deserialize, ToSchema)]
pub struct FunctionName {
    name: String,
}

/// The tools that an answer may call, and whether it must call one.
pub fn callable<'a>(tools: &'a [Tool], choice: Option<&ToolChoice>) -> Result<(Vec<&'a Tool>, bool)> {
    let (tools, forced): (Vec<_>, _) = match choice {
        Some(ToolChoice::Mode(ToolMode::None)) => (Vec::new(), false),
        None | Some(ToolChoice::Mode(ToolMode::Auto)) => (tools.iter().collect(), false),
        Some(ToolChoice::Mode(ToolMode::Required)) => (tools.iter().collect(), true),
        Some(ToolChoice::Named { function }) => {
            (tools.iter().filter(|t| t.function.name == function.name).collect(), true)
        }
    };
    require!(!(forced && tools.is_empty()), "tool_choice", "asks for a tool that `tools` does not hold");
    Ok((tools, forced))
}

fn object_schema(mut schema: Map<String, Value>) -> Map<String, Value> {
    schema.entry("type").or_insert("object".into());
    schema
}

impl Service {
    /// The grammar that an answer must follow, if any. Under a format, it may still call a tool instead.
    pub(super) fn grammar(
        &self,
        format: Option<ResponseFormat>,
        tools: &[&Tool],
        forced: bool,
    ) -> Result<Option<Grammar>> {
        let answer = match format {
            _ if forced => None,
            None | Some(ResponseFormat::Text) => return Ok(None),
            Some(ResponseFormat::JsonSchema { json_schema: NamedSchema { schema: Some(schema) } }) => Some(schema),
            Some(_) => Some(object_schema(Map::new())),
        };
        let answer = answer.map(|schema| Form { schema, ..Form::default() });
        let forms: Vec<_> = answer.into_iter().chain(tools.iter().map(|tool| self.call_form(tool))).collect();
        let param = if forced { "tools" } else { "response_format" };
        let bytes: usize = forms.iter().map(|form| json!(form.schema).to_string().len()).sum();
        require!(bytes <= MAX_SCHEMA_BYTES, param, "the limit on schema size is {MAX_SCHEMA_BYTES} bytes");

        let pieces = &self.tokenizer().pieces()[..self.prompter.vocabulary];
        let compiler = self.grammars.get_or_init(|| GrammarCompiler::new(pieces, &self.defaults.end_tokens));
        let compiled = compiler.as_ref().map_err(|error| Error::invalid(param, error))?.compile(forms);
        // Later lines quote the grammar that we built around the schema.
        let reason = |error: anyhow::Error| error.to_string().lines().next().unwrap_or_default().to_owned();
        compiled
            .map(Some)
            .map_err(|error| Error::invalid(param, format!("the schema cannot be enforced: {}", reason(error))))
    }

    fn call_form(&self, tool: &Tool) -> Form {
        let (format, tokenizer) = (self.prompter.original.template.abilities.call_format, self.tokenizer());
        let control = tokenizer.id_of(format.opener()).filter(|&token| tokenizer.piece(token).is_control);
        let (before, after) = format.around_arguments(&tool.function.name);
        let mut schema = object_schema(tool.function.parameters.clone().unwrap_or_default());
        if schema
            .keys()
            .all(|key| matches!(key.as_str(), "type" | "properties" | "required" | "title" | "description" | "$defs"))
        {
            // A function takes only the arguments that it declares.
            schema.insert("additionalProperties".into(), false.into());
        }
        Form {
            control,
            before: if control.is_some() { before } else { [format.opener(), &before].concat() },
            schema,
            after,
        }
    }
}
