//! Finds a checkpoint: a folder, the Hugging Face cache, or the hub.

use std::collections::{BTreeSet, HashMap};
use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::api::sync::{ApiBuilder, ApiError};
use hf_hub::{Cache, Repo, RepoType};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;
use ureq::RedirectAuthHeaders;

use super::gguf::is_gguf;
use crate::files::{copy_atomically, read_json, write_atomically};

/// A caching mirror may fetch a whole file before it sends a byte.
const STALL: Duration = Duration::from_secs(300);
/// The single file and the index of shards, for each format in the order that we prefer them.
const WEIGHTS: [[&str; 2]; 2] =
    [["model.safetensors", "model.safetensors.index.json"], ["pytorch_model.bin", "pytorch_model.bin.index.json"]];
pub const TOKENIZER: &str = "tokenizer.json";
pub const SENTENCE_PIECE: &str = "tokenizer.model";
const CONFIG: &str = "config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TOKENIZER_FILES: [&str; 2] = [TOKENIZER, TOKENIZER_CONFIG];
const OPTIONAL_FILES: [&str; 7] = [
    "added_tokens.json",
    "generation_config.json",
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "chat_template.jinja",
    WEIGHTS[0][1],
    WEIGHTS[1][1],
];
pub const ADAPTER_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

/// Whether a folder, or a repository on the hub, has a file.
type Has<'a> = &'a dyn Fn(&str) -> bool;

/// A model's folder or GGUF file, downloaded if need be. `owner/name:file.gguf` is a file on the hub.
pub fn language_model(name: &str) -> Result<PathBuf> {
    let path = Path::new(name);
    let file = match name.split_once(':') {
        _ if !is_gguf(path) || path.is_dir() => return model_folder(name),
        _ if path.exists() => Ok(path.into()),
        Some((repository, file)) if is_hub_id(repository) && file.split('/').all(is_hub_name) => {
            let download = || fetch(repository, &|_, _| Ok(vec![file.into()])).map(|folder| folder.join(file));
            cached_file(repository, file).map_or_else(download, Ok)
        }
        _ => Err(anyhow!("there is no such file, and it is not of the form `owner/name:file.gguf`")),
    };
    file.with_context(|| format!("cannot get the model `{name}`"))
}

fn cache() -> Cache {
    env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |folder| Cache::new(folder.into()))
}

/// A file that stands alone, from any snapshot: getting another file of its repository may have moved `main` on.
fn cached_file(repository: &str, file: &str) -> Option<PathBuf> {
    let snapshots = cache().path().join(Repo::model(repository.into()).folder_name()).join("snapshots");
    let copies = fs::read_dir(snapshots).ok()?.flatten().map(|snapshot| snapshot.path().join(file));
    copies.filter_map(|copy| Some((copy.metadata().ok()?.modified().ok()?, copy))).max().map(|(_, newest)| newest)
}

/// The folder of a model, downloaded if need be.
pub fn model_folder(name: &str) -> Result<PathBuf> {
    let needed = |folder: &Path, has: Has| {
        let small = [CONFIG, first_of([TOKENIZER, SENTENCE_PIECE], has)].map(String::from);
        Ok(small.into_iter().chain(weight_files(folder, has)?).collect())
    };
    fetch(name, &needed).with_context(|| format!("cannot get the model `{name}`"))
}

/// The folder of a PEFT adapter, downloaded if need be.
pub fn adapter_folder(name: &str) -> Result<PathBuf> {
    let needed = |_: &Path, has: Has| Ok(vec![ADAPTER_FILES[0].into(), adapter_weights(has).into()]);
    fetch(name, &needed).with_context(|| format!("cannot get the adapter `{name}`"))
}

pub(super) fn adapter_weights(has: Has) -> &'static str {
    first_of([ADAPTER_FILES[1], "adapter_model.bin"], has)
}

