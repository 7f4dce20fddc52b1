//! The shape of the code: the sidecar's folders import in one direction, and no two files import each other.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod imports;

use std::collections::BTreeSet;

use imports::{Graph, Module};
use usher_harness::root;

const CRATES: [&str; 9] = [
    "sidecar",
    "sidecar/scheduler",
    "sidecar/kv-events",
    "sidecar/picker",
    "sidecar/sim",
    "sidecar/promtext",
    "filter",
    "filter/api",
    "filter/wire",
];

/// Each folder of `sidecar/src`, and the others that it may import.
const LAYERS: [(&str, &[&str]); 8] = [
    ("cli", &["serve", "frontend", "observe", "sources", "envoy", "scheduler", "base"]),
    ("serve", &["frontend", "observe", "sources", "envoy", "scheduler", "base"]),
    ("frontend", &["envoy", "scheduler", "base"]),
    ("observe", &["sources", "scheduler", "base"]),
    ("sources", &["scheduler", "base"]),
    ("envoy", &["base"]),
    ("scheduler", &["base"]),
    ("base", &[]),
];

fn graph(package: &str) -> Graph {
    imports::read(&root().join(package).join("src"))
}

fn wrong_way(graph: &Graph) -> Vec<String> {
    let allowed =
        |from: &str, to: &str| from == to || LAYERS.iter().any(|&(it, below)| it == from && below.contains(&to));
    let edges = graph.iter().flat_map(|(from, imports)| imports.iter().map(move |to| (from, to)));
    let wrong = edges.filter(|(from, to)| from.first().zip(to.first()).is_some_and(|(from, to)| !allowed(from, to)));
    wrong.map(|(from, to)| format!("{} -> {}", from.join("::"), to.join("::"))).collect()
}

/// The modules that import themselves, by way of others.
fn in_cycles(graph: &Graph) -> Vec<String> {
    let reaches_itself = |start: &Module| {
        let (mut seen, mut next) = (BTreeSet::new(), Vec::from_iter(&graph[start]));
        while let Some(module) = next.pop() {
            if seen.insert(module) {
                next.extend(&graph[module]);
            }
        }
        seen.contains(start)
    };
    graph.keys().filter(|module| reaches_itself(module)).map(|module| module.join("::")).collect()
}

#[test]
fn the_sidecars_folders_import_only_downward() {
    assert_eq!(wrong_way(&graph("sidecar")), [""; 0]);
}

#[test]
fn every_folder_has_a_layer_and_is_on_the_map() {
    let graph = graph("sidecar");
    let folders: BTreeSet<_> = graph.keys().filter_map(|module| module.first()).map(String::as_str).collect();
    assert_eq!(folders, LAYERS.map(|(folder, _)| folder).into());

    let map = std::fs::read_to_string(root().join("docs/contributing/architecture.md")).unwrap();
    let parents = graph.keys().filter_map(|module| module.iter().rev().nth(1));
    let missing: BTreeSet<_> = parents.filter(|folder| !map.contains(&format!("{folder}/"))).collect();
    assert!(missing.is_empty(), "docs/contributing/architecture.md lacks {missing:?}");
}

#[test]
fn no_crate_has_an_import_cycle() {
    let cycles = CRATES.map(|package| (package, in_cycles(&graph(package))));
    assert!(cycles.iter().all(|(_, modules)| modules.is_empty()), "{cycles:?}");
}

#[test]
fn imports_are_seen_through_re_exports_and_in_plain_paths() {
    let source = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("lib.rs", "mod base; mod serve; pub use serve::*;"),
        ("base.rs", "use crate::{Stage as Step}; pub fn log() {} #[cfg(test)] mod tests { use crate::serve; }"),
        ("serve.rs", "pub struct Stage; fn run() { super::base::log() }"),
    ] {
        std::fs::write(source.path().join(file), text).unwrap();
    }
    let graph = imports::read(source.path());
    assert_eq!(wrong_way(&graph), ["base -> serve"]);
    assert_eq!(in_cycles(&graph), ["base", "serve"]);
}
