//! Lets usher start with the command line and the EndpointPickerConfig of the Go endpoint picker. Both are translated
//! into usher's own flags before clap sees them, so nothing else knows of them.

mod flags;
mod picker_config;
mod plugins;
mod profiles;
#[cfg(test)]
mod tests;
mod values;

use std::{collections::BTreeMap, ffi::OsString, path::Path};

use anyhow::{Context as _, bail, ensure};

use self::flags::{Fate, Shape};
use crate::base::{flags::variable_name, text};

/// The flags that may come before a subcommand.
const GLOBAL: [&str; 2] = ["--log-level", "--log-format"];

#[derive(Debug, Default)]
pub struct Translation {
    pub arguments: Vec<OsString>,
    /// Lines for the log, once there is one.
    pub notes: Vec<String>,
}

/// Changes only `usher serve`, and a command line with Go flags but no subcommand, which is what is left when only a
/// container's image is swapped. `variable` gives the value of a variable of the environment, unless that is empty.
pub fn translate(arguments: Vec<OsString>, variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<Translation> {
    let mut at = 1;
    let word = |at: usize| arguments.get(at).and_then(|word| word.to_str()).unwrap_or_default();
    while let Some(rest) = GLOBAL.iter().find_map(|flag| word(at).strip_prefix(flag)) {
        at += if rest.is_empty() { 2 } else { 1 };
    }
    let is_go_flag = |at| flags::split(word(at)).is_some_and(|(name, _)| flags::find(&name).is_some());
    let swapped = word(at).starts_with('-') && (at..arguments.len()).any(is_go_flag);
    if !swapped && word(at) != "serve" {
        return Ok(Translation { arguments, notes: Vec::new() });
    }

    let mut line = Line { swapped, variable: &variable, words: Vec::new(), flags: BTreeMap::new(), notes: Vec::new() };
    let words = arguments.iter().enumerate().filter(|&(place, _)| place != 0 && (swapped || place != at));
    let held = line.read(words.map(|(_, word)| word.clone()))?;
    line.read_variables()?;
    line.derive(&held)?;
    if swapped {
        line.take_go_defaults();
    }
    let flags = line.flags.into_iter().map(|(name, value)| format!("--{name}={value}").into());
    let arguments = arguments.into_iter().take(1).chain(["serve".into()]).chain(flags).chain(line.words).collect();
    Ok(Translation { arguments, notes: line.notes })
}

struct Line<'a> {
    swapped: bool,
    variable: &'a dyn Fn(&str) -> Option<String>,
    /// The arguments that only usher knows, or that nobody does. They are left for clap to judge.
    words: Vec<OsString>,
    /// As in Go, the last value of a flag counts.
    flags: BTreeMap<&'static str, String>,
    notes: Vec<String>,
}

/// The Go flags that become others.
type Held = BTreeMap<&'static str, String>;

