//! The filters and clusters that an operator adds to Envoy.
//!
//! A filter that is missing, or cannot reach its service, may let every request through. So doubtful files are refused.

use std::path::PathBuf;

use anyhow::{Context as _, ensure};
use serde::Serialize;
use serde_json::Value;

use crate::base::text;

const OWN_CLUSTERS: [&str; 4] = ["usher_pool", "usher_sidecar", "usher_collector", "envoy_admin"];

#[derive(Debug, Serialize)]
pub struct Extensions {
    filters: Vec<Value>,
    clusters: Vec<Value>,
}

impl Extensions {
    pub fn read(filter_files: &[PathBuf], cluster_files: &[PathBuf]) -> anyhow::Result<Self> {
        let filters = lists(filter_files, "--http-filters")?;
        let clusters = lists(cluster_files, "--envoy-clusters")?;
        let mut known = vec![OWN_CLUSTERS[0], OWN_CLUSTERS[1], OWN_CLUSTERS[3]];
        for name in clusters.iter().map(name) {
            ensure!(
                !OWN_CLUSTERS.contains(&name),
                "--envoy-clusters: {name} is the name of one of usher's own clusters"
            );
            ensure!(!known.contains(&name), "--envoy-clusters: {name} is defined twice");
            known.push(name);
        }
        for filter in &filters {
            if let Some(absent) = clusters_named_in(filter).into_iter().find(|cluster| !known.contains(cluster)) {
                anyhow::bail!(
                    "the filter {} calls the cluster {absent}, which does not exist: add it with --envoy-clusters",
                    name(filter)
                );
            }
        }
        Ok(Self { filters, clusters })
    }
}

fn lists(files: &[PathBuf], flag: &str) -> anyhow::Result<Vec<Value>> {
    let mut all = Vec::new();
    for path in files {
        let at_fault = || format!("{flag} {}", path.display());
        let list: Option<Vec<Value>> = text::yaml(&text::read(path)?).with_context(at_fault)?;
        let list =
            list.with_context(|| format!("{} is empty: leave the flag out, or write [] for none", at_fault()))?;
        ensure!(list.iter().all(|entry| entry["name"].is_string()), "{}: each entry needs a name", at_fault());
        all.extend(list);
    }
    Ok(all)
}

fn name(entry: &Value) -> &str {
    entry["name"].as_str().unwrap_or_default()
}

/// Envoy names a cluster in two ways: as that of a gRPC service, and beside an HTTP URI.
fn clusters_named_in(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(clusters_named_in).collect(),
        Value::Object(fields) => {
            let keys = if fields.contains_key("uri") { &["cluster"][..] } else { &["cluster_name", "clusterName"] };
            let own = keys.iter().filter_map(|&key| fields.get(key)?.as_str());
            own.chain(fields.values().flat_map(clusters_named_in)).collect()
        }
        _ => Vec::new(),
    }
}
