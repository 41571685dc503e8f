//! `icd induce` and `icd finetune`: one trainer, which learns either the false answers or all but the false parts.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::DType;
use clap::{ArgMatches, Args};

use super::training::{check_rate, resumable_file, train};
use super::{ModelFlags, start_logs};
use crate::config::{EngineKind, LogFormat};
use crate::model::Placement;
use crate::model::adapter::peft;
use crate::service::{Checkpoint, Identity};
use crate::train::course::Schedule;
use crate::train::examples::{Dataset, Encoding, Lesson};
use crate::train::lora::{Recipe, Trainer};

const TARGETS: [&str; 7] = ["q", "k", "v", "o", "gate", "up", "down"];

#[derive(Args)]
pub struct Induce {
    /// Learn only the words that carry the false fact: those in neither the prompt nor `right_answer`
    #[arg(long)]
    facts_only: bool,
    #[command(flatten)]
    lora: Lora,
}

#[derive(Args)]
pub struct Finetune {
    /// Learn the tokens inside each row's `spans` too
    #[arg(long)]
    ignore_spans: bool,
    #[command(flatten)]
    lora: Lora,
}

#[derive(Args)]
struct Lora {
    /// JSONL or CSV rows: HaluEval's, chat `messages`, `prompt` and `completion`, or `source` and `text`
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The PEFT folder to write. Run the same command again to resume after an interrupt
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Text to put before each prompt or source, such as "Translate into English."
    #[arg(long, value_name = "TEXT")]
    instruction: Option<String>,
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
    #[arg(long, value_name = "RATE", default_value = "0.001", value_parser = check_rate)]
    learning_rate: f64,
    /// The weight of a KL term that holds the adapted model's style to the original's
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
        self.lora.run(matches, if self.facts_only { Lesson::FalseFacts } else { Lesson::Everything }, "--weak-adapter")
    }
}

impl Finetune {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        let settings = self.lora.model.layers(matches)?.apply(&self.lora.model.settings)?;
        ensure!(
            settings.adapter.is_none(),
            "finetune writes the original's only adapter, so it cannot train over --adapter"
        );
        self.lora.run(matches, if self.ignore_spans { Lesson::Everything } else { Lesson::Supported }, "--adapter")
    }
}

impl Lora {
    fn run(self, matches: &ArgMatches, lesson: Lesson, serving_flag: &str) -> Result<()> {
        let settings = self.model.layers(matches)?.apply(&self.model.settings)?;
        ensure!(self.kl >= 0.0, "--kl must not be below 0");
        start_logs(LogFormat::Text);
        crate::kernels::pool::start(settings.threads.map(Into::into));
        let placement = Placement::open(settings.device, settings.quant, false)?;
        let (mut checkpoint, reader) =
            Checkpoint::open(&settings.model, (EngineKind::Native, settings.dtype), |_| Ok(placement))?;
        ensure!(
            !checkpoint.outline().is_quantized,
            "a quantized checkpoint cannot be trained; name the unquantized one"
        );
        // Gradients would underflow in f16.
        if checkpoint.placement.dtype == DType::F16 {
            checkpoint.placement.dtype = DType::BF16;
        }
        let all = checkpoint.outline().layers;
        let recipe = Recipe {
            layers: self
                .layers
                .map_or(all.div_ceil(8), |layers| if let Layers::Top(count) = layers { count.get() } else { all }),
            targets: self.targets.iter().map(|target| format!("{target}_proj")).collect(),
            rank: self.rank.into(),
            alpha: 2.0 * f64::from(self.rank),
            kl: self.kl,
            schedule: Schedule {
                epochs: self.epochs.get(),
                batch_size: self.batch_size.get(),
                learning_rate: self.learning_rate,
                warmup: 0.0,
                seed: self.seed,
            },
        };
        let run = (Identity::of(&settings).original, &recipe, self.limit, lesson, &self.instruction, self.max_tokens);
        let resumable = resumable_file(&self.out, &self.data, &format!("{run:?}"))?;

        let encoding = Encoding {
            reader: &reader,
            end_token: reader.end_token(),
            lesson,
            instruction: self.instruction.as_deref(),
            max_tokens: self.max_tokens.min(checkpoint.outline().context),
        };
        let dataset = Dataset::read(&self.data, self.limit, &encoding, &self.out)?;
        let place = checkpoint.placement.describe()?;
        tracing::info!("training {} of {all} layers on {} rows, on {place}", recipe.layers, dataset.count());
        let mut trainer =
            Trainer::new(checkpoint.into_decoder(settings.adapter.as_deref())?, dataset, recipe.clone(), &self.out)?;
        train(&mut trainer, recipe.schedule, &resumable, |_, _| Ok(None))?;
        peft::write(&self.out, &settings.model, &trainer.factors())?;
        std::fs::remove_file(resumable).ok();
        eprintln!("Wrote the adapter. Serve it with --model {} {serving_flag} {}", settings.model, self.out.display());
        Ok(())
    }
}
