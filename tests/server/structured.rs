//! Response formats, tool calls and reasoning.

use serde_json::{Value, json};

use crate::streams::{joined, of_choice};
use crate::support::*;

const FAMILIES: [&str; 5] = ["models/llama", "models/llama3", "models/mistral", "models/qwen2", "models/qwen3"];

fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"$ref": "#/$defs/days"}},
        "required": ["city", "days"],
        "additionalProperties": false,
        "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
    })
}

fn assert_fits_schema(json: &str) {
    let value: Value = serde_json::from_str(json).unwrap();
    assert_eq!(value.as_object().unwrap().len(), 2, "{json}");
    assert!(text(&value["city"]).chars().count() <= 6 && (1..=9).contains(&value["days"].as_i64().unwrap()), "{json}");
}

fn with_tools(changes: Value) -> Value {
    let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": schema()}});
    with(&question(json!({"tools": [tool("weather"), tool("tides")], "max_tokens": 200})), changes)
}

/// Tools take many tokens of a tiny vocabulary.
fn roomy(model: &str) -> tempfile::TempDir {
    edited(model, "config.json", json!({"max_position_embeddings": 4096}))
}

fn format_of(schema: Value) -> Value {
    json!({"type": "json_schema", "json_schema": {"name": "s", "schema": schema}})
}

#[test]
fn an_answer_that_stops_fits_its_format() {
    for model in FAMILIES {
        let server = Server::start(&["--model", model]);
        let request = question(json!({"n": 6, "max_tokens": 200, "stop": ["\""], "ignore_eos": true}));
        for choice in items(&server.chat(&with(&request, json!({"response_format": format_of(schema())})))["choices"]) {
            assert_eq!(choice["finish_reason"], "stop");
            assert_fits_schema(text(&choice["message"]["content"]));
        }
        let number =
            server.content(&with(&request, json!({"response_format": format_of(schema()["$defs"]["days"].clone())})));
        assert!((1..=9).contains(&number.parse().unwrap()));
        assert!(server.content(&with(&request, json!({"response_format": {"type": "json_object"}}))).starts_with('{'));
    }
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused() {
    let server = Server::start(&LLAMA);
    for (schema, reason) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}), "uniqueItems"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "cannot be enforced"),
        (json!({"$ref": "file:///schema.json"}), "cannot be enforced"),
        (json!({"description": "a".repeat(300_000)}), "limit on schema size"),
    ] {
        server.post(CHAT, &question(json!({"response_format": format_of(schema)}))).assert_error(400, reason);
    }
}

#[test]
fn a_forced_call_is_valid_and_can_be_sent_back() {
    for model in FAMILIES {
        let folder = roomy(model);
        let server = Server::start(&["--model", path(&folder)]);
        for choice in [json!("required"), json!({"type": "function", "function": {"name": "tides"}})] {
            let request = with_tools(json!({"tool_choice": choice}));
            let whole = server.chat(&request)["choices"][0].clone();
            let call = &whole["message"]["tool_calls"][0];
            assert_eq!((&whole["finish_reason"], &whole["message"]["content"]), (&json!("tool_calls"), &Value::Null));
            assert!(choice.is_string() || call["function"]["name"] == "tides");
            assert_fits_schema(text(&call["function"]["arguments"]));

            let chunks = server.post(CHAT, &with(&request, json!({"stream": true}))).chunks();
            let choices = of_choice(&chunks, 0);
            let first = &choices[1]["delta"]["tool_calls"][0];
            assert!(
                first["index"] == 0 && first["id"].is_string() && first["function"]["name"] == call["function"]["name"]
            );
            assert_eq!(joined(&choices, "/delta/tool_calls/0/function/arguments"), call["function"]["arguments"]);
            assert_eq!(joined(&choices, "/finish_reason"), "tool_calls");

            let cut = server.chat(&with(&request, json!({"max_tokens": 9})))["choices"][0].clone();
            assert_eq!((text(&cut["finish_reason"]), text(&cut["message"]["content"])), ("length", ""));

            let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "Rain."});
            server.chat(&with_tools(
                json!({"messages": [request["messages"][0], whole["message"], result], "max_tokens": 1}),
            ));
        }
    }
}

#[test]
fn each_family_s_own_calls_are_recognised() {
    let call = r#"{"name": "tides", "arguments": {"days": 1}}"#;
    let hermes = format!("<tool_call>\n{call}\n</tool_call>");
    for (model, reply, count) in [
        ("models/llama", format!("{hermes}<|im_end|>"), 1),
        ("models/qwen2", format!("{hermes}\n{hermes}<|im_end|>"), 2),
        ("models/mistral", format!("[TOOL_CALLS][{call}, {call}]</s>"), 2),
        ("models/llama3", format!("<|python_tag|>{}<|eot_id|>", call.replace("arguments", "parameters")), 1),
    ] {
        let rig = Rig::replying(path(&roomy(model)), &reply);
        let calls = |changes| rig.chat(&with_tools(changes))["choices"][0]["message"]["tool_calls"].clone();
        let functions: Vec<_> = items(&calls(json!({}))).iter().map(|call| call["function"].clone()).collect();
        assert_eq!(functions, vec![json!({"name": "tides", "arguments": "{\"days\": 1}"}); count], "{model}");
        assert_eq!(items(&calls(json!({"parallel_tool_calls": false}))).len(), 1);
        assert_eq!(calls(json!({"tool_choice": "none"})), Value::Null);
    }
}

#[test]
fn thinking_goes_in_reasoning_content() {
    let request = question(json!({"max_tokens": 50}));
    let opened_by_template = edited("models/qwen3", "tokenizer_config.json", json!({}));
    std::fs::write(opened_by_template.path().join("chat_template.jinja"), "{{ messages[-1].content }}<think>\n\n")
        .unwrap();
    for (model, reply) in
        [("models/qwen3", "<think>\nAir.</think>\n\nBlue."), (path(&opened_by_template), "Air.</think>Blue.")]
    {
        let rig = Rig::replying(model, &format!("{reply}<|im_end|>"));
        let message = rig.chat(&request)["choices"][0]["message"].clone();
        assert_eq!((text(&message["reasoning_content"]), text(&message["content"])), ("Air.", "Blue."));
        let chunks = rig.post(CHAT, &with(&request, json!({"stream": true}))).chunks();
        let joined = |field| joined(&of_choice(&chunks, 0), field);
        assert_eq!([joined("/delta/reasoning_content"), joined("/delta/content")], ["Air.", "Blue."]);
    }
}
