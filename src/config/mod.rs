//! Settings. Each is declared once, and is a flag, an `ICD_*` variable and a key of the TOML file.

mod layers;

use std::net::IpAddr;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use clap::{Args, ValueEnum};
pub use layers::{Layers, variable, with_variables};
use serde::{Deserialize, Serialize};

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

/// Declares a set of choices, spelt in lower case in flags and files alike.
macro_rules! choices {
    ($name:ident { $($(#[$doc:meta])* $variant:ident),* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        pub enum $name { $($(#[$doc])* $variant),* }
    };
}

choices!(Quant { Auto, None, Q8, Q4 });
choices!(Dtype { Auto, Bf16, F16, F32 });
choices!(EngineKind { Auto, Native, Mistralrs });
choices!(DetectorLayout { Auto, Lettuce, Pair });
choices!(LogFormat { Text, Json });

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Device {
    Auto,
    Cpu,
    Cuda(usize),
}

impl std::str::FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => text
                .strip_prefix("cuda:")
                .and_then(|n| n.parse().ok())
                .map(Self::Cuda)
                .ok_or("must be auto, cpu, cuda or cuda:N"),
        }
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Auto => write!(out, "auto"),
            Self::Cpu => write!(out, "cpu"),
            Self::Cuda(index) => write!(out, "cuda:{index}"),
        }
    }
}

