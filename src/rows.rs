//! Reads rows from JSONL and CSV files, as people and spreadsheets save them.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// Records in which to look for the header, past any title.
const HEADER_SEARCH: usize = 20;

pub struct Row {
    pub line: usize,
    /// The row as it was written, or why it cannot be read.
    pub fields: Result<Map<String, Value>>,
}

/// `Best Answer`, `best-answer` and `BEST_ANSWER` are one name.
pub fn canonical(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}

impl Row {
    /// Reads the row as `T`. In the `structured` fields, a string that holds a JSON list or object is that value.
    pub fn parse<T: DeserializeOwned>(&self, structured: &[&str]) -> Result<T> {
        let parse = || {
            let mut fields = Map::new();
            for (name, value) in self.fields.as_ref().map_err(|error| anyhow!("{error:#}"))? {
                let name = canonical(name);
                let inner = value.as_str().filter(|_| structured.contains(&name.as_str()));
                let value = inner
                    .and_then(|text| serde_json::from_str(text).ok())
                    .filter(|inner: &Value| inner.is_array() || inner.is_object())
                    .unwrap_or_else(|| value.clone());
                if !value.is_null() {
                    ensure!(fields.insert(name.clone(), value).is_none(), "the field `{name}` appears twice");
                }
            }
            Ok(serde_path_to_error::deserialize(fields)?)
        };
        parse().with_context(|| format!("line {}", self.line))
    }
}

/// The rows of a file: CSV if its name ends in `.csv` or `.tsv`, else JSONL. A CSV's header is the first line that
/// names one of `columns`.
pub fn read(path: &Path, columns: &[&str]) -> Result<Box<dyn Iterator<Item = Row>>> {
    let rows = if is_table(path) { table(path, columns) } else { json_lines(path) };
    rows.with_context(|| format!("cannot read {}", path.display()))
}

/// Fails now if rows could not be written to `path` later, and read back.
pub fn require_output(path: &Path, input: &Path) -> Result<()> {
    ensure!(!is_table(path), "{} will be JSONL, so its name must not end in .csv or .tsv", path.display());
    crate::files::require_writable(path, input)
}

fn is_table(path: &Path) -> bool {
    path.extension().is_some_and(|end| end.eq_ignore_ascii_case("csv") || end.eq_ignore_ascii_case("tsv"))
}

/// Up to `limit` rows as `T` that pass `check`, for uses where a bad row must stop the work.
pub fn read_all<T: DeserializeOwned>(
    path: &Path,
    columns: &[&str],
    structured: &[&str],
    limit: Option<usize>,
    check: impl Fn(&T) -> Result<()>,
) -> Result<Vec<T>> {
    let rows = read(path, columns)?.take(limit.unwrap_or(usize::MAX)).map(|row| {
        let parsed = row.parse(structured)?;
        check(&parsed).map(|()| parsed).with_context(|| format!("line {}", row.line))
    });
    let rows: Vec<T> = rows.collect::<Result<_>>().with_context(|| path.display().to_string())?;
    ensure!(!rows.is_empty(), "{} has no rows", path.display());
    Ok(rows)
}

fn open(path: &Path) -> Result<impl Read + use<>> {
    ensure!(
        std::fs::metadata(path)?.is_file(),
        "it must be a file, which can be read twice, and not a folder or a pipe"
    );
    Ok(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(File::open(path)?))
}

fn json_lines(path: &Path) -> Result<Box<dyn Iterator<Item = Row>>> {
    let lines = (1..).zip(BufReader::new(open(path)?).split(b'\n'));
    let mut lines =
        lines.filter(|(_, bytes)| !bytes.as_ref().is_ok_and(|bytes| bytes.trim_ascii().is_empty())).peekable();
    if let Some((_, Ok(first))) = lines.peek().map(|(line, bytes)| (line, bytes.as_ref().map(|it| it.trim_ascii()))) {
        let is_array = first == b"[" || first.starts_with(b"[{") || first.starts_with(b"[ {");
        ensure!(!is_array, "it is one JSON array, and not a row on each line; convert it with `jq -c '.[]'`");
        let is_table = !first.starts_with(b"{") && first.contains(&b'\t');
        ensure!(!is_table, "it looks like a table, whose name must end in .csv or .tsv");
    }
    Ok(Box::new(lines.map(|(line, bytes)| {
        let parse = || {
            let text = String::from_utf8(bytes?).map_err(|_| anyhow!(NOT_UTF8))?;
            let problem = |error: serde_json::Error| error.to_string().replace("at line 1 ", "at ");
            serde_json::from_str(&text)
                .map_err(|error| anyhow!("it is not a JSON object on one line, as JSONL has it: {}", problem(error)))
        };
        Row { line, fields: parse() }
    })))
}

/// A blank record after the file's end. It shows up inside a cell only if that cell's quote was never closed.
const END_MARK: &[u8] = b"\n\x0c\x0c";
const NOT_UTF8: &str = "it is not UTF-8; save the file as UTF-8";

fn is_blank(cell: &[u8]) -> bool {
    cell.trim_ascii().is_empty()
}

fn cells(record: &csv::ByteRecord) -> impl Iterator<Item = String> {
    record.iter().map(|cell| String::from_utf8_lossy(cell).trim().to_owned())
}

/// The line of the first text at or after each of some rising offsets. csv's own count stops short of CRLF and blanks.
fn line_finder(text: impl Read) -> impl FnMut(u64) -> usize {
    let (mut bytes, mut line) = ((0..).zip(BufReader::new(text).bytes().map_while(Result::ok)).peekable(), 1);
    move |offset| {
        while let Some((_, byte)) = bytes.next_if(|&(at, byte)| at < offset || matches!(byte, b'\r' | b'\n')) {
            line += usize::from(byte == b'\n' || byte == b'\r' && bytes.peek().is_none_or(|next| next.1 != b'\n'));
        }
        line
    }
}

