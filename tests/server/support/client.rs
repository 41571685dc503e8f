use std::io::Write;
use std::net::TcpStream;

use serde_json::Value;

use super::{CHAT, assert_holds, text};

#[derive(Clone)]
pub struct Client {
    pub address: String,
}

pub struct Reply {
    pub status: u16,
    pub body: String,
    headers: Vec<(String, String)>,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    /// Asserts an error of OpenAI's shape that says `part`.
    #[track_caller]
    pub fn assert_error(&self, status: u16, part: &str) {
        assert_eq!(self.status, status, "{}", self.body);
        let error = &serde_json::from_str::<Value>(&self.body).unwrap()["error"];
        assert!(["message", "type", "param", "code"].iter().all(|key| error.get(key).is_some()), "{error}");
        assert_holds(text(&error["message"]), part);
    }

    /// The chunks of a stream, which must hold only `data:` events under 64 KiB, and end with `[DONE]`.
    #[track_caller]
    pub fn chunks(&self) -> Vec<Value> {
        assert_eq!(self.header("content-type"), Some("text/event-stream"), "{}", self.body);
        let events = self.body.strip_suffix("data: [DONE]\n\n").expect("a stream ends with [DONE]");
        let parse = |event: &str| {
            assert!(event.len() < 64 << 10);
            serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()
        };
        events.split_terminator("\n\n").map(parse).collect()
    }
}

impl Client {
    pub fn send(&self, method: &str, route: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        let request = ureq::agent().request(method, &format!("http://{}{route}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.set(name, value));
        let response = ureq::OrAnyStatus::or_any_status(request.send_bytes(body.as_bytes())).unwrap();
        let header = |name: String| (name.clone(), response.header(&name).unwrap().to_owned());
        let (status, headers) = (response.status(), response.headers_names().into_iter().map(header).collect());
        Reply { status, headers, body: std::io::read_to_string(response.into_reader()).unwrap() }
    }

    pub fn get(&self, route: &str) -> Reply {
        self.send("GET", route, &[], "")
    }

    /// Sends no Content-Type, like `curl -d`.
    pub fn post(&self, route: &str, body: &Value) -> Reply {
        self.send("POST", route, &[], &body.to_string())
    }

    #[track_caller]
    pub fn chat(&self, body: &Value) -> Value {
        self.post(CHAT, body).json()
    }

    #[track_caller]
    pub fn content(&self, body: &Value) -> String {
        text(&self.chat(body)["choices"][0]["message"]["content"]).to_owned()
    }

    pub fn connect(&self, bytes: &str) -> TcpStream {
        let mut connection = TcpStream::connect(&self.address).unwrap();
        connection.write_all(bytes.as_bytes()).unwrap();
        connection
    }

    /// Sends a chat request, and reads nothing.
    pub fn open(&self, body: &Value) -> TcpStream {
        let body = body.to_string();
        self.connect(&format!(
            "POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        ))
    }

    pub fn metric(&self, series: &str) -> f64 {
        let metrics = self.get("/metrics").body;
        metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok()).unwrap_or(f64::NAN)
    }
}
