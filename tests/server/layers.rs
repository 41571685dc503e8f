//! A module imports only from the layers below its own.

use std::fs;
use std::path::{Path, PathBuf};

const LAYERS: [&[&str]; 7] = [
    &["cli"],
    &["http", "eval", "train"],
    &["service"],
    &["engine", "detect"],
    &["model", "cache", "decode"],
    &["kernels", "text"],
    &["config", "error", "files", "metrics", "rows"],
];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

#[test]
fn imports_point_down() {
    let root = PathBuf::from("src");
    let layer = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    for file in sources(&root).iter().filter(|file| !file.ends_with("lib.rs") && !file.ends_with("main.rs")) {
        let module = file.strip_prefix(&root).unwrap().iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        let (own, source) = (layer(module).expect("every module has a layer"), fs::read_to_string(file).unwrap());
        for path in source.split("crate::").skip(1) {
            let used = path.split(|c: char| !c.is_alphanumeric()).next().unwrap();
            // The last layer is plumbing, whose parts may use each other.
            let allowed = used == module || layer(used).is_none_or(|other| other > own || other == LAYERS.len() - 1);
            assert!(allowed, "{} imports {used}", file.display());
        }
        assert!(module == "http" || !source.contains("axum"), "{} uses axum", file.display());
        assert!(
            !matches!(module, "cache" | "decode") || !source.contains("candle"),
            "{} holds tensors",
            file.display()
        );
    }
}