fn table(path: &Path, columns: &[&str]) -> Result<Box<dyn Iterator<Item = Row>>> {
    let names_a_column = |record: &csv::ByteRecord| cells(record).any(|cell| columns.contains(&&*canonical(&cell)));
    let mut candidates = Vec::new();
    for separator in SEPARATORS {
        let reader = csv::ReaderBuilder::new()
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .from_reader(open(path)?.chain(END_MARK));
        let is_blank_record = |record: &csv::ByteRecord| record.iter().all(is_blank);
        let mut records =
            reader.into_byte_records().filter(move |it| !it.as_ref().is_ok_and(is_blank_record)).peekable();
        let header = records.by_ref().take(HEADER_SEARCH).map_while(Result::ok).find(names_a_column);
        candidates.extend(header.map(|header| (cells(&header).collect::<Vec<_>>(), records)));
    }
    let widest = candidates.into_iter().rev().max_by_key(|(header, _)| header.len());
    let (header, mut records) =
        widest.with_context(|| format!("no header names a column `{}`", columns.join("` or `")))?;
    let is_ambiguous = records.peek().is_some_and(|next| next.as_ref().is_ok_and(names_a_column));
    ensure!(!is_ambiguous, "two lines in a row could be the header; remove the title above it");
    let repeated = header.iter().enumerate().find(|(at, name)| !name.is_empty() && header[..*at].contains(name));
    repeated.map_or(Ok(()), |(_, name)| Err(anyhow!("the column `{name}` appears twice")))?;

    let mut line_at = line_finder(open(path)?);
    Ok(Box::new(records.map(move |record| {
        let line = record.as_ref().ok().and_then(|record| record.position()).map_or(0, |at| line_at(at.byte()));
        let parse = || {
            let record = csv::StringRecord::from_byte_record(record?).map_err(|_| anyhow!(NOT_UTF8))?;
            let is_open = record.iter().any(|cell| cell.as_bytes().ends_with(END_MARK));
            ensure!(!is_open, "a quote is never closed, so the rest of the file is one cell");
            let is_torn =
                |cell: &str| cell.starts_with(' ') && cell.trim().starts_with('"') && cell.matches('"').count() == 1;
            ensure!(!record.iter().any(is_torn), "a quoted cell must follow its separator with no space between");
            let fits = record.iter().skip(header.len()).all(|cell| is_blank(cell.as_bytes()));
            ensure!(fits, "it has more cells than the header; quote any text that holds the separator");
            let cells =
                header.iter().zip(&record).filter(|(name, cell)| !name.is_empty() && !is_blank(cell.as_bytes()));
            Ok(cells.map(|(name, cell)| (name.clone(), cell.replace("\r\n", "\n").into())).collect())
        };
        Row { line, fields: parse() }
    })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, serde::Deserialize)]
    struct Sample {
        best_text: String,
        ids: Option<Vec<u32>>,
    }

    fn parse(extension: &str, bytes: &[u8]) -> Result<Vec<Sample>> {
        let file = tempfile::NamedTempFile::with_suffix(extension).unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_all(file.path(), &["best_text"], &["ids"], None, |_| Ok(()))
    }

    #[test]
    fn saved_forms_give_the_same_rows() {
        let clean =
            [Sample { best_text: "é, 1".into(), ids: Some(vec![1]) }, Sample { best_text: "2".into(), ids: None }];
        let utf16: Vec<u8> =
            "\u{feff}best_text\tids\r\né, 1\t[1]\r\n2\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for (extension, bytes) in [
            (
                ".jsonl",
                "\u{feff}{\"Best Text\": \"é, 1\", \"ids\": [1]}\r\n\r\n{\"best_text\": \"2\", \"ids\": null}"
                    .as_bytes(),
            ),
            (".csv", "best_text,ids\n\"é, 1\",[1]\n2,\n".as_bytes()),
            (".CSV", "\u{feff}Export, 2025;\r\n\r\n BEST-TEXT ;Ids;\r\né, 1;[1];\r\n;;\r\n2;;\r\n".as_bytes()),
            (".tsv", &utf16),
        ] {
            assert_eq!(parse(extension, bytes).unwrap(), clean);
        }
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        for (extension, bytes, message) in [
            (".jsonl", &b"\n{\"best_text\": 1}"[..], "line 2: best_text: invalid type"),
            (".jsonl", b"{\"best_text\": \"\xe9\"}", "line 1: it is not UTF-8"),
            (".csv", b"best_text\na\nb,c", "line 3: it has more cells"),
            (".csv", b"best_text\na\n\"b\nc\n", "line 3: a quote is never closed"),
            (".csv", b"best_text\r\na\r\n\r\nb,c\r\n", "line 4: it has more cells"),
            (".csv", b"best_text\ra\rb,c\r", "line 3: it has more cells"),
            (".csv", b"ids, best_text, more\n, \"a, b\"", "line 2: a quoted cell must follow"),
            (".csv", b"Best text, as exported\nids,best_text\n,a", "remove the title"),
            (".json", b"[\n{\"best_text\": \"a\"}\n]", "one JSON array"),
            (".txt", b"best_text\tids\na\t", "must end in .csv or .tsv"),
            (".csv", b"other\na", "no header names a column `best_text`"),
        ] {
            let error = format!("{:#}", parse(extension, bytes).unwrap_err());
            assert!(error.contains(message), "{error}");
        }
    }
}