impl TryFrom<String> for Device {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Device> for String {
    fn from(device: Device) -> Self {
        device.to_string()
    }
}

/// Declares a number that is checked wherever it is read.
macro_rules! checked_number {
    ($(#[$doc:meta])* $name:ident, $valid:expr, $rule:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(try_from = "f64")]
        pub struct $name(pub f64);

        impl TryFrom<f64> for $name {
            type Error = &'static str;

            fn try_from(value: f64) -> Result<Self, Self::Error> {
                let valid: fn(f64) -> bool = $valid;
                if valid(value) { Ok(Self(value)) } else { Err($rule) }
            }
        }

        impl std::str::FromStr for $name {
            type Err = &'static str;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.trim().parse::<f64>().map_err(|_| $rule)?.try_into()
            }
        }
    };
}

checked_number!(
    /// A share or a probability, such as the plausibility cut.
    Fraction, |value| (0.0..=1.0).contains(&value), "must be a number from 0 to 1"
);
checked_number!(
    /// The weight of the original model in the contrast.
    Beta, |value| value > 0.0 && value <= 100.0, "must be a number above 0, up to 100"
);

/// The models, and the engine that runs them.
#[derive(Clone, Debug, Args, Serialize, Deserialize)]
#[command(next_help_heading = "Model")]
pub struct ModelSettings {
    /// The original model: a Hugging Face id, a folder, a GGUF file, or `owner/name:file.gguf`
    #[arg(long, value_name = "ID|DIR", default_value = DEFAULT_MODEL)]
    pub model: String,
    /// A PEFT LoRA adapter for the original model. The weak model has it too, unless --weak-model is set
    #[arg(long, value_name = "ID|DIR")]
    pub adapter: Option<String>,
    /// A separate checkpoint as the weak model, with the same tokenizer
    #[arg(long, value_name = "ID|DIR")]
    pub weak_model: Option<String>,
    /// A PEFT LoRA adapter that makes the weak model hallucinate
    #[arg(long, value_name = "ID|DIR")]
    pub weak_adapter: Option<String>,
    /// A misleading instruction that only the weak model reads
    #[arg(long, value_name = "TEXT")]
    pub weak_prompt: Option<String>,
    /// The plausibility cut for requests that set none [default: chosen for the kind of weak model]
    #[arg(long, value_name = "0..1")]
    pub contrast_alpha: Option<Fraction>,
    /// The original's weight for requests that set none [default: chosen for the kind of weak model]
    #[arg(long, value_name = "0..100")]
    pub contrast_beta: Option<Beta>,
    /// A token classifier (RoBERTa, XLM-RoBERTa or ModernBERT) for detection against a source
    #[arg(long, value_name = "ID|DIR")]
    pub detector: Option<String>,
    /// What the classifier reads before the text: LettuceDetect's prompt, or the bare source; auto is lettuce for ModernBERT
    #[arg(long, value_enum, default_value = "auto")]
    pub detector_layout: DetectorLayout,
    /// A file from `icd detector calibrate` [default: the bundled one]
    #[arg(long, value_name = "FILE")]
    pub calibration: Option<PathBuf>,
    /// What runs the model; auto is our own decoder if it has the architecture, and else mistral.rs
    #[arg(long, value_enum, default_value = "auto")]
    pub engine: EngineKind,
    /// How weights are held; auto is q8 on the CPU, none on a GPU or mistral.rs, and as it is for a GGUF file
    #[arg(long, value_enum, default_value = "auto")]
    pub quant: Quant,
    /// Where the model runs; auto takes a GPU if there is one
    #[arg(long, value_name = "auto|cpu|cuda[:N]", default_value = "auto")]
    pub device: Device,
    /// What a GPU computes in; auto is the checkpoint's own type
    #[arg(long, value_enum, default_value = "auto")]
    pub dtype: Dtype,
    /// Compute threads [default: one a physical core]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Where --weak-model runs [default: beside the original]
    #[arg(long, value_name = "cpu|cuda[:N]")]
    pub weak_device: Option<Device>,
    /// The KV cache's budget in MiB, taken as it is used [default: a quarter of free memory, at most 4096; on a GPU, nearly all]
    #[arg(long, value_name = "MIB")]
    pub kv_cache_mb: Option<NonZeroUsize>,
    /// The most tokens in a prompt and its answer [default: the model's limit]
    #[arg(long, value_name = "TOKENS")]
    pub max_context: Option<NonZeroUsize>,
    /// The most tokens in one step [default: 240, or 2048 on a GPU]
    #[arg(long, value_name = "TOKENS")]
    pub max_batch_tokens: Option<NonZeroUsize>,
    /// The most tokens guessed ahead from a request's own text, on the CPU; it changes no answer, and 0 turns it off
    #[arg(long, value_name = "TOKENS", default_value = "11")]
    pub draft_tokens: usize,
    /// The most sequences in the running batch
    #[arg(long, value_name = "N", default_value = "64")]
    pub max_running: NonZeroUsize,
    /// The most sequences waiting behind a full batch; past it, requests get 429
    #[arg(long, value_name = "N", default_value = "256")]
    pub max_queue: usize,
}

/// The HTTP server.
#[derive(Clone, Debug, Args, Serialize, Deserialize)]
#[command(next_help_heading = "Server")]
pub struct ServerSettings {
    /// The address to listen on
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    pub host: IpAddr,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value = "8000")]
    pub port: u16,
    /// The bearer token that clients must send
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,
    /// More names for the model, separated by commas
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub served_model_name: Vec<String>,
    /// Web origins that may call the server, such as https://app.example.com, or *
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    pub allowed_origins: Vec<String>,
    /// Host names besides localhost that may reach a loopback address, or *
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    pub allowed_hosts: Vec<String>,
    /// Serve /metrics without the API key
    #[arg(long)]
    pub open_metrics: bool,
    /// Give the running, waiting and KV gauges vLLM's names, for llm-d and the Kubernetes inference gateway
    #[arg(long)]
    pub vllm_metric_names: bool,
    /// The largest request body, in MiB
    #[arg(long, value_name = "MIB", default_value = "8")]
    pub max_body_mb: NonZeroUsize,
    /// Seconds that a connection may take to send its headers, or sit idle between requests
    #[arg(long, value_name = "SECONDS", default_value = "75")]
    pub header_timeout: NonZeroU64,
    /// Seconds that a client may stall while sending a body or reading an answer
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    pub idle_timeout: NonZeroU64,
    /// Seconds between keep-alive comments in a quiet stream [default: none, as some clients choke on them]
    #[arg(long, value_name = "SECONDS")]
    pub stream_keep_alive: Option<NonZeroU64>,
    /// Seconds that one step may take before /ready fails
    #[arg(long, value_name = "SECONDS", default_value = "120")]
    pub stall_timeout: NonZeroU64,
    /// Seconds after SIGTERM in which /ready fails but new work is still taken, for routers to notice
    #[arg(long, value_name = "SECONDS", default_value = "0")]
    pub shutdown_delay: u64,
    /// Seconds that running answers then get to finish
    #[arg(long, value_name = "SECONDS", default_value = "30")]
    pub shutdown_timeout: u64,
    /// How logs are written to stderr; RUST_LOG sets their level
    #[arg(long, value_enum, default_value = "text")]
    pub log_format: LogFormat,
}

impl ServerSettings {
    pub fn max_body_bytes(&self) -> usize {
        self.max_body_mb.get().saturating_mul(1 << 20)
    }
}
