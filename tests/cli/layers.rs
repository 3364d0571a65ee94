//! Data moves one way through the source's folders.

use std::path::Path;

/// Each may import only from those before it. docs/architecture.md has their jobs.
const FOLDERS: [&str; 15] = [
    "text", "sys", "model", "estimate", "cost", "analysis", "host", "sources", "collect", "stacks",
    "bench", "record", "output", "tui", "commands",
];

fn assert_imports_none_of(later: &[&str], path: &Path) {
    if path.is_dir() {
        for entry in path.read_dir().unwrap() {
            assert_imports_none_of(later, &entry.unwrap().path());
        }
    } else if path.extension().is_some_and(|it| it == "rs") && !path.ends_with("tests.rs") {
        let source = std::fs::read_to_string(path).unwrap();
        let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
        for folder in later {
            let import = format!("crate::{folder}::");
            assert!(!code.contains(&import), "{} has {import}", path.display());
        }
    }
}

#[test]
fn each_folder_imports_only_from_those_above_it() {
    for (at, folder) in FOLDERS.iter().enumerate() {
        assert_imports_none_of(&FOLDERS[at + 1..], &Path::new("src").join(folder));
    }
}
