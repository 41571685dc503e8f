//! Why a request fails.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{message}")]
    Invalid { param: Option<String>, message: String },
    /// The opening words are the ones that LiteLLM and other gateways look for.
    #[error("This model's maximum context length is {limit} tokens. However, {detail}.")]
    ContextOverflow { limit: usize, detail: String },
    #[error("The model `{asked}` is not served here. Use one of: {}.", served.join(", "))]
    UnknownModel { asked: String, served: Vec<String> },
    #[error("The queue is full (max_queue is {limit}). Try again shortly.")]
    Overloaded { limit: usize },
    #[error("The server is shutting down.")]
    ShuttingDown,
    #[error("The model failed: {0}")]
    Internal(String),
}

impl Error {
    pub fn invalid(param: &str, problem: impl std::fmt::Display) -> Self {
        Self::Invalid { param: Some(param.to_owned()), message: format!("`{param}`: {problem}") }
    }

    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Self::Internal(format!("{cause:#}"))
    }
}

/// Returns [`Error::invalid`] for a parameter unless the condition holds.
macro_rules! require {
    ($condition:expr, $param:expr, $($problem:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::Error::invalid($param, format!($($problem)+)).into());
        }
    };
}
pub(crate) use require;
