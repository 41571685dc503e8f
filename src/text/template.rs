//! A model's chat template, rendered as transformers renders it.

use std::fmt::Write;
use std::io;

use anyhow::{Context, Result};
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use serde_json::{Map, Value, json};

use super::reply::CallFormat;
use crate::files::Papers;

/// For base models, which have none.
const PLAIN_TEMPLATE: &str = "{{ bos_token }}{% for message in messages %}{{ message.role | capitalize }}: \
    {{ message.content }}\n\n{% endfor %}Assistant:";
/// Where a base model, having answered, would go on to write the next question.
const PLAIN_STOP: &str = "\n\nUser:";

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// `bos_token`, `eos_token` and the like.
    named_tokens: Map<String, Value>,
    pub abilities: Abilities,
    /// Ends an answer where the model has no token for it.
    pub stop: Option<&'static str>,
}

/// What a template writes out, found by trying it. The rest it would drop or refuse.
#[derive(Clone, Copy, Default)]
pub struct Abilities {
    pub system: bool,
    pub developer: bool,
    pub documents: bool,
    pub tools: bool,
    pub reasons: bool,
    pub call_format: CallFormat,
}

impl ChatTemplate {
    /// A model's template, or a plain one if it has none.
    pub fn load(papers: &Papers) -> Result<Self> {
        let mut settings: Map<String, Value> = papers.optional_json("special_tokens_map.json")?;
        settings.extend(papers.optional_json::<Map<_, _>>("tokenizer_config.json")?);
        let spelling = |token: &Value| token.as_str().or(token["content"].as_str()).map(Value::from);
        let named = settings.iter().filter(|(name, _)| name.ends_with("_token"));
        let named_tokens = named.filter_map(|(name, token)| Some((name.clone(), spelling(token)?))).collect();
        let file = "chat_template.jinja";
        let source = match settings.get("chat_template") {
            _ if papers.has(file) => Some(papers.text(file)?),
            Some(Value::Array(named)) => named
                .iter()
                .find(|one| one["name"] == "default")
                .and_then(|one| one["template"].as_str())
                .map(Into::into),
            other => other.and_then(Value::as_str).map(Into::into),
        };
        Self::new(source.as_deref(), named_tokens).context("the chat template")
    }

    fn new(source: Option<&str>, named_tokens: Map<String, Value>) -> Result<Self> {
        let stop = source.is_none().then_some(PLAIN_STOP);
        // `generation` blocks only mark what training should mask. Jinja reads every line ending as a newline.
        let source = fancy_regex::Regex::new(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})")?
            .replace_all(&source.unwrap_or(PLAIN_TEMPLATE).replace("\r\n", "\n"), "${1}with")
            .into_owned();
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_function("strftime_now", strftime_now);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        environment.add_template_owned("chat", source.clone())?;
        let mut template = Self { environment, named_tokens, abilities: Abilities::default(), stop };
        template.render(json!({"messages": [{"role": "user", "content": "Hello"}]}))?;
        template.abilities = template.probe(&source);
        Ok(template)
    }

    /// Whether this is the plain template, standing in for a model that has none.
    pub fn is_stand_in(&self) -> bool {
        self.stop.is_some()
    }

    pub fn named_token(&self, name: &str) -> Option<&str> {
        self.named_tokens.get(name)?.as_str()
    }

    /// Renders an object of variables, `messages` among them, up to the start of the assistant's turn.
    pub(super) fn render(&self, variables: Value) -> Result<String, Error> {
        let mut context = self.named_tokens.clone();
        context.extend([("tools".into(), Value::Null), ("documents".into(), Value::Null)]);
        context.insert("add_generation_prompt".into(), true.into());
        if let Value::Object(variables) = variables {
            context.extend(variables);
        }
        self.environment.get_template("chat")?.render(context)
    }

    fn probe(&self, source: &str) -> Abilities {
        let writes = |variables, marks: &[&str]| {
            self.render(variables).is_ok_and(|prompt| marks.iter().all(|mark| prompt.contains(mark)))
        };
        let user = json!({"role": "user", "content": "Hello"});
        let writes_role = |role| writes(json!({"messages": [{"role": role, "content": "mark_a"}, user]}), &["mark_a"]);
        let tool =
            json!({"name": "mark_a", "description": "A tool.", "parameters": {"type": "object", "properties": {}}});
        let call = json!({"id": "123456789", "type": "function", "function": {"name": "mark_b", "arguments": {}}});
        let round_trip = json!({
            "tools": [{"type": "function", "function": tool}],
            "messages": [
                user,
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "123456789", "content": "mark_c"},
            ],
        });
        let tools = writes(round_trip.clone(), &["mark_a", "mark_b", "mark_c"]);
        let shown = |format: &CallFormat| !tools || writes(round_trip.clone(), &[format.opener()]);
        Abilities {
            system: writes_role("system"),
            // Many templates print any role, whether or not the model has met it.
            developer: source.contains("developer") && writes_role("developer"),
            documents: writes(json!({"messages": [user], "documents": [{"title": "", "text": "mark_a"}]}), &["mark_a"]),
            tools,
            reasons: source.contains("</think>") || source.contains("<think>"),
            call_format: [CallFormat::Hermes, CallFormat::Mistral].into_iter().find(shown).unwrap_or(CallFormat::Llama),
        }
    }
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format)).map_err(failure)?;
    Ok(text)
}

fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    match options.get::<Option<usize>>("indent")? {
        Some(indent) => write_json(&value, PrettyFormatter::with_indent(" ".repeat(indent).as_bytes())),
        None => write_json(&value, PythonSpacing),
    }
    .map_err(failure)
}

/// JSON on one line, spaced as Python writes it and models have read it.
pub(super) fn spaced_json(value: &impl Serialize) -> String {
    write_json(value, PythonSpacing).expect("our types serialise")
}

fn write_json(value: &impl Serialize, formatter: impl Formatter) -> serde_json::Result<String> {
    let mut bytes = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

struct PythonSpacing;

impl Formatter for PythonSpacing {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
