//! The flags that name a source.

use std::{fmt, net::SocketAddr, path::PathBuf};

use clap::{ArgGroup, value_parser};
use serde::Serialize;

use super::{
    entry::Entry,
    file::Entries,
    pool::Group,
    roles::{ROLE_LABEL, Roles},
    selector::Labels,
};

#[derive(Clone, Debug, Default, clap::Args, Serialize)]
#[group(skip)]
#[command(group = ArgGroup::new("source"))]
pub struct Args {
    /// A fixed list of model servers. A name gives one endpoint for each of its addresses
    #[arg(long, group = "source", value_name = "HOST:PORT,...", value_delimiter = ',', help_heading = HEADING)]
    pub(super) endpoints: Vec<Entry>,

    /// Further servers, which only prefill for those
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', help_heading = HEADING)]
    #[arg(requires = "endpoints", conflicts_with_all = ["endpoints_file", "endpoint_selector", "pool_name"])]
    pub(super) prefill_endpoints: Vec<Entry>,

    /// A file with one HOST:PORT on each line, reloaded when it changes
    #[arg(long, group = "source", value_name = "FILE", help_heading = HEADING)]
    pub(super) endpoints_file: Option<PathBuf>,

    /// A Kubernetes label selector for the model server pods, such as app=vllm
    #[arg(long, group = "source", value_name = "SELECTOR", value_parser = selector, help_heading = HEADING)]
    #[arg(requires = "endpoint_target_ports")]
    pub(super) endpoint_selector: Option<String>,

    /// The ports on which the selected pods serve. Each pod and port is one endpoint
    #[arg(long, value_name = "PORT,...", value_delimiter = ',', value_parser = value_parser!(u16).range(1..))]
    #[arg(conflicts_with_all = ["endpoints", "endpoints_file", "pool_name"], help_heading = HEADING)]
    pub(super) endpoint_target_ports: Vec<u16>,

    /// An InferencePool, whose selector and target ports are followed
    #[arg(long, group = "source", value_name = "NAME", value_parser = object_name, help_heading = HEADING)]
    pub(super) pool_name: Option<String>,

    /// The namespace of the pods and the pool [default: $NAMESPACE, else that of the Kubernetes credentials]
    #[arg(long, value_name = "NAMESPACE", value_parser = object_name, help_heading = HEADING)]
    pub(super) pool_namespace: Option<String>,

    /// The API group of the InferencePool
    #[arg(long, value_name = "GROUP", value_enum, default_value_t, help_heading = HEADING)]
    pub(super) pool_group: Group,

    #[command(flatten)]
    #[serde(flatten)]
    pub roles: Roles,
}

const HEADING: &str = "Source of endpoints";

impl Args {
    pub fn fixed(addresses: &[SocketAddr]) -> Self {
        Self { endpoints: addresses.iter().copied().map(Entry::from).collect(), ..Self::default() }
    }

    /// A server that is in both lists does both.
    pub(super) fn entries(&self) -> Entries {
        let role = |entry| if self.endpoints.contains(entry) { "prefill-decode" } else { "prefill" };
        let prefillers = self
            .prefill_endpoints
            .iter()
            .map(|entry| (entry.clone(), [(ROLE_LABEL.into(), role(entry).into())].into()));
        self.endpoints.iter().map(|entry| (entry.clone(), Labels::new())).chain(prefillers).collect()
    }

    pub fn is_given(&self) -> bool {
        !self.endpoints.is_empty()
            || self.endpoints_file.is_some()
            || self.endpoint_selector.is_some()
            || self.pool_name.is_some()
    }

    /// Names the pool alike on all its replicas, and no other pool.
    pub fn identity(&self) -> String {
        let mut entries: Vec<_> = self.endpoints.iter().map(ToString::to_string).collect();
        entries.sort();
        if entries.is_empty() { format!("{}/{self}", self.namespace("")) } else { entries.join(",") }
    }

    /// The name of the InferencePool, if that is the source.
    pub fn pool_name(&self) -> Option<&str> {
        self.pool_name.as_deref()
    }

    /// The API group of the InferencePool.
    pub fn pool_group(&self) -> &'static str {
        self.pool_group.name()
    }

    pub(super) fn namespace(&self, fallback: &str) -> String {
        let variable = || std::env::var("NAMESPACE").ok().filter(|namespace| !namespace.is_empty());
        self.pool_namespace.clone().or_else(variable).unwrap_or_else(|| fallback.into())
    }
}

/// Names the source in a few words.
impl fmt::Display for Args {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.pool_name, &self.endpoint_selector, &self.endpoints_file) {
            (Some(name), ..) => write!(f, "InferencePool {name}"),
            (_, Some(selector), _) => write!(f, "selector {selector}"),
            (.., Some(path)) => path.display().fmt(f),
            _ => f.write_str("--endpoints"),
        }
    }
}

/// The API server judges the syntax. It would accept an empty selector, which is more likely an unset variable.
pub(super) fn selector(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("an empty selector would match every pod: give labels, such as app=vllm"),
        selector => Ok(selector.into()),
    }
}

pub(super) fn object_name(text: &str) -> Result<String, &'static str> {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    if text.starts_with(|first: char| first.is_ascii_alphanumeric()) && text.bytes().all(allowed) {
        Ok(text.into())
    } else {
        Err("a Kubernetes name has only lower-case letters, digits, '-' and '.'")
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        source: Args,
    }

    fn parse(line: &str) -> Result<Args, String> {
        let words = std::iter::once("usher").chain(line.split_whitespace());
        Command::try_parse_from(words).map(|command| command.source).map_err(|error| error.to_string())
    }

    #[test]
    fn each_source_is_accepted_alone() {
        assert_eq!(parse("--endpoints a:1,[::1]:2").unwrap().endpoints.len(), 2);
        assert_eq!(parse("--endpoints-file pods.txt").unwrap().to_string(), "pods.txt");
        assert_eq!(parse("--endpoint-selector a=b --endpoint-target-ports 1,2").unwrap().endpoint_target_ports, [1, 2]);
        let pool = parse("--pool-name p --pool-namespace n --pool-group inference.networking.x-k8s.io").unwrap();
        assert_eq!((pool.pool_name(), pool.pool_group), (Some("p"), Group::Experimental));
        assert_eq!(pool.namespace("default"), "n");
    }

    #[test]
    fn a_mistake_is_refused_with_its_cause() {
        for (line, cause) in [
            ("--endpoints a:1 --pool-name p", "cannot be used with"),
            ("--endpoint-selector a=b", "--endpoint-target-ports"),
            ("--endpoint-selector= --endpoint-target-ports 1", "every pod"),
            ("--endpoint-selector a=b --endpoint-target-ports 0", "1..=65535"),
            ("--pool-name p --endpoint-target-ports 1", "cannot be used with"),
            ("--pool-name llm/pool", "lower-case"),
        ] {
            let error = parse(line).unwrap_err();
            assert!(error.contains(cause), "{line}: {error}");
        }
    }
}
