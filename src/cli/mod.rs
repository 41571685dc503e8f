//! The `icd` command.

mod batch;
mod detect;
mod detector;
mod eval;
mod fabricate;
mod filter;
mod lora;
mod serve;
mod training;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::config::{Layers, LogFormat, ModelSettings, with_variables};

#[derive(Parser)]
#[command(name = "icd", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over the OpenAI API
    Serve(serve::Serve),
    /// Mark the hallucinated spans in one text, or in each row of a file
    Detect(detect::Detect),
    /// Make false answers to train a weak model on
    Fabricate(fabricate::Fabricate),
    /// Train a weak adapter on false answers
    Induce(lora::Induce),
    /// Train an adapter for the original model, leaving out the hallucinated spans of its answers
    Finetune(lora::Finetune),
    /// Make a detector
    #[command(subcommand)]
    Detector(detector::Detector),
    /// Measure quality on a benchmark
    #[command(subcommand)]
    Eval(eval::Eval),
}

/// The flags of every command that loads a model.
#[derive(Args)]
struct ModelFlags {
    /// A TOML file of settings; variables and flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: ModelSettings,
}

impl ModelFlags {
    fn layers<'a>(&self, matches: &'a ArgMatches) -> Result<Layers<'a>> {
        Layers::new(self.config.as_deref(), matches)
    }
}

pub fn run() -> Result<()> {
    let matches = with_variables(Cli::command()).try_get_matches().unwrap_or_else(|error| exit_naming_variable(&error));
    let innermost = std::iter::successors(Some(&matches), |matches| Some(matches.subcommand()?.1)).last();
    let innermost = innermost.unwrap_or(&matches);
    match Cli::from_arg_matches(&matches)?.command {
        Command::Serve(command) => command.run(innermost),
        Command::Detect(command) => command.run(innermost),
        Command::Detector(command) => command.run(innermost),
        Command::Fabricate(command) => command.run(innermost),
        Command::Induce(command) => command.run(innermost),
        Command::Finetune(command) => command.run(innermost),
        Command::Eval(command) => command.run(innermost),
    }
}

/// clap blames the flag even when the bad value came from its variable.
fn exit_naming_variable(error: &clap::Error) -> ! {
    let flag = error.get(clap::error::ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let variable = crate::config::variable(flag.trim_start_matches('-').split(' ').next().unwrap_or_default());
    let value = error.get(clap::error::ContextKind::InvalidValue).map(ToString::to_string);
    if value.is_some() && std::env::var(&variable).ok() == value {
        eprintln!("The environment variable {variable} has a bad value.");
    }
    error.exit()
}

fn start_logs(format: LogFormat) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn,icd=info"));
    // It reports each answer that we end as a failure. Its real ones come back to us, and we log those.
    let filter = filter.add_directive("mistralrs_core=off".parse().expect("it is a directive"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
    match format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().with_span_list(false).init(),
    }
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
fn print(line: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{line:#}")?)
}
