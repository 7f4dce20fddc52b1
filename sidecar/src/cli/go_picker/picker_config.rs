//! Turns an EndpointPickerConfig into flags.

use std::{fmt, time::Duration};

use anyhow::{Context as _, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use usher_picker::QueueLimits;

use super::{
    plugins::{Fields, Plugin, Role},
    profiles::{self, Profile},
    values,
};
use crate::base::text;

const GROUPS: [&str; 2] = ["llm-d.ai/", "inference.networking.x-k8s.io/"];
/// The Go picker's limit on a request's wait, with flow control on.
const DEFAULT_TTL: Duration = Duration::from_secs(60);
const DEFAULT_PRIMARY_PORT: u64 = 8000;
/// The parameters of a metrics source that usher has flags for.
const SOURCE_FLAGS: [(&str, &str); 5] = [
    ("scheme", "model-server-metrics-scheme"),
    ("path", "model-server-metrics-path"),
    ("port", "model-server-metrics-port"),
    ("insecureSkipVerify", "model-server-metrics-https-insecure-skip-verify"),
    ("caCertPath", "model-server-metrics-ca-file"),
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    api_version: String,
    kind: String,
    plugins: Option<Vec<Plugin>>,
    scheduling_profiles: Option<Vec<Profile>>,
    feature_gates: Option<Vec<String>>,
    flow_control: Option<Fields>,
    #[serde(flatten)]
    others: Fields,
}

/// What became of a config. It shows as the one message that says so.
#[derive(Debug, Default)]
pub struct Mapping {
    pub flags: Vec<(&'static str, String)>,
    replaced: Vec<String>,
    unused: Vec<String>,
}

pub fn read(yaml: &str) -> anyhow::Result<Mapping> {
    let config: Config = text::yaml::<Option<_>>(yaml)?.unwrap_or_default();
    ensure!(
        config.kind == "EndpointPickerConfig" && GROUPS.iter().any(|group| config.api_version.starts_with(group)),
        "expected the apiVersion and kind of an EndpointPickerConfig; usher's own config file goes in --config"
    );
    let plugins = config.plugins.unwrap_or_default();
    let lacking = Vec::from_iter(plugins.iter().filter_map(|plugin| match plugin.role() {
        Role::Lacking(why) => Some(format!("{} ({why})", plugin.kind)),
        _ => None,
    }));
    ensure!(lacking.is_empty(), "it needs what usher lacks: {}", lacking.join("; "));
    let flags = profiles::flags(&config.scheduling_profiles.unwrap_or_default(), &plugins)?;

    let mut gates =
        config.feature_gates.iter().flatten().rev().map(|gate| gate.split_once('=').unwrap_or((gate, "true")));
    let queues = gates.find(|(name, _)| *name == "flowControl").map(|(_, on)| values::switch(on));
    let queues = queues.transpose().context("featureGates: flowControl")?.unwrap_or(false);

    let mut mapping = Mapping { flags, ..Mapping::default() };
    for plugin in plugins {
        mapping.plugin(plugin, queues)?;
    }
    match config.flow_control {
        fields if queues => mapping.flow_control(fields.unwrap_or_default())?,
        Some(_) => mapping.unused.push("flowControl, whose feature gate is off".into()),
        None => {}
    }
    mapping.unused.extend(config.others.into_keys().filter(|name| name != "metadata"));
    Ok(mapping)
}

impl Mapping {
    fn plugin(&mut self, plugin: Plugin, queues: bool) -> anyhow::Result<()> {
        let role = plugin.role();
        let kind = plugin.kind;
        let mut parameters = plugin.parameters.unwrap_or_default();
        match role {
            Role::Fairness if queues => self.flags.push(("trust-headers", "tenant".into())),
            Role::Picker => {
                if let Some(count) = take(&mut parameters, &kind, "maxNumOfEndpoints", values::quantity)? {
                    self.flags.push(("grpc-destinations", count.clamp(1, usher_wire::ATTEMPTS as u64).to_string()));
                }
            }
            Role::MetricsSource => {
                for (name, flag) in SOURCE_FLAGS {
                    let value = take(&mut parameters, &kind, name, |text| Ok(text.to_owned()))?;
                    self.flags.extend(value.map(|value| (flag, value)));
                }
                if let Some(name) = parameters.keys().find(|name| name.starts_with("client")) {
                    bail!("{kind}: {name} is not supported: usher shows model servers no certificate");
                }
                self.unused.extend(parameters.keys().map(|name| format!("{kind}.{name}")));
                return Ok(());
            }
            Role::Disaggregation | Role::PrimaryPort => {
                let port = take(&mut parameters, &kind, "primaryPort", values::quantity)?.filter(|&port| port > 0);
                let port = port.or((role == Role::PrimaryPort).then_some(DEFAULT_PRIMARY_PORT));
                self.flags.extend(port.map(|port| ("grpc-primary-port", port.to_string())));
                return Ok(());
            }
            Role::FileDiscovery => {
                let path = take(&mut parameters, &kind, "path", |text| Ok(text.to_owned()))?;
                self.flags.push(("endpoints-file", path.with_context(|| format!("{kind} needs a path"))?));
                return Ok(());
            }
            Role::Reporter => {
                for attribute in parameters.get("attributes").and_then(Value::as_array).into_iter().flatten() {
                    self.flags.push((
                        "grpc-attribute",
                        reported(attribute).with_context(|| format!("{kind} needs a key and an expression"))?,
                    ));
                }
                return Ok(());
            }
            Role::LabelFilter => return Ok(()),
            _ if parameters.contains_key("engineConfigs") => {
                self.unused.push(format!("{kind}.engineConfigs (see modelServerMetrics in --config)"));
            }
            _ => {}
        }
        if !self.replaced.contains(&kind) {
            self.replaced.push(kind);
        }
        Ok(())
    }

    /// In Go a zero is no limit. Here a zero gives usher's default, since everything has a limit.
    fn flow_control(&mut self, mut fields: Fields) -> anyhow::Result<()> {
        const SECTION: &str = "flowControl";
        for (name, flag) in [("maxRequests", "queue-max-requests"), ("maxBytes", "queue-max-bytes")] {
            let limit = take(&mut fields, SECTION, name, values::quantity)?.filter(|&limit| limit > 0);
            self.flags.extend(limit.map(|limit| (flag, limit.to_string())));
        }
        let ttl = take(&mut fields, SECTION, "defaultRequestTTL", values::duration)?.unwrap_or(DEFAULT_TTL);
        let empty_ttl = take(&mut fields, SECTION, "noEndpointRequestTTL", values::duration)?.unwrap_or(ttl);
        for (flag, wait) in [("queue-max-wait", ttl), ("empty-pool-wait", empty_ttl)] {
            let wait = if wait.is_zero() { QueueLimits::default().max_wait } else { wait };
            self.flags.push((flag, humantime::format_duration(wait).to_string()));
        }
        self.unused.extend(fields.keys().map(|name| format!("{SECTION}.{name}")));
        Ok(())
    }
}

/// An attribute of the reporter as `--grpc-attribute` takes it. Zero is not reported.
fn reported(attribute: &Value) -> Option<String> {
    let text = |path| attribute.pointer(path)?.as_str().map(str::trim).filter(|text| !text.is_empty());
    let namespace = text("/key/namespace").unwrap_or("envoy.lb");
    let name = text("/key/name")?;
    let expression = text("/expression")?;
    Some(match text("/condition") {
        Some(condition) => format!("{namespace}:{name}=({condition}) ? ({expression}) : 0"),
        None => format!("{namespace}:{name}={expression}"),
    })
}

/// Removes a field, and reads it whether or not it is in quotes.
fn take<T>(
    fields: &mut Fields,
    section: &str,
    name: &str,
    read: impl Fn(&str) -> anyhow::Result<T>,
) -> anyhow::Result<Option<T>> {
    let value = fields.remove(name).filter(|value| !value.is_null() && value != "");
    let text = value.map(|value| value.as_str().map_or_else(|| value.to_string(), String::from));
    text.map(|text| read(&text).with_context(|| format!("{section}.{name}: bad value {text:?}"))).transpose()
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags = Vec::from_iter(self.flags.iter().map(|(flag, value)| format!("--{flag}={value}")));
        let list = |items: &[String]| if items.is_empty() { "nothing".into() } else { items.join(", ") };
        let mapped = list(&flags);
        let replaced = list(&self.replaced);
        write!(f, "EndpointPickerConfig read. Mapped: {mapped}. Replaced by usher's own policy: {replaced}.")?;
        if !self.unused.is_empty() {
            write!(f, " Not used: {}.", list(&self.unused))?;
        }
        Ok(())
    }
}