impl Line<'_> {
    fn read(&mut self, words: impl Iterator<Item = OsString>) -> anyhow::Result<Held> {
        let mut words = words.peekable();
        let mut held = Held::new();
        while let Some(word) = words.next() {
            let Some((name, attached)) = word.to_str().and_then(flags::split) else {
                // Templates leave empty words behind, which Go ignores. After one of usher's own flags it is that flag's value.
                let follows_flag = self
                    .words
                    .last()
                    .and_then(|last| last.to_str())
                    .is_some_and(|last| last.starts_with('-') && !last.contains('='));
                if !word.is_empty() || follows_flag {
                    self.words.push(word);
                }
                continue;
            };
            let Some((name, shape, fate)) = flags::find(&name) else {
                self.words.push(attached.map_or(format!("--{name}"), |value| format!("--{name}={value}")).into());
                continue;
            };
            let value = match (attached, shape) {
                (Some(value), _) => value.to_owned(),
                (None, Shape::Switch) => {
                    let apart = words.next_if(|next| next == "true" || next == "false");
                    let on = apart.is_none_or(|value| value == "true");
                    let matters = self.swapped && !matches!(fate, Fate::Idle(_));
                    ensure!(on || !matters, "the Go picker reads `--{name} false` as true: write --{name}=false");
                    on.to_string()
                }
                (None, _) => {
                    let value = words.next().with_context(|| format!("--{name} needs a value"))?;
                    value.into_string().ok().with_context(|| format!("the value of --{name} is not UTF-8"))?
                }
            };
            let value =
                shape.read(&value, self.swapped).with_context(|| format!("bad value {value:?} for --{name}"))?;
            match fate {
                // In Go an empty value is the same as none.
                _ if value.is_empty() => _ = (self.flags.remove(name), held.remove(name)),
                Fate::Kept if shape == Shape::List => self.words.push(format!("--{name}={value}").into()),
                Fate::Kept => _ = self.flags.insert(name, value),
                Fate::Translated => _ = held.insert(name, value),
                Fate::Idle(why) => self.notes.push(format!("--{name} has no effect: {why}")),
                Fate::Refused(why) => bail!("--{name} is not supported: {why}"),
                Fate::Fixed(only) => ensure!(value == only, "--{name} is not supported with any value but {only}"),
            }
        }
        Ok(held)
    }

    /// A variable means what its flag does, so its value is read in the same way.
    fn read_variables(&mut self) -> anyhow::Result<()> {
        for (name, shape) in flags::kept().filter(|&(name, _)| !self.is_given(name)).collect::<Vec<_>>() {
            let variable = variable_name(name);
            let Some(value) = (self.variable)(&variable) else { continue };
            let read =
                shape.read(&value, self.swapped).with_context(|| format!("bad value {value:?} for {variable}"))?;
            if read != value {
                self.flags.insert(name, read);
            }
        }
        Ok(())
    }

    fn derive(&mut self, held: &Held) -> anyhow::Result<()> {
        // The first to set a flag wins, and zap's level overrides -v.
        for (name, value) in
            ["zap-log-level", "v", "zap-encoder", "metrics-port"].iter().filter_map(|&name| held.get_key_value(name))
        {
            let (flag, value) =
                values::counterpart(name, value).with_context(|| format!("bad value {value:?} for --{name}"))?;
            if !self.set_default(flag, value) {
                self.notes.push(format!("--{name} has no effect: --{flag} is set"));
            }
        }
        let (yaml, source) = match (held.get("config-file"), held.get("config-text")) {
            (Some(_), Some(_)) => bail!("give --config-file or --config-text, not both"),
            (Some(path), None) => (text::read(Path::new(path))?, path.as_str()),
            (None, Some(yaml)) => (yaml.clone(), "--config-text"),
            (None, None) => return Ok(()),
        };
        let mut mapping = picker_config::read(&yaml).with_context(|| format!("cannot use {source}"))?;
        // With file discovery the Go picker does not look at the cluster.
        if mapping.flags.iter().any(|(flag, _)| *flag == "endpoints-file") {
            self.flags.retain(|flag, _| !["pool-name", "endpoint-selector"].contains(flag));
            self.words.retain(|word| !word.to_string_lossy().starts_with("--endpoint-target-ports="));
        }
        let has_attributes = self.has("grpc-attribute");
        mapping.flags.retain(|(flag, value)| match *flag {
            "grpc-attribute" => {
                (!has_attributes).then(|| self.words.push(format!("--{flag}={value}").into())).is_some()
            }
            _ => self.set_default(flag, value.clone()),
        });
        self.notes.push(mapping.to_string());
        Ok(())
    }

    fn take_go_defaults(&mut self) {
        self.set_default("grpc-port", "9002");
        self.set_default("compat-metrics", "both");
        if self.has("pool-name") || self.has("endpoint-selector") {
            self.set_default("metrics-endpoint-auth", "true");
            if (self.variable)("NAMESPACE").is_none() {
                self.set_default("pool-namespace", "default");
            }
        }
        let https = self.flags.get("model-server-metrics-scheme").is_some_and(|scheme| scheme == "https");
        if https && !self.has("model-server-metrics-ca-file") {
            self.set_default("model-server-metrics-https-insecure-skip-verify", "true");
        }
        if !self.has("trust-headers") {
            self.notes.push("the fairness and rewrite headers count only with --trust-headers=tenant,rewrite".into());
        }
        // The Go picker believes the header for objectives. A flag would hide the variable.
        let inherited = (self.variable)(&variable_name("trust-headers")).filter(|_| !self.is_given("trust-headers"));
        let kinds = Vec::from_iter(inherited.into_iter().chain(["objective".into()]).filter(|kinds| !kinds.is_empty()));
        self.words.push(format!("--trust-headers={}", kinds.join(",")).into());
    }

    /// Sets a flag unless it is set, and says whether it did.
    fn set_default(&mut self, flag: &'static str, value: impl Into<String>) -> bool {
        !self.has(flag) && self.flags.insert(flag, value.into()).is_none()
    }

    fn has(&self, flag: &str) -> bool {
        self.is_given(flag) || (self.variable)(&variable_name(flag)).is_some()
    }

    /// Whether the flag is on the command line.
    fn is_given(&self, flag: &str) -> bool {
        let mut names = self.words.iter().filter_map(|word| word.to_str()?.strip_prefix("--")?.split('=').next());
        self.flags.contains_key(flag) || names.any(|name| name == flag)
    }
}
