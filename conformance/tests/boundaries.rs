//! Imports go one way, among the crates and among each one's folders.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use regex_lite::Regex;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

const CRATES: [&str; 8] = [
    "coaster-worker/protocol",
    "coaster-worker",
    "coaster-core/engine",
    "coaster-core/service",
    "coaster-core",
    "lrm-mocks",
    "conformance/simulator",
    "conformance",
];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|it| it == "rs")).collect()
}

fn assert_goes_without(package: &str, banned: &[&str]) {
    let options = ["tree", "--locked", "--offline", "--edges=normal", "--prefix=none", "--package"];
    let tree = Command::new(env!("CARGO")).args(options).arg(package).output().unwrap();
    let tree = String::from_utf8(tree.stdout).unwrap();
    assert!(tree.starts_with(package), "{tree}");
    for name in tree.lines().filter_map(|line| line.split(' ').next()) {
        assert!(!banned.contains(&name), "{package} depends on {name}");
    }
}

#[test]
fn the_engine_does_no_io() {
    assert_goes_without("coaster-engine", &["tokio", "rusqlite", "rustix", "fastrand"]);
    let io = Regex::new(r"std::(fs|net|io|thread|env|process)|Instant|SystemTime").unwrap();
    for folder in ["coaster-core/engine/src", "coaster-worker/src/state"] {
        for path in sources(&Path::new(ROOT).join(folder)) {
            let text = std::fs::read_to_string(&path).unwrap();
            assert!(!io.is_match(&text) && !text.contains("tokio"), "{path:?}");
        }
    }
}

#[test]
fn the_service_neither_draws_nor_parses_arguments() {
    assert_goes_without("coaster-service", &["clap", "indicatif", "maud", "csv", "coaster-worker"]);
}

#[test]
fn the_mocks_share_no_code_with_what_they_test() {
    assert_goes_without("lrm-mocks", &["coaster-protocol"]);
}

#[test]
fn clients_do_not_reach_into_the_store() {
    for folder in ["coaster-core/src", "conformance/src"] {
        for path in sources(&Path::new(ROOT).join(folder)) {
            assert!(!std::fs::read_to_string(&path).unwrap().contains("::store::"), "{path:?}");
        }
    }
}

/// For each module of a crate, the siblings that it or its children import.
fn imports(src: &Path) -> BTreeMap<Vec<String>, BTreeSet<Vec<String>>> {
    let path_in_code = Regex::new(r"\b(crate|super)((?:::\w+)+)").unwrap();
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for file in sources(src) {
        let relative = file.strip_prefix(src).unwrap().with_extension("");
        let names = relative.iter().map(|name| name.to_str().unwrap().to_owned());
        let from: Vec<String> =
            names.filter(|name| !["mod", "lib", "main"].contains(&&**name)).collect();
        let text = std::fs::read_to_string(&file).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let code = code.lines().filter(|line| !line.trim_start().starts_with("//"));
        for found in code.flat_map(|line| path_in_code.captures_iter(line)) {
            let mut to =
                if &found[1] == "crate" { Vec::new() } else { from[..from.len() - 1].to_vec() };
            to.extend(found[2].split("::").skip(1).map(str::to_owned));
            let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
            if shared < from.len() && shared < to.len() {
                imports.entry(from[..=shared].to_vec()).or_default().insert(to[..=shared].to_vec());
            }
        }
    }
    imports
}

#[test]
fn no_folder_imports_itself_by_way_of_others() {
    for name in CRATES {
        let src = Path::new(ROOT).join(name).join("src");
        let imports = imports(&src);
        assert!(!imports.is_empty(), "{name}");
        for folder in imports.keys().filter(|module| src.join(module.join("/")).is_dir()) {
            let (mut reached, mut next) = (BTreeSet::new(), Vec::from_iter(&imports[folder]));
            while let Some(module) = next.pop() {
                if reached.insert(module) {
                    next.extend(imports.get(module).into_iter().flatten());
                }
            }
            assert!(!reached.contains(folder), "{name}: {folder:?} is among {reached:?}");
        }
    }
}
