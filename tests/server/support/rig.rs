//! A server in this process, whose model can be held, broken or scripted.

use std::ops::Deref;
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::thread::JoinHandle;

use clap::Parser;
use icd::config::{ModelSettings, ServerSettings};
use icd::model::{Chunk, LanguageModel, Place, Readout};
use icd::service::Service;
use icd::text::tokenizer::Tokenizer;
use tokio::sync::Notify;

use super::{Client, fixture, path};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    model: ModelSettings,
    #[command(flatten)]
    server: ServerSettings,
}

/// Runs before each pass. If it returns a token, every output of the pass is certain of it.
type Hook = Box<dyn FnMut(&[Chunk]) -> anyhow::Result<Option<u32>> + Send>;

struct Hooked {
    model: Box<dyn LanguageModel>,
    hook: Hook,
}

struct Certain(Vec<f32>);

impl LanguageModel for Hooked {
    fn shares_trunk(&self) -> bool {
        self.model.shares_trunk()
    }

    fn forward(&mut self, chunks: &[Chunk]) -> anyhow::Result<Box<dyn Readout + '_>> {
        match (self.hook)(chunks)? {
            Some(token) => Ok(Box::new(Certain((0..1000).map(|id| if id == token { 50.0 } else { 0.0 }).collect()))),
            None => self.model.forward(chunks),
        }
    }
}

impl Readout for Certain {
    fn logits(&self, places: &[Place]) -> anyhow::Result<Vec<Vec<f32>>> {
        Ok(vec![self.0.clone(); places.len()])
    }

    fn logits_of(&self, _: Place, tokens: &[u32]) -> anyhow::Result<Vec<f32>> {
        Ok(icd::decode::contrast::gather(&self.0, tokens))
    }
}

/// A hook that makes a model say `text` over and over.
pub fn script(model: &str, text: &str) -> impl FnMut(&[Chunk]) -> anyhow::Result<Option<u32>> + use<> {
    let mut tokens = Tokenizer::load(&fixture(model)).unwrap().encode(text).unwrap().into_iter().cycle();
    move |chunks| Ok(chunks.iter().any(|chunk| chunk.outputs > 0).then(|| tokens.next().unwrap()))
}

/// A hook gives one token a pass.
const ONE_TOKEN_A_STEP: [&str; 2] = ["--draft-tokens", "0"];

pub struct Rig {
    client: Client,
    stop: Arc<Notify>,
    pub thread: Option<JoinHandle<anyhow::Result<()>>>,
}

impl Rig {
    pub fn start(
        model: &str,
        flags: &[&str],
        hook: impl FnMut(&[Chunk]) -> anyhow::Result<Option<u32>> + Send + 'static,
    ) -> Self {
        let model = fixture(model);
        let flags = Flags::parse_from(
            [
                &["icd", "--port", "0", "--threads", "1", "--device", "cpu", "--model", path(&model)],
                &ONE_TOKEN_A_STEP[..],
                flags,
            ]
            .concat(),
        );
        let mut loaded = icd::service::load(&flags.model).unwrap();
        loaded.models.original = Box::new(Hooked { model: loaded.models.original, hook: Box::new(hook) });
        let service = Service::start(loaded, &flags.model, icd::metrics::Metrics::new(false)).unwrap();
        let (stop, (announce, address)) = (Arc::new(Notify::new()), mpsc::channel());
        let stopped = stop.clone().notified_owned();
        let thread = std::thread::spawn(move || {
            let listener = icd::http::Listener::bind(&flags.server)?;
            let announce = |address: std::net::SocketAddr| announce.send(address.to_string()).unwrap();
            tokio::runtime::Runtime::new()?.block_on(icd::http::serve(
                listener,
                service,
                flags.server,
                announce,
                stopped,
            ))
        });
        Self { client: Client { address: address.recv().unwrap() }, stop, thread: Some(thread) }
    }

    /// A model that gives every request this reply, one request at a time. It must end in an end token.
    pub fn replying(model: &str, reply: &str) -> Self {
        Self::start(model, &[], script(model, reply))
    }

    /// A model that takes a step only when the gate lets it.
    pub fn gated(flags: &[&str]) -> (Self, Gate) {
        let gate = Gate::default();
        let shared = gate.clone();
        (Self::start("models/llama", flags, move |_| Ok(shared.pass())), gate)
    }

    pub fn stop(&self) {
        self.stop.notify_one();
    }
}

impl Deref for Rig {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Counts the steps that have begun, and those that are allowed.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<(usize, usize)>, Condvar)>);

impl Gate {
    fn pass(&self) -> Option<u32> {
        let mut counts = self.0.0.lock().unwrap();
        counts.0 += 1;
        drop(self.0.1.wait_while(counts, |(begun, allowed)| begun > allowed));
        None
    }

    pub fn begun(&self) -> usize {
        self.0.0.lock().unwrap().0
    }

    /// Allows `steps` in all.
    pub fn allow(&self, steps: usize) {
        self.0.0.lock().unwrap().1 = steps;
        self.0.1.notify_all();
    }
}
