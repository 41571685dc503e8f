//! Turns a conversation into a prompt. What the chat template would drop or refuse is written into the messages.

use serde_json::{Map, Value, json};

use super::message::{Document, Message, Role, Tool, ToolCall};
use super::reply::{CallFormat, HERMES_CLOSER, MISTRAL_ID_LENGTH};
use super::template::{ChatTemplate, spaced_json};
use super::tokenizer::Tokenizer;

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub documents: Vec<Document>,
    /// More variables for the template.
    pub variables: Map<String, Value>,
}

impl Conversation {
    pub fn of_question(question: impl Into<String>) -> Self {
        Self { messages: vec![Message::new(Role::User, question)], ..Self::default() }
    }

    /// Adds an instruction after the caller's own, which it never replaces.
    pub fn instruct(&mut self, instruction: &str) {
        match self.messages.iter_mut().take_while(|message| message.is_instruction()).last() {
            Some(message) => message.edit_text(|text| format!("{text}\n\n{instruction}")),
            None => self.messages.insert(0, Message::new(Role::System, instruction)),
        }
    }

    /// The prompt, for [`Tokenizer::encode`]. Only the template's own text can hold control tokens.
    pub fn render(mut self, template: &ChatTemplate, tokenizer: &Tokenizer) -> Result<String, minijinja::Error> {
        let abilities = template.abilities;
        if !abilities.documents {
            self.write_in_documents();
        }
        if !abilities.tools {
            self.write_in_tools();
        }
        if !abilities.system {
            self.move_instructions_to_user_turns();
        }
        let message = |message: &Message| {
            let role =
                if message.role == Role::Developer && !abilities.developer { Role::System } else { message.role };
            template_message(message, role, abilities.call_format)
        };
        let mut variables = Value::Object(self.variables);
        variables["messages"] = self.messages.iter().map(message).collect();
        if !self.tools.is_empty() {
            variables["tools"] = json!(self.tools);
        }
        if !self.documents.is_empty() {
            let documents = self.documents.iter().map(Document::title_and_text);
            variables["documents"] = documents.map(|(title, text)| json!({"title": title, "text": text})).collect();
        }
        template.render(escape(variables, tokenizer))
    }

    fn write_in_documents(&mut self) {
        let passages: String = self.documents.drain(..).map(|document| document.passage() + "\n\n").collect();
        match self.messages.iter_mut().rfind(|message| message.role == Role::User) {
            _ if passages.is_empty() => {}
            Some(question) => question.edit_text(|text| passages + &text),
            None => self.messages.push(Message::new(Role::User, passages.trim_end())),
        }
    }

    fn write_in_tools(&mut self) {
        let opener = CallFormat::Hermes.opener();
        if !self.tools.is_empty() {
            let tools: String = self.tools.drain(..).map(|tool| spaced_json(&tool) + "\n").collect();
            self.instruct(&format!(
                "You can call these functions:\n<tools>\n{tools}</tools>\nTo call one, write:\n{opener}\n\
                 {{\"name\": <function name>, \"arguments\": <JSON object>}}\n{HERMES_CLOSER}"
            ));
        }
        let written = self.messages.chunk_by(|a, b| a.role == Role::Tool && b.role == Role::Tool).map(|run| {
            if run[0].role == Role::Tool {
                let results = run.iter().map(|result| format!("<tool_response>\n{}\n</tool_response>", result.text()));
                return Message::new(Role::User, results.collect::<Vec<_>>().join("\n"));
            }
            let calls = run[0]
                .calls()
                .iter()
                .map(|call| format!("{opener}\n{}\n{HERMES_CLOSER}", spaced_json(&function_of(call))));
            let lines: Vec<_> = [run[0].text()].into_iter().filter(|text| !text.is_empty()).chain(calls).collect();
            let mut message = Message { tool_calls: None, ..run[0].clone() };
            message.edit_text(|_| lines.join("\n"));
            message
        });
        self.messages = written.collect();
    }

    fn move_instructions_to_user_turns(&mut self) {
        let mut pending = String::new();
        self.messages.retain_mut(|message| {
            if message.is_instruction() {
                pending += &(message.text() + "\n\n");
            } else if message.role == Role::User {
                message.edit_text(|text| std::mem::take(&mut pending) + &text);
            }
            !message.is_instruction()
        });
        match self.messages.last_mut() {
            _ if pending.is_empty() => {}
            Some(last) if last.role == Role::User => last.edit_text(|text| format!("{text}\n\n{}", pending.trim_end())),
            _ => self.messages.push(Message::new(Role::User, pending.trim_end())),
        }
    }
}

/// Templates take arguments as an object, where the API carries them as text.
fn function_of(call: &ToolCall) -> Value {
    let arguments = serde_json::from_str(&call.function.arguments).unwrap_or_else(|_| json!(call.function.arguments));
    json!({"name": call.function.name, "arguments": arguments})
}

fn template_message(message: &Message, role: Role, format: CallFormat) -> Value {
    let id = |id: &str| match format {
        // Mistral's templates refuse ids of any other length.
        CallFormat::Mistral => {
            let padded: Vec<char> = format!("{id:0>MISTRAL_ID_LENGTH$}").chars().collect();
            padded[padded.len() - MISTRAL_ID_LENGTH..].iter().collect()
        }
        _ => id.to_owned(),
    };
    let call = |call: &ToolCall| json!({"id": id(&call.id), "type": call.kind.unwrap_or_default(), "function": function_of(call)});
    let calls: Vec<_> = message.calls().iter().map(call).collect();
    let fields = [
        ("role", json!(role)),
        ("content", json!(message.text())),
        ("name", json!(message.name)),
        ("reasoning_content", json!(message.reasoning_content)),
        ("tool_calls", json!(Some(calls).filter(|calls| !calls.is_empty()))),
        ("tool_call_id", json!(message.tool_call_id.as_deref().map(id))),
    ];
    fields.into_iter().filter(|(_, value)| !value.is_null()).collect()
}

fn escape(value: Value, tokenizer: &Tokenizer) -> Value {
    match value {
        Value::String(text) => tokenizer.escape(&text).into(),
        Value::Array(items) => items.into_iter().map(|item| escape(item, tokenizer)).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .map(|(key, value)| (tokenizer.escape(&key).into_owned(), escape(value, tokenizer)))
            .collect(),
        other => other,
    }
}
