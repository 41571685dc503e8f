//! The calls into mistral.rs's engine. We choose its tokens from inside a logits processor.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};

use anyhow::{Context, Result, anyhow, bail};
use candle_core::{DType, Device, Tensor};
use futures_util::FutureExt;
use mistralrs::core::{
    AdapterPaths, CustomLogitsProcessor, DefaultSchedulerMethod, DeviceMapSetting, IsqType, LocalModelPaths, MistralRs,
    MistralRsBuilder, ModelPaths, NormalLoaderBuilder, NormalLoaderType, NormalRequest, Request, RequestMessage,
    Response, SamplingParams, SchedulerConfig,
};
use serde_json::{Value, json};
use tokio::sync::mpsc::{Receiver, Sender, channel};

use crate::config::Quant;
use crate::files::write_atomically;
use crate::model::Placement;

pub fn require_architecture(name: &str) -> Result<()> {
    let known = NormalLoaderType::from_causal_lm_name(name);
    known.map(drop).map_err(|_| anyhow!("neither our decoder nor mistral.rs has the architecture `{name}`"))
}

pub struct Engine(Arc<MistralRs>);

impl Engine {
    /// The files that it makes in `scratch` are not needed afterwards.
    pub fn load(config: &Value, weights: Vec<PathBuf>, placement: &Placement, scratch: &Path) -> Result<Self> {
        // It insists on a tokenizer, but only ids pass between us. With no end token, it never ends an answer itself.
        let tokenizer = json!({
            "added_tokens": [],
            "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false},
            "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []},
        });
        let written = |name: &str, json: &Value| {
            write_atomically(&scratch.join(name), json.to_string().as_bytes()).map(|()| scratch.join(name))
        };
        let paths = LocalModelPaths {
            tokenizer_filename: written("tokenizer.json", &tokenizer)?,
            config_filename: written("config.json", config)?,
            template_filename: None,
            filenames: weights,
            adapter_paths: AdapterPaths::None,
            gen_conf: None,
            preprocessor_config: None,
            processor_config: None,
            chat_template_json_filename: None,
        };
        let paths: Box<dyn ModelPaths> = Box::new(paths);
        let quant = match placement.quant {
            Quant::Q8 => Some(IsqType::Q8_0),
            Quant::Q4 => Some(IsqType::Q4_0),
            Quant::Auto | Quant::None => None,
        };
        let loader =
            NormalLoaderBuilder::new(Default::default(), None, None, Some("icd".into()), false, None).build(None)?;
        let Placement { dtype, device, .. } = placement;
        let pipeline = loader
            .load_model_from_path(&paths, dtype, device, true, DeviceMapSetting::dummy(), quant, None)
            .map_err(failure)?;
        let method = DefaultSchedulerMethod::Fixed(std::num::NonZeroUsize::MIN);
        // Its prefix cache would ignore `cache_salt`.
        let builder = MistralRsBuilder::new(pipeline, SchedulerConfig::DefaultScheduler { method }, false, None)
            .with_no_prefix_cache(true);
        builder.build().now_or_never().map(Self).context("mistral.rs did not start")
    }

    /// The logits that follow each of the last `outputs` tokens, from one pass.
    pub fn score(&self, tokens: &[u32], outputs: usize) -> Result<Vec<Vec<f32>>> {
        let (sender, mut responses) = channel(1);
        self.send(NormalRequest { return_raw_logits: true, ..request(tokens, sender) })?;
        let logits = next_logits(&mut responses)?.narrow(0, tokens.len() - outputs, outputs)?;
        Ok(logits.to_dtype(DType::F32)?.to_vec2()?)
    }

    pub fn start(&self, prompt: &[u32]) -> Result<Sequence> {
        let ((sender, responses), (tokens, chosen)) = (channel(1), mpsc::channel());
        let relay = Relay { logits: sender.clone(), chosen: chosen.into() };
        self.send(NormalRequest { logits_processors: Some(vec![Arc::new(relay)]), ..request(prompt, sender) })?;
        Ok(Sequence { tokens, responses })
    }

    fn send(&self, request: NormalRequest) -> Result<()> {
        self.0.get_sender(None)?.blocking_send(Request::Normal(Box::new(request))).ok().context(STOPPED)
    }
}

const STOPPED: &str = "mistral.rs has stopped";

fn request(tokens: &[u32], responses: Sender<Response>) -> NormalRequest {
    let greedy = SamplingParams { temperature: Some(0.0), ..SamplingParams::deterministic() };
    NormalRequest::new_simple(RequestMessage::CompletionTokens(tokens.into()), greedy, responses, 0, None, None)
}

/// A backtrace may follow the first line.
fn failure(cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("mistral.rs failed: {}", format!("{cause:#}").lines().next().unwrap_or_default())
}

fn next_logits(responses: &mut Receiver<Response>) -> Result<Tensor> {
    match responses.blocking_recv().context(STOPPED)? {
        Response::Raw { logits_chunks, .. } => Ok(Tensor::cat(&logits_chunks, 0)?),
        Response::InternalError(cause) | Response::ValidationError(cause) => Err(failure(cause)),
        Response::ModelError(cause, _) | Response::CompletionModelError(cause, _) => Err(failure(cause)),
        _ => bail!("mistral.rs ended an answer early"),
    }
}

/// A request that waits for each token. Dropping it frees the engine.
pub struct Sequence {
    tokens: mpsc::Sender<u32>,
    responses: Receiver<Response>,
}

impl Sequence {
    pub fn logits(&mut self) -> Result<Vec<f32>> {
        Ok(next_logits(&mut self.responses)?.to_vec1()?)
    }

    pub fn append(&self, token: u32) -> Result<()> {
        self.tokens.send(token).ok().context(STOPPED)
    }
}

/// Passes logits out among the request's responses, and answers with logits that force the token chosen from them.
struct Relay {
    logits: Sender<Response>,
    chosen: Mutex<mpsc::Receiver<u32>>,
}

impl CustomLogitsProcessor for Relay {
    fn apply(&self, logits: &Tensor, _: &[u32]) -> candle_core::Result<Tensor> {
        let sent = self.logits.try_send(Response::Raw { logits_chunks: vec![logits.clone()], tokens: Vec::new() });
        let token = sent.ok().and_then(|()| self.chosen.lock().ok()?.recv().ok());
        let token = token.ok_or_else(|| candle_core::Error::msg("the request is over"))?;
        Tensor::from_iter((0..=token).map(|id| f32::from(id == token)), &Device::Cpu)
    }
}
