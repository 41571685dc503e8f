//! `icd detector train`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::cli::training::{ComputeFlags, check_rate, resumable_file, train};
use crate::config::{DetectorLayout, Fraction};
use crate::detect::classifier::{DEFAULT_THRESHOLD, RECORD_VERSION, Record, first_label_is_bad};
use crate::model::encoder::{Encoder, Training, context_of, count};
use crate::text::tokenizer::Tokenizer;
use crate::train::course::Schedule;
use crate::train::detector::Trainer;
use crate::train::detector::folder::{Base, earlier_record};
use crate::train::detector::inputs::Layout;
use crate::train::detector::rows::{Rows, Validation};

const WARMUP: f64 = 0.06;

#[derive(Args, Debug)]
pub struct Train {
    /// Labelled rows, as JSONL or CSV: from `icd detector synthesize`, or with real `spans`
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The folder to write, for --detector. Run the same command again to resume after an interrupt
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// A RoBERTa, XLM-RoBERTa or ModernBERT model, or a detector to train further
    #[arg(long = "model", value_name = "ID|DIR", default_value = "FacebookAI/roberta-base")]
    base: String,
    /// Read at most this many rows
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Labelled rows that choose the checkpoint and the threshold [default: rows held out of --data]
    #[arg(long, value_name = "FILE", conflicts_with = "validation_rows")]
    validation: Option<PathBuf>,
    /// How many rows to hold out, at most about an eighth; 0 keeps the last checkpoint and the threshold 0.5
    #[arg(long, value_name = "N", default_value = "200")]
    validation_rows: usize,
    /// How many times to validate, evenly through the run
    #[arg(long, value_name = "N", default_value = "4")]
    validations: NonZeroUsize,
    /// Freeze the embeddings
    #[arg(long)]
    freeze_embeddings: bool,
    /// Freeze the embeddings and this many layers from the bottom
    #[arg(long, value_name = "N", default_value = "0")]
    freeze_layers: usize,
    /// The share of a synthetic row's true target that is hidden: 0.5 for summaries, 0.3 for translation; 1 leaves it out
    #[arg(long, value_name = "0..1", default_value = "0.5")]
    target_dropout: Fraction,
    /// The weight of the masked-LM loss on true targets; 0 about halves the time
    #[arg(long, value_name = "WEIGHT", default_value = "0.5")]
    mlm_weight: f32,
    /// The share of a true target that the masked-LM loss hides
    #[arg(long, value_name = "0..1", default_value = "0.3")]
    mlm_mask: Fraction,
    #[arg(long, value_name = "N", default_value = "1")]
    epochs: NonZeroUsize,
    /// Rows in a step
    #[arg(long, value_name = "N", default_value = "16")]
    batch_size: NonZeroUsize,
    /// AdamW's highest rate [default: 0.00002, or 0.0001 with frozen layers]
    #[arg(long, value_name = "RATE", value_parser = check_rate)]
    learning_rate: Option<f64>,
    /// Longer inputs lose the end of their source, and of a text that takes over half
    #[arg(long, value_name = "N", default_value = "512", value_parser = clap::value_parser!(u16).range(16..))]
    max_tokens: u16,
    #[arg(long, default_value = "0")]
    seed: u64,
    #[command(flatten)]
    compute: ComputeFlags,
}

