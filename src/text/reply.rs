//! Splits a model's reply, as it arrives, into reasoning, content and tool calls.

use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::message::FunctionCall;
use super::scanner::Scanner;

pub const THINK_OPENER: &str = "<think>";
pub const THINK_CLOSER: &str = "</think>";
pub(super) const HERMES_CLOSER: &str = "</tool_call>";
pub const MISTRAL_ID_LENGTH: usize = 9;

/// How a family writes tool calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CallFormat {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`: Qwen, and templates that know no tools.
    #[default]
    Hermes,
    /// `[TOOL_CALLS][{"name": …, "arguments": …}]`, or `[TOOL_CALLS]name[ARGS]{…}`.
    Mistral,
    /// A reply that is only `{"name": …, "parameters": …}`, perhaps after `<|python_tag|>`.
    Llama,
}

impl CallFormat {
    pub fn opener(self) -> &'static str {
        match self {
            Self::Hermes => "<tool_call>",
            Self::Mistral => "[TOOL_CALLS]",
            Self::Llama => "<|python_tag|>",
        }
    }

    /// What a call to `name` holds between the opener and its arguments, and after them.
    pub fn around_arguments(self, name: &str) -> (String, &'static str) {
        let name = serde_json::Value::from(name);
        match self {
            Self::Hermes => (format!("\n{{\"name\": {name}, \"arguments\": "), "}"),
            Self::Mistral => (format!("[{{\"name\": {name}, \"arguments\": "), "}]"),
            Self::Llama => (format!("{{\"name\": {name}, \"parameters\": "), "}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Reasoning(String),
    Content(String),
    Call(FunctionCall),
}

/// Where in a reply the next text falls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Section {
    /// Before the first word, which may open reasoning.
    Start,
    Reasoning,
    #[default]
    Content,
    /// After an opener.
    Call,
    /// In JSON that is a call only if it names a tool.
    BareCall,
}

/// What to expect of a reply.
#[derive(Clone, Default)]
pub struct ReplyShape {
    pub first: Section,
    pub format: CallFormat,
    /// The tools that may be called. With none, a call is only text.
    pub tools: Arc<[String]>,
    pub single_call: bool,
    /// The reply can only be a call, so one that is cut short is not content.
    pub forced: bool,
}

pub struct ReplyParser {
    shape: ReplyShape,
    section: Section,
    scanner: Scanner,
    /// Text whose meaning is not known yet.
    pending: String,
    /// Set after a marker, whose following blank lines are layout.
    skip_blanks: bool,
    has_content: bool,
    has_call: bool,
    parts: Vec<Part>,
}

impl ReplyParser {
    pub fn new(shape: ReplyShape) -> Self {
        let (scanner, pending, parts) = Default::default();
        Self {
            section: shape.first,
            shape,
            scanner,
            pending,
            skip_blanks: false,
            has_content: false,
            has_call: false,
            parts,
        }
    }

    /// Whether this control token marks a part, and so must be pushed as text.
    pub fn reads(&self, control: &[u8]) -> bool {
        let is_among = |markers: &[&str]| markers.iter().any(|marker| marker.as_bytes() == control);
        match self.section {
            Section::Start | Section::Reasoning if is_among(&[THINK_OPENER, THINK_CLOSER]) => true,
            _ => !self.shape.tools.is_empty() && is_among(&[self.shape.format.opener(), HERMES_CLOSER, "[ARGS]"]),
        }
    }

    pub fn has_call(&self) -> bool {
        self.has_call
    }

    /// Returns the parts that `text` settles. With `last`, nothing stays held back.
    pub fn push(&mut self, text: &str, last: bool) -> Vec<Part> {
        let mut unread = Some(text.to_owned());
        while let Some(text) = unread {
            let text = if self.skip_blanks { text.trim_start() } else { &text };
            self.skip_blanks &= text.is_empty();
            unread = self.read(text, last);
        }
        std::mem::take(&mut self.parts)
    }

    /// Reads within the current section. If that ends, returns the text left for the next.
    fn read(&mut self, text: &str, last: bool) -> Option<String> {
        let (format, may_call) = (self.shape.format, !self.shape.tools.is_empty());
        match self.section {
            Section::Start => {
                self.pending += text;
                if let Some(thought) = self.pending.trim_start().strip_prefix(THINK_OPENER).map(str::to_owned) {
                    self.pending.clear();
                    return self.enter(Section::Reasoning, Some(thought));
                }
                (last || !THINK_OPENER.starts_with(self.pending.trim_start())).then(|| {
                    self.section = Section::Content;
                    std::mem::take(&mut self.pending)
                })
            }
            Section::Reasoning => {
                let (thought, after) = self.scan(text, Some(THINK_CLOSER), last);
                self.parts.extend((!thought.is_empty()).then_some(Part::Reasoning(thought)));
                self.enter(Section::Content, after)
            }
            Section::Content
                if may_call
                    && format == CallFormat::Llama
                    && !self.has_content
                    && text.trim_start().starts_with('{') =>
            {
                self.enter(Section::BareCall, Some(text.to_owned()))
            }
            Section::Content => {
                let (content, after) = self.scan(text, may_call.then(|| format.opener()), last);
                if !self.shape.forced {
                    self.add_content(content);
                }
                self.enter(Section::Call, after)
            }
            Section::Call | Section::BareCall => {
                let closer = match format {
                    _ if self.section == Section::BareCall => None,
                    CallFormat::Hermes => Some(HERMES_CLOSER),
                    _ => Some(format.opener()),
                };
                let (body, after) = self.scan(text, closer, last);
                self.pending += &body;
                let unfinished = |body| serde_json::from_str::<IgnoredAny>(body).is_err_and(|error| error.is_eof());
                if after.is_some() && unfinished(&self.pending) {
                    // The marker is inside one of the arguments.
                    self.pending += closer.unwrap_or_default();
                    return after;
                }
                if after.is_some() || last {
                    self.settle_call(after.is_some() && format == CallFormat::Hermes);
                }
                self.enter(if format == CallFormat::Hermes { Section::Content } else { Section::Call }, after)
            }
        }
    }

    fn scan(&mut self, text: &str, marker: Option<&str>, last: bool) -> (String, Option<String>) {
        let (clear, after) = self.scanner.push(text, marker.as_slice());
        (if last { clear + &self.scanner.flush() } else { clear }, after)
    }

    fn enter(&mut self, section: Section, text: Option<String>) -> Option<String> {
        if text.is_some() {
            (self.section, self.skip_blanks) = (section, true);
        }
        text
    }

    fn add_content(&mut self, content: String) {
        self.has_content |= !content.trim().is_empty();
        self.parts.extend((!content.is_empty()).then_some(Part::Content(content)));
    }

    /// Text that only looked like a call goes out as content.
    fn settle_call(&mut self, closed: bool) {
        let body = std::mem::take(&mut self.pending);
        let Some(calls) = parse_calls(&body).filter(|calls| calls.iter().all(|c| self.shape.tools.contains(&c.name)))
        else {
            if self.shape.forced {
                return;
            }
            let opener = if self.section == Section::Call { self.shape.format.opener() } else { "" };
            return self.add_content([opener, &body, if closed { HERMES_CLOSER } else { "" }].concat());
        };
        for call in calls {
            if !(self.shape.single_call && self.has_call) {
                self.has_call = true;
                self.parts.push(Part::Call(call));
            }
        }
    }
}

fn parse_calls(body: &str) -> Option<Vec<FunctionCall>> {
    #[derive(Deserialize)]
    struct Written<'a> {
        name: String,
        /// Kept as written, so that long numbers survive.
        #[serde(borrow, alias = "parameters")]
        arguments: Option<&'a RawValue>,
    }
    let written = serde_json::from_str(body).or_else(|_| serde_json::from_str(body).map(|one| vec![one])).ok();
    let written: Vec<Written> = written.or_else(|| {
        let (name, arguments) = body.split_once("[ARGS]")?;
        Some(vec![Written { name: name.trim().to_owned(), arguments: serde_json::from_str(arguments).ok()? }])
    })?;
    let call = |Written { name, arguments }| {
        let arguments = arguments.map_or("{}", RawValue::get);
        arguments.starts_with('{').then(|| FunctionCall { name, arguments: arguments.to_owned() })
    };
    written.into_iter().map(call).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses `reply` in pieces of every size, and returns the parts, which must not depend on it.
    fn parse(format: CallFormat, reply: &str) -> (String, String, Vec<String>) {
        let characters: Vec<char> = reply.chars().collect();
        let in_pieces = |size: usize| {
            let shape =
                ReplyShape { first: Section::Start, format, tools: ["f".into()].into(), ..ReplyShape::default() };
            let mut parser = ReplyParser::new(shape);
            let mut parts: Vec<_> =
                characters.chunks(size).flat_map(|c| parser.push(&String::from_iter(c), false)).collect();
            parts.extend(parser.push("", true));
            let mut joined = (String::new(), String::new(), Vec::new());
            for part in parts {
                match part {
                    Part::Reasoning(text) => joined.0 += &text,
                    Part::Content(text) => joined.1 += &text,
                    Part::Call(call) => joined.2.push(call.name + &call.arguments),
                }
            }
            joined
        };
        (2..=characters.len()).for_each(|size| assert_eq!(in_pieces(size), in_pieces(1), "in pieces of {size}"));
        in_pieces(1)
    }

    #[test]
    fn each_family_s_calls_are_found() {
        let call = r#"{"name": "f", "arguments": {"x": "é</tool_call>"}}"#;
        for (format, reply, count) in [
            (CallFormat::Hermes, format!("<tool_call>\n{call}\n</tool_call>\n<tool_call>{call}"), 2),
            (CallFormat::Mistral, format!("[TOOL_CALLS] [{call}, {call}]"), 2),
            (CallFormat::Mistral, r#"[TOOL_CALLS]f[ARGS]{"x": "é</tool_call>"}"#.repeat(2), 2),
            (CallFormat::Llama, call.replace("arguments", "parameters"), 1),
            (CallFormat::Llama, format!("<|python_tag|>{call}"), 1),
        ] {
            assert_eq!(
                parse(format, &reply),
                (String::new(), String::new(), vec![r#"f{"x": "é</tool_call>"}"#.into(); count])
            );
        }
    }

    #[test]
    fn reasoning_is_set_apart() {
        let parts =
            parse(CallFormat::Hermes, "<think>\nA < B.</think>\n\nYes.<tool_call>{\"name\": \"f\"}</tool_call>");
        assert_eq!(parts, ("A < B.".into(), "Yes.".into(), vec!["f{}".into()]));
    }

    #[test]
    fn what_only_looks_like_markup_stays_content() {
        for (format, reply) in [
            (CallFormat::Hermes, " <thin ice> and <think>"),
            (CallFormat::Hermes, "<tool_call>{broken</tool_call>"),
            (CallFormat::Hermes, r#"See <tool_call>{"name": "unknown"}"#),
            (CallFormat::Llama, r#"{"answer": 42}"#),
        ] {
            assert_eq!(parse(format, reply), (String::new(), reply.into(), vec![]));
        }
    }
}