/// The first file that is there, or else the first.
fn first_of<const N: usize>(files: [&'static str; N], has: Has) -> &'static str {
    files.into_iter().find(|file| has(file)).unwrap_or(files[0])
}

/// The names of the files that hold a model's weights. Any index must be in `folder` already.
pub(super) fn weight_files(folder: &Path, has: Has) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let index = first_of([WEIGHTS[0][0], WEIGHTS[0][1], WEIGHTS[1][0], WEIGHTS[1][1]], has);
    if !index.ends_with(".json") {
        return Ok(BTreeSet::from([index.to_owned()]));
    }
    let shards: BTreeSet<_> = read_json::<Index>(&folder.join(index))?.weight_map.into_values().collect();
    let outside = shards.iter().find(|shard| Path::new(shard).file_name() != Some(shard.as_ref()));
    outside.map_or(Ok(()), |shard| Err(anyhow!("{index} names `{shard}`, which is outside the model's folder")))?;
    Ok(shards)
}

fn fetch(name: &str, needed: &dyn Fn(&Path, Has) -> Result<Vec<String>>) -> Result<PathBuf> {
    let require_complete = |folder: &Path| {
        let has = |file: &str| folder.join(file).exists();
        let files = needed(folder, &has)?;
        files
            .iter()
            .find(|file| !has(file))
            .map_or(Ok(()), |file| Err(anyhow!("it has no {file}; get it again")))
            .map(|()| files)
    };
    if Path::new(name).is_dir() {
        return require_complete(Path::new(name)).map(|_| name.into());
    }
    ensure!(is_hub_id(name), "there is no such folder, and it is not a hub id such as `owner/name`");

    // Weights are fetched last, so a snapshot that has them needs no network.
    let cache = cache();
    let snapshot = cache.model(name.to_owned()).get("");
    // Another tool may have cached a model without its chat template, or with only its older tokenizer.
    let is_settled = |folder: &Path, file: &str| folder.join(file).exists() || absence_marker(folder, file).exists();
    let is_whole = |folder: &PathBuf| {
        let has_tokenizer = || TOKENIZER_FILES.iter().all(|file| is_settled(folder, file));
        require_complete(folder).is_ok_and(|files| files[0] != CONFIG || has_tokenizer())
    };
    if let Some(folder) = snapshot.filter(is_whole) {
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
    let is_listed = |file: &str| listing.siblings.iter().any(|listed| listed.rfilename == file);
    let get = |file: &str| {
        let is_wanted = is_listed(file) && !folder.join(file).exists();
        let downloaded = is_wanted.then(|| download(&repo.url(file), token.as_deref(), &folder.join(file)));
        downloaded.transpose().map(drop).with_context(|| format!("downloading {file}"))
    };
    OPTIONAL_FILES.iter().try_for_each(|file| get(file))?;
    let files = needed(&folder, &is_listed)?;
    if let Some(missing) = files.iter().find(|file| !is_listed(file)) {
        let packed = listing.siblings.iter().map(|file| &file.rfilename).find(|file| is_gguf(file.as_ref()));
        let hint = packed.map(|file| format!("; name one of its GGUF files, such as `{name}:{file}`"));
        bail!("it has no {missing}{}", hint.unwrap_or_default());
    }
    files.iter().try_for_each(|file| get(file))?;
    for file in TOKENIZER_FILES.iter().filter(|file| !is_listed(file)) {
        let marker = absence_marker(&folder, file);
        marker.parent().map(fs::create_dir_all).transpose()?;
        write_atomically(&marker, &[])?;
    }
    write_atomically(&root.join("refs/main"), listing.sha.as_bytes()).map(|()| folder)
}

/// Where Hugging Face's tools note that a snapshot has no such file, and so need not ask again.
fn absence_marker(snapshot: &Path, file: &str) -> PathBuf {
    let (root, commit) = (snapshot.ancestors().nth(2).unwrap_or(snapshot), snapshot.file_name().unwrap_or_default());
    root.join(".no_exist").join(commit).join(file)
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
    path.parent().map(fs::create_dir_all).transpose()?;
    copy_atomically(path, bar.wrap_read(response.into_reader())).map_err(|error| {
        match error.downcast_ref().map(io::Error::kind) {
            Some(StorageFull | QuotaExceeded) => anyhow!("{error:#}; free some space, or set HF_HOME to another disk"),
            _ => anyhow!("{error:#}; run the command again, which keeps the files that are whole"),
        }
    })
}

fn is_hub_name(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_hub_id(name: &str) -> bool {
    name.split('/').count() <= 2 && name.split('/').all(is_hub_name)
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
