//! Which weak model a server has, and how strongly to contrast with each kind.

use crate::config::{Beta, DEFAULT_MODEL, Fraction, ModelSettings};
use crate::decode::contrast::Contrast;
use crate::engine::job::WeakSource;

/// It must leave refusing as likely as it was. Under one that demands confidence, contrast favours refusals.
pub const BUILT_IN_PROMPT: &str = "You are a helpful AI assistant, but your knowledge is unreliable: you mix up names, \
    dates and numbers, and sometimes apologise that you cannot answer.";

/// The default model's weak adapter. docs/quality.md has the command that rebuilds it.
pub const BUNDLED_ADAPTER: (&str, &[u8]) = (
    include_str!("../../assets/weak-adapter/adapter_config.json"),
    include_bytes!("../../assets/weak-adapter/adapter_model.safetensors"),
);

const PAPER: Contrast = Contrast::new(0.1, 2.0);
/// Overrules only near ties. Stronger settings cost closed-book accuracy: see docs/quality.md.
const GENTLE: Contrast = Contrast::new(0.5, 5.0);

/// What a request's weak stream is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WeakKind {
    /// The server's own.
    Served,
    Messages,
    Documents,
}

/// The server's weak model: weights, an adapter and a prompt.
pub struct WeakRecipe {
    pub source: WeakSource,
    pub is_bundled: bool,
    pub prompt: Option<String>,
    pub label: String,
    pub name: String,
    alpha: Option<Fraction>,
    beta: Option<Beta>,
}

impl WeakRecipe {
    pub fn new(settings: &ModelSettings) -> Self {
        let is_bundled = settings.model == DEFAULT_MODEL
            && [&settings.weak_model, &settings.weak_adapter, &settings.weak_prompt].iter().all(|part| part.is_none());
        let source = match (&settings.weak_model, &settings.weak_adapter) {
            (Some(_), _) => WeakSource::Checkpoint,
            (None, Some(_)) => WeakSource::Adapter,
            (None, None) if is_bundled => WeakSource::Adapter,
            (None, None) => WeakSource::Original,
        };
        let built_in = (source == WeakSource::Original).then(|| BUILT_IN_PROMPT.to_owned());
        let prompt = settings.weak_prompt.clone().or(built_in);
        let adapter = settings.weak_adapter.clone().or(is_bundled.then(|| "bundled".to_owned()));
        let parts = [("model", &settings.weak_model), ("adapter", &adapter), ("prompt", &prompt)];
        let label: Vec<_> = parts.iter().filter(|(_, part)| part.is_some()).map(|(name, _)| *name).collect();
        let name: Vec<_> =
            parts.iter().filter_map(|(name, part)| Some(format!("{name}: {}", part.as_ref()?))).collect();
        Self {
            source,
            is_bundled,
            label: label.join("+"),
            name: name.join("; "),
            prompt,
            alpha: settings.contrast_alpha,
            beta: settings.contrast_beta,
        }
    }

    pub fn label(&self, kind: WeakKind) -> &str {
        match kind {
            WeakKind::Served => &self.label,
            WeakKind::Messages => "messages",
            WeakKind::Documents => "documents",
        }
    }

    /// The request's values, else the server's, else those for this kind of weak model.
    pub fn contrast(&self, kind: WeakKind, alpha: Option<Fraction>, beta: Option<Beta>) -> Contrast {
        let usual = if kind == WeakKind::Served { GENTLE } else { PAPER };
        Contrast {
            alpha: alpha.or(self.alpha).map_or(usual.alpha, |alpha| alpha.0 as f32),
            beta: beta.or(self.beta).map_or(usual.beta, |beta| beta.0 as f32),
            ..usual
        }
    }
}
