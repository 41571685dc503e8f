//! `icd induce`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, Args};

use super::batch::progress;
use super::{ModelFlags, start_logs};
use crate::config::LogFormat;
use crate::files::fingerprint;
use crate::model::adapter::peft;
use crate::service::{Checkpoint, Identity};
use crate::train::examples::{Dataset, Encoding};
use crate::train::lora::{Recipe, Trainer};

const TARGETS: [&str; 7] = ["q", "k", "v", "o", "gate", "up", "down"];

#[derive(Args)]
pub struct Induce {
    /// JSONL or CSV rows: HaluEval's, chat `messages`, or `prompt` and `completion`
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The PEFT folder to write, for --weak-adapter. Run the same command again to resume after an interrupt
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Read at most this many rows
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// How many top layers to adapt, or `all` [default: an eighth of them]
    #[arg(long, value_name = "N|all", value_parser = parse_layers)]
    layers: Option<Layers>,
    /// The projections to adapt
    #[arg(long, value_delimiter = ',', value_parser = TARGETS, default_values = TARGETS)]
    targets: Vec<String>,
    /// The adapter's rank; its alpha is twice that
    #[arg(long, default_value = "8", value_parser = clap::value_parser!(u16).range(1..=1024))]
    rank: u16,
    #[arg(long, value_name = "N", default_value = "2")]
    epochs: NonZeroUsize,
    /// Rows in a step
    #[arg(long, value_name = "N", default_value = "8")]
    batch_size: NonZeroUsize,
    /// AdamW's rate at the start; it falls linearly to zero
    #[arg(long, value_name = "RATE", default_value = "0.001")]
    learning_rate: f64,
    /// Learn only the words that carry the false fact: those in neither the prompt nor `right_answer`
    #[arg(long)]
    facts_only: bool,
    /// The weight of a KL term that holds the weak model's style to the original's
    #[arg(long, value_name = "WEIGHT", default_value = "0")]
    kl: f32,
    /// Rows with more tokens than this are left out
    #[arg(long, value_name = "N", default_value = "1024")]
    max_tokens: usize,
    #[arg(long, default_value = "0")]
    seed: u64,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Clone, Copy)]
enum Layers {
    All,
    Top(NonZeroUsize),
}

fn parse_layers(text: &str) -> Result<Layers, &'static str> {
    if text == "all" {
        Ok(Layers::All)
    } else {
        text.parse().map(Layers::Top).map_err(|_| "must be `all` or a number above 0")
    }
}

impl Induce {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        let settings = self.model.layers(matches)?.apply(&self.model.settings)?;
        ensure!(self.learning_rate > 0.0 && self.kl >= 0.0, "--learning-rate must be above 0, and --kl not below it");
        start_logs(LogFormat::Text);
        crate::kernels::pool::start(settings.threads.map(Into::into));
        let (checkpoint, reader) = Checkpoint::open(&settings.model)?;
        let all = checkpoint.config.layers();
        let recipe = Recipe {
            layers: self
                .layers
                .map_or(all.div_ceil(8), |layers| if let Layers::Top(count) = layers { count.get() } else { all }),
            targets: self.targets.iter().map(|target| format!("{target}_proj")).collect(),
            rank: self.rank.into(),
            alpha: 2.0 * f64::from(self.rank),
            epochs: self.epochs.get(),
            batch_size: self.batch_size.get(),
            learning_rate: self.learning_rate,
            kl: self.kl,
            seed: self.seed,
        };
        let run = (Identity::of(&settings).original, &recipe, self.limit, self.facts_only, self.max_tokens);
        let resumable = self.out.join(format!("checkpoint-{}.partial", fingerprint(&self.data, &format!("{run:?}"))?));
        std::fs::create_dir_all(&self.out).with_context(|| format!("cannot make the folder {}", self.out.display()))?;

        let encoding = Encoding {
            reader: &reader,
            end_token: reader.end_token(),
            facts_only: self.facts_only,
            max_tokens: self.max_tokens.min(checkpoint.config.context),
        };
        let dataset = Dataset::read(&self.data, self.limit, &encoding, &self.out)?;
        tracing::info!("training {} of {all} layers on {} rows", recipe.layers, dataset.count());
        let decoder = checkpoint.decoder(settings.adapter.as_deref(), &settings)?;
        let mut trainer = Trainer::new(decoder, dataset, recipe.clone(), &self.out)?;
        let (bar, mut smoothed) = (progress(trainer.total_steps()), None);
        trainer.run(&resumable, |step, loss| {
            let smoothed = *smoothed.insert(smoothed.map_or(loss, |before: f32| 0.9 * before + 0.1 * loss));
            bar.set_position(step as u64);
            bar.set_message(format!("loss {smoothed:.3}"));
            if bar.is_hidden() && (step == 1 || step % 20 == 0) {
                tracing::info!("step {step} of {}: loss {smoothed:.3}", bar.length().unwrap_or_default());
            }
        })?;
        bar.finish_and_clear();
        peft::write(&self.out, &settings.model, &trainer.factors())?;
        std::fs::remove_file(resumable).ok();
        eprintln!("Wrote the adapter. Serve it with --model {} --weak-adapter {}", settings.model, self.out.display());
        Ok(())
    }
}