impl Train {
    pub fn run(self) -> Result<()> {
        ensure!(self.mlm_weight >= 0.0, "--mlm-weight must not be below 0");
        let (placement, loading) = (self.compute.start()?, || format!("cannot load the model `{}`", self.base));
        let base = Base::open(&self.base, self.seed).with_context(loading)?;
        base.require_spare_folder(&self.out)?;
        let (tokenizer, layers) = (Tokenizer::load(&base.folder)?, count(&base.config, "num_hidden_layers")?);
        ensure!(self.freeze_layers <= layers, "--freeze-layers is {}, but the model has {layers}", self.freeze_layers);
        let resumable = resumable_file(&self.out, &self.data, &self.identity()?)?;

        let layout = Layout {
            tokenizer: &tokenizer,
            max_tokens: context_of(&base.config)?.min(self.max_tokens.into()),
            bad: u32::from(!first_label_is_bad(&base.config)),
            target_dropout: self.target_dropout.0,
            mlm_mask: self.mlm_mask.0,
        };
        let validation = self.validation.as_deref().map_or(Validation::HeldOut(self.validation_rows), Validation::File);
        let rows = Rows::read(&self.data, self.limit, &validation, &layout, &self.out)?;
        let training = Training {
            frozen_embeddings: self.freeze_embeddings || self.freeze_layers > 0,
            frozen_layers: self.freeze_layers,
            fills_masks: self.mlm_weight > 0.0 && rows.has_targets,
        };
        let can_fill = ["lm_head.bias", "decoder.bias"].iter().any(|name| base.weights.contains(name));
        ensure!(can_fill || !training.fills_masks, "`{}` has no masked-LM head; pass --mlm-weight 0", self.base);
        let encoder = Encoder::load(&base.weights, &base.config, &placement, Some(training)).with_context(loading)?;
        ensure!(tokenizer.pieces().len() <= encoder.vocabulary(), "its tokenizer has more tokens than `vocab_size`");
        let (trained, place) = (layers - self.freeze_layers, placement.describe()?);
        tracing::info!(
            "training {trained} of {layers} layers on {} rows, with {} to validate, on {place}",
            rows.count,
            rows.validation.len()
        );
        if !placement.is_gpu() && !training.frozen_embeddings {
            tracing::info!("on a CPU, --freeze-layers {} is several times quicker", layers * 2 / 3);
        }
        let trainer = Trainer { encoder, rows, layout, mlm_weight: self.mlm_weight };
        self.fit(trainer, &base, resumable)
    }

    /// All that shapes the result, but for the rows themselves.
    fn identity(&self) -> Result<String> {
        let validation = self.validation.as_deref().map(|file| crate::files::fingerprint(file, "")).transpose()?;
        let rows =
            (self.limit, validation, self.validation_rows, self.validations, self.max_tokens, self.target_dropout);
        let network = (&self.base, self.freeze_embeddings, self.freeze_layers, self.compute.quant);
        Ok(format!("{:?}", (rows, network, self.mlm_weight, self.mlm_mask, self.schedule())))
    }

    fn schedule(&self) -> Schedule {
        Schedule {
            epochs: self.epochs.get(),
            batch_size: self.batch_size.get(),
            learning_rate: self.learning_rate.unwrap_or(if self.freeze_layers > 0 { 1e-4 } else { 2e-5 }),
            warmup: WARMUP,
            seed: self.seed,
        }
    }

    /// Trains, and writes the folder whenever the detector is the best so far.
    fn fit(&self, mut trainer: Trainer, base: &Base, resumable: PathBuf) -> Result<()> {
        let run = resumable.file_stem().unwrap_or_default().display().to_string().replace("checkpoint-", "");
        let (steps, validates) = (self.schedule().steps(trainer.rows.count), trainer.rows.can_validate());
        let resumed = earlier_record(&self.out).filter(|record| record.run == run && resumable.exists());
        let mut best = resumed.and_then(|record| record.validation_f1);
        let write = |trainer: &Trainer, threshold, validation_f1| {
            let record = Record {
                format_version: RECORD_VERSION,
                threshold,
                layout: DetectorLayout::Pair,
                run: run.clone(),
                validation_f1,
            };
            base.write(&self.out, &trainer.encoder, &record)
        };
        let round = |step: usize| step * self.validations.get() / steps;
        train(&mut trainer, self.schedule(), &resumable, |trainer, step| {
            if !validates || round(step) == round(step - 1) {
                return Ok(None);
            }
            let (threshold, f1) = trainer.validate()?;
            let is_best = best.is_none_or(|best| f1 >= best);
            if is_best {
                best = Some(f1);
                write(trainer, threshold, best)?;
            }
            let verdict = if is_best { "kept" } else { "not the best" };
            Ok(Some(format!("validation word F1 {:.1} at the threshold {threshold}, {verdict}", 100.0 * f1)))
        })?;
        if !validates {
            tracing::warn!(
                "no validation row has a span, so this is the last checkpoint, at the threshold {DEFAULT_THRESHOLD}"
            );
            write(&trainer, DEFAULT_THRESHOLD, None)?;
        }
        std::fs::remove_file(resumable).ok();
        eprintln!("Wrote the detector. Serve it with --detector {}", self.out.display());
        Ok(())
    }
}
