//! Reading small files, and writing files so that an interrupt loses nothing.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

/// A file's text, in UTF-8 or as its byte order mark says.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, is_broken) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_broken, "{} is not valid UTF-8; save it as UTF-8", path.display());
    Ok(text.into())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("cannot parse {}", path.display()))
}

/// A model's small files: those in its folder, and those that were made for it in memory.
#[derive(Default)]
pub struct Papers {
    folder: Option<PathBuf>,
    made: HashMap<&'static str, String>,
}

impl Papers {
    pub fn of(folder: &Path) -> Self {
        Self { folder: Some(folder.into()), ..Self::default() }
    }

    pub fn with(mut self, name: &'static str, contents: impl ToString) -> Self {
        self.made.insert(name, contents.to_string());
        self
    }

    pub fn has(&self, name: &str) -> bool {
        self.made.contains_key(name) || self.folder.iter().any(|folder| folder.join(name).exists())
    }

    pub fn text(&self, name: &str) -> Result<String> {
        let from_folder = || read_text(&self.folder.as_ref().with_context(|| format!("it has no {name}"))?.join(name));
        self.made.get(name).cloned().map_or_else(from_folder, Ok)
    }

    /// The default stands for a file that does not exist.
    pub fn optional_json<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        let parse = || serde_json::from_str(&self.text(name)?).with_context(|| format!("cannot parse {name}"));
        if self.has(name) { parse() } else { Ok(T::default()) }
    }
}

fn scratch_beside(path: &Path) -> Result<NamedTempFile> {
    ensure!(!path.is_dir(), "it is a folder");
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Made as any other file is, so that it gets the usual permissions.
    Ok(tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?)
}

/// Fails now if `path` could not be written after hours of work, or if writing it would replace `input`.
pub fn require_writable(path: &Path, input: &Path) -> Result<()> {
    let is_input = path.canonicalize().is_ok_and(|path| input.canonicalize().is_ok_and(|input| input == path));
    ensure!(!is_input, "{} is the input; write to another file", path.display());
    scratch_beside(path).map(drop).with_context(|| format!("cannot write {}", path.display()))
}

/// Leaves either the old file or the whole new one.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    copy_atomically(path, bytes)
}

pub fn copy_atomically(path: &Path, mut source: impl io::Read) -> Result<()> {
    fill_atomically(path, |file| Ok(io::copy(&mut source, file).map(drop)?))
}

pub fn fill_atomically(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let write = || {
        let scratch = scratch_beside(path)?;
        let mut buffered = io::BufWriter::new(scratch.as_file());
        fill(&mut buffered)?;
        buffered.into_inner().map_err(io::IntoInnerError::into_error)?;
        scratch.as_file().sync_all()?;
        anyhow::Ok(scratch.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A short name for a run that reads `input` under `settings`. Only the same run may resume its files.
pub fn fingerprint(input: &Path, settings: &str) -> Result<String> {
    let mut hash = Sha256::new().chain_update(settings);
    File::open(input)
        .and_then(|mut file| io::copy(&mut file, &mut hash))
        .with_context(|| format!("cannot read {}", input.display()))?;
    Ok(format!("{:.12x}", hash.finalize()))
}

/// An output file that grows by lines under another name, and takes its own once it is whole.
pub struct ResumableLines {
    partial: PathBuf,
    whole: PathBuf,
    file: File,
}

impl ResumableLines {
    /// Continues the file that an interrupted run with this `fingerprint` left, if there is one.
    pub fn open(whole: &Path, fingerprint: &str) -> Result<Self> {
        let partial = whole.with_added_extension(format!("{fingerprint}.partial"));
        let open = || {
            let file = File::options().create(true).append(true).open(&partial)?;
            file.try_lock().context("another run is writing it")?;
            // An interrupt may have cut the last line short.
            let (mut reader, mut line, mut complete) = (BufReader::new(File::open(&partial)?), Vec::new(), 0);
            while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                complete += std::mem::take(&mut line).len() as u64;
            }
            file.set_len(complete)?;
            anyhow::Ok(file)
        };
        let file = open().with_context(|| format!("cannot write {}", partial.display()))?;
        Ok(Self { partial, whole: whole.to_owned(), file })
    }

    /// The lines written so far.
    pub fn lines(&self) -> Result<io::Lines<BufReader<File>>> {
        Ok(BufReader::new(File::open(&self.partial)?).lines())
    }

    pub fn push(&mut self, line: &str) -> Result<()> {
        self.file
            .write_all(format!("{line}\n").as_bytes())
            .with_context(|| format!("cannot write {}", self.partial.display()))
    }

    /// Gives the file's name to only the lines that `keep` accepts, by their index.
    pub fn finish_with(self, keep: impl Fn(usize) -> bool) -> Result<()> {
        self.copy_lines(&self.whole, keep)?;
        Ok(fs::remove_file(&self.partial)?)
    }

    pub fn copy_lines(&self, path: &Path, keep: impl Fn(usize) -> bool) -> Result<()> {
        let mut kept = self.lines()?.enumerate().filter(|(index, _)| keep(*index));
        fill_atomically(path, |file| kept.try_for_each(|(_, line)| Ok(writeln!(file, "{}", line?)?)))
    }

    pub fn finish(self) -> Result<()> {
        let renamed = self.file.sync_all().and_then(|()| fs::rename(&self.partial, &self.whole));
        renamed.with_context(|| format!("cannot write {}", self.whole.display()))
    }
}
