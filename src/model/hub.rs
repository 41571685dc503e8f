//! Finds a checkpoint: a folder, the Hugging Face cache, or the hub.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::api::sync::{ApiBuilder, ApiError};
use hf_hub::{Cache, Repo, RepoType};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;
use ureq::RedirectAuthHeaders;

use crate::files::{copy_atomically, read_json, write_atomically};

/// A caching mirror may fetch a whole file before it sends a byte.
const STALL: Duration = Duration::from_secs(300);
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const MODEL_FILES: [&str; 2] = ["config.json", "tokenizer.json"];
const OPTIONAL_FILES: [&str; 5] =
    ["generation_config.json", TOKENIZER_CONFIG, "special_tokens_map.json", "chat_template.jinja", INDEX];
pub const ADAPTER_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

/// The folder of a model, downloaded if need be.
pub fn model_folder(name: &str) -> Result<PathBuf> {
    fetch(name, &MODEL_FILES, weight_files).with_context(|| format!("cannot get the model `{name}`"))
}

/// The folder of a PEFT adapter, downloaded if need be.
pub fn adapter_folder(name: &str) -> Result<PathBuf> {
    let weights = |_: &Path| Ok(BTreeSet::from([ADAPTER_FILES[1].to_owned()]));
    fetch(name, &ADAPTER_FILES[..1], weights).with_context(|| format!("cannot get the adapter `{name}`"))
}

/// The names of a model's safetensors files.
pub(super) fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    if folder.join(WEIGHTS).exists() || !folder.join(INDEX).exists() {
        return Ok(BTreeSet::from([WEIGHTS.to_owned()]));
    }
    let shards: BTreeSet<_> = read_json::<Index>(&folder.join(INDEX))?.weight_map.into_values().collect();
    let outside = shards.iter().find(|shard| Path::new(shard).file_name() != Some(shard.as_ref()));
    outside.map_or(Ok(()), |shard| Err(anyhow!("{INDEX} names `{shard}`, which is outside the model's folder")))?;
    Ok(shards)
}

fn fetch(name: &str, required: &[&str], weights: impl Fn(&Path) -> Result<BTreeSet<String>>) -> Result<PathBuf> {
    let require_complete = |folder: &Path| {
        let mut files = required.iter().map(|file| file.to_string()).chain(weights(folder)?);
        files.find(|file| !folder.join(file).exists()).map_or(Ok(()), |file| Err(anyhow!("it has no {file}")))
    };
    if Path::new(name).is_dir() {
        return require_complete(Path::new(name)).map(|()| name.into());
    }
    ensure!(is_hub_id(name), "there is no such folder, and it is not a hub id such as `owner/name`");

    // Weights are fetched last, so a snapshot that has them needs no network.
    let cache = env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |folder| Cache::new(folder.into()));
    let snapshot = cache.model(name.to_owned()).get("");
    // Another tool may have cached a tokenizer without the file that holds its chat template.
    let has_template = |folder: &Path| !required.contains(&MODEL_FILES[1]) || folder.join(TOKENIZER_CONFIG).exists();
    if let Some(folder) = snapshot.filter(|folder| require_complete(folder).is_ok() && has_template(folder)) {
        return Ok(folder);
    }
    let offline =
        env::var("HF_HUB_OFFLINE").is_ok_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on"));
    ensure!(!offline, "it is not in the cache, and HF_HUB_OFFLINE is set");

    let token = env::var("HF_TOKEN").ok().filter(|token| !token.is_empty()).or_else(|| Cache::from_env().token());
    let api = ApiBuilder::from_env().with_token(token.clone()).build()?;
    let listing = api.model(name.to_owned()).info().map_err(explain)?;
    ensure!(listing.sha.chars().all(|c| c.is_ascii_hexdigit()), "the hub named no commit");
    let commit = Repo::with_revision(name.to_owned(), RepoType::Model, listing.sha.clone());
    let root = cache.path().join(commit.folder_name());
    let (folder, repo) = (root.join("snapshots").join(&listing.sha), api.repo(commit));
    [&folder, &root.join("refs")].into_iter().try_for_each(fs::create_dir_all).context("cannot write to the cache")?;
    tracing::info!("downloading {name} to {}", cache.path().display());
    let get = |file: &str| {
        let is_wanted = listing.siblings.iter().any(|listed| listed.rfilename == file) && !folder.join(file).exists();
        let downloaded = is_wanted.then(|| download(&repo.url(file), token.as_deref(), &folder.join(file)));
        downloaded.transpose().map(drop).with_context(|| format!("downloading {file}"))
    };
    OPTIONAL_FILES.iter().chain(required).try_for_each(|file| get(file))?;
    weights(&folder)?.iter().try_for_each(|file| get(file))?;
    require_complete(&folder)?;
    write_atomically(&root.join("refs/main"), listing.sha.as_bytes()).map(|()| folder)
}

/// hf-hub's own download needs an ETag on a ranged GET, which not every mirror sends.
fn download(url: &str, token: Option<&str>, path: &Path) -> Result<()> {
    let agent = ureq::builder()
        .try_proxy_from_env(true)
        .timeout_read(STALL)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost);
    let request =
        token.iter().fold(agent.build().get(url), |get, token| get.set("Authorization", &format!("Bearer {token}")));
    let response = request.call().map_err(|error| explain(Box::new(error).into()))?;
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} ({eta} left)")?;
    let bar = response
        .header("content-length")
        .and_then(|len| len.parse().ok())
        .map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar.with_style(style).with_message(path.file_name().unwrap_or_default().display().to_string());
    copy_atomically(path, bar.wrap_read(response.into_reader()))
}

fn is_hub_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

fn explain(error: ApiError) -> anyhow::Error {
    match &error {
        ApiError::RequestError(request) => match **request {
            ureq::Error::Status(status @ (401 | 403 | 404), _) => anyhow!(
                "there is no such folder, and the hub answered {status}. Check the name; for a private or gated \
                 model, accept its terms and set HF_TOKEN"
            ),
            _ => anyhow!("the hub cannot be reached ({request}). Try again, or name a folder"),
        },
        _ => anyhow!("{error}"),
    }
}
