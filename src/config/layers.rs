//! Merges the sources of settings: defaults < TOML file < `ICD_*` variables < flags.

use std::path::Path;

use anyhow::{Result, anyhow, bail};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command};
use figment::Figment;
use figment::providers::{Format, Serialized, Toml};
use figment::value::Dict;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{ModelSettings, ServerSettings};
use crate::files::read_text;

const VARIABLE_PREFIX: &str = "ICD_";

fn keys() -> Vec<String> {
    let command = ServerSettings::augment_args(ModelSettings::augment_args(Command::new("")));
    command.get_arguments().map(|argument| argument.get_id().to_string()).collect()
}

/// The environment variable for a key or a flag.
pub fn variable(key: &str) -> String {
    format!("{VARIABLE_PREFIX}{}", key.to_uppercase().replace('-', "_"))
}

/// Lets each setting of `command` and its subcommands come from a variable.
pub fn with_variables(command: Command) -> Command {
    let keys = keys();
    let add_variable = |argument: Arg| match argument.get_id().as_str() {
        key if key == "config" || keys.iter().any(|known| known == key) => {
            let name = variable(key);
            argument.env(name).hide_env_values(true)
        }
        _ => argument,
    };
    command.mut_args(add_variable).mut_subcommands(with_variables)
}

/// A config file's settings, ready to go between the defaults and what the user gave.
pub struct Layers<'a> {
    file: Figment,
    file_name: String,
    matches: &'a ArgMatches,
}

impl<'a> Layers<'a> {
    pub fn new(file: Option<&Path>, matches: &'a ArgMatches) -> Result<Self> {
        let keys = keys();
        let variables: Vec<_> =
            keys.iter().map(String::as_str).chain(["config", "test_device"]).map(variable).collect();
        // Other programs set `ICD_*` too (Kubernetes does, for a service of that name), so only a near miss is fatal.
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            match nearest(&name, &variables) {
                _ if !name.starts_with(VARIABLE_PREFIX) || variables.contains(&name) => {}
                Some(meant) => bail!("unknown environment variable {name}; did you mean {meant}?"),
                None => eprintln!("warning: the environment variable {name} is not a setting"),
            }
        }

        let file_name = file.map(|path| path.display().to_string()).unwrap_or_default();
        let text = file.map(read_text).transpose()?.unwrap_or_default();
        let file = Figment::from(Toml::string(&text));
        let stated: Dict = file.extract().map_err(|error| anyhow!("{file_name}: {}", error.kind))?;
        if let Some(key) = stated.keys().find(|key| !keys.contains(key)) {
            let hint = nearest(&key.to_lowercase(), &keys).map(|meant| format!("; did you mean `{meant}`?"));
            bail!("{file_name}: unknown key `{key}`{}", hint.unwrap_or_default());
        }
        Ok(Self { file, file_name, matches })
    }

    /// `parsed`, with the file's value for each setting that neither a flag nor a variable gave.
    pub fn apply<T: Serialize + DeserializeOwned>(&self, parsed: &T) -> Result<T> {
        let defaults = Figment::from(Serialized::defaults(parsed));
        let mut given: Dict = defaults.extract()?;
        given.retain(|key, _| self.matches.value_source(key).is_some_and(|source| source != ValueSource::DefaultValue));
        let merged = defaults.merge(&self.file).merge(Serialized::defaults(given));
        merged.extract().map_err(|error| anyhow!("{}: `{}`: {}", self.file_name, error.path.join("."), error.kind))
    }
}

fn nearest<'a>(name: &str, known: &'a [String]) -> Option<&'a String> {
    let distance = |known: &&String| strsim::damerau_levenshtein(name, known);
    known.iter().min_by_key(distance).filter(|known| distance(known) <= 2)
}
