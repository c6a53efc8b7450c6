//! Each folder of the runtime uses only those below it, as `docs/architecture.md` lists them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};

/// Lowest first.
const HOST: [&str; 12] = [
    "error",
    "call",
    "collectives",
    "codecs",
    "epilogues",
    "local_sum",
    "language",
    "plan",
    "trace",
    "backend",
    "comm",
    "tools",
];
const TRANSPORTS: [&str; 14] = [
    "fault",
    "os",
    "topology",
    "config",
    "job",
    "local",
    "connection",
    "control",
    "net",
    "collnet",
    "rank",
    "health",
    "bootstrap",
    "endpoint",
];

/// Every path in some code, with the braces of a `use` multiplied out.
fn paths(tokens: TokenStream, prefix: &[String], found: &mut Vec<Vec<String>>) {
    let (mut path, mut is_open) = (prefix.to_vec(), true);
    for token in tokens {
        match token {
            TokenTree::Punct(mark) if mark.as_char() == ':' => {
                is_open |= mark.spacing() == proc_macro2::Spacing::Joint
            }
            TokenTree::Ident(name) if is_open => {
                path.push(name.to_string());
                is_open = false;
            }
            other => {
                if let TokenTree::Group(group) = &other {
                    paths(group.stream(), if is_open { &path } else { &[] }, found);
                }
                found.push(std::mem::replace(&mut path, prefix.to_vec()));
                is_open = !matches!(other, TokenTree::Ident(_));
                path.extend((!is_open).then(|| other.to_string()));
            }
        }
    }
    found.push(path);
}

/// Those of a file, but for its tests, which may use the whole crate.
fn paths_in(file: &Path) -> Vec<Vec<String>> {
    let (text, mut found) = (fs::read_to_string(file).unwrap(), Vec::new());
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    paths(code.parse().unwrap(), &[], &mut found);
    found
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    entries
        .flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

fn upward_imports(root: &Path, layers: &[&str]) -> Vec<String> {
    let level = |name: &str| layers.iter().position(|layer| *layer == name);
    let exports = paths_in(&root.join("lib.rs")).into_iter();
    let exports = BTreeMap::from_iter(
        exports.filter_map(|path| Some((path.last()?.clone(), level(&path[0])?))),
    );
    let mut upward = Vec::new();
    for file in files(root) {
        let module = file.strip_prefix(root).unwrap().with_extension("");
        let module = Vec::from_iter(
            module
                .iter()
                .map(|part| part.to_str().unwrap())
                .filter(|part| *part != "mod"),
        );
        if module == ["lib"] || module.contains(&"tests") {
            continue;
        }
        let own = level(module[0]).unwrap_or_else(|| panic!("{} is in no layer", file.display()));
        for path in paths_in(&file) {
            let first = match path.iter().take_while(|part| *part == "super").count() {
                0 if path.first().is_some_and(|first| first == "crate") => path.get(1),
                supers if supers == module.len() => path.get(supers),
                _ => None,
            };
            let used = first.and_then(|name| level(name).or(exports.get(name).copied()));
            if used > Some(own) {
                upward.push(format!("{} uses {}", module.join("/"), path.join("::")));
            }
        }
    }
    upward
}

#[test]
fn each_layer_uses_only_those_below_it() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    for (root, layers) in [("host/src", &HOST[..]), ("transports/src", &TRANSPORTS)] {
        assert_eq!(upward_imports(&workspace.join(root), layers), [""; 0]);
    }
}

#[test]
fn an_upward_import_is_found_however_it_is_spelt() {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in [
        (
            "lib.rs",
            "pub use high::{High, inner::Deep}; pub use low::Low;",
        ),
        ("high.rs", "use crate::{Low, low::Other};"),
        (
            "low.rs",
            "use crate::{Low, Deep}; use super::high::A; fn f(_: u8) { crate::High::new() }",
        ),
    ] {
        fs::write(root.path().join(name), text).unwrap();
    }
    assert_eq!(
        upward_imports(root.path(), &["low", "high"]),
        [
            "low uses crate::Deep",
            "low uses super::high::A",
            "low uses crate::High::new"
        ]
    );
}
