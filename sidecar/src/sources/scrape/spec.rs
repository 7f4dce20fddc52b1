//! Names for the metrics of a server that usher does not know.

use std::fmt;

use serde::{Deserialize, Serialize};
use usher_promtext::{Labels, is_name};

/// The `modelServerMetrics` section. A name given here is tried before the built-in ones; `""` leaves the value
/// unknown.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Config {
    pub waiting: Option<Spec>,
    pub running: Option<Spec>,
    pub kv_usage: Option<Spec>,
    pub kv_tokens: Option<Spec>,
    pub kv_block_size: Option<Spec>,
    pub kv_blocks: Option<Spec>,
    /// A gauge with the labels of `vllm:lora_requests_info`.
    pub lora_info: Option<Spec>,
}

/// `name` or `name{label=value,...}`. Quotes around a value are optional.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Spec {
    pub(crate) name: String,
    pub(super) labels: Vec<(String, String)>,
}

impl Spec {
    /// As in Prometheus, a label that is absent counts as empty.
    pub(crate) fn admits(&self, labels: Labels<'_>) -> bool {
        self.labels.iter().all(|(name, value)| labels.get(name).unwrap_or_default() == value.as_str())
    }

    fn parse(text: &str) -> Option<Self> {
        let (name, mut rest) = match text.split_once('{') {
            Some((name, rest)) => (name.trim_end(), rest.strip_suffix('}')?.trim()),
            None => (text, ""),
        };
        let mut labels = Vec::new();
        while !rest.is_empty() {
            let (label, value) = rest.split_once('=').map(|(label, value)| (label.trim(), value.trim_start()))?;
            let (value, after) = match value.chars().next() {
                // A regular expression would be taken for a value that never matches.
                Some('~' | '=') => return None,
                Some(quote @ ('"' | '\'')) => value[1..].split_once(quote)?,
                _ => value.split_once(',').map_or((value, ""), |(value, after)| (value.trim_end(), after)),
            };
            labels.push((is_name(label).then(|| label.into())?, value.into()));
            rest = after.trim_start().trim_start_matches(',').trim_start();
        }
        (is_name(name) || text.is_empty()).then(|| Self { name: name.into(), labels })
    }
}

impl TryFrom<String> for Spec {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(text.trim()).ok_or_else(|| format!("{text:?} is not a metric: write name or name{{label=value}}"))
    }
}

impl From<Spec> for String {
    fn from(spec: Spec) -> Self {
        spec.to_string()
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.labels.iter().map(|(name, value)| format!("{name}=\"{value}\"")).collect();
        if pairs.is_empty() { out.write_str(&self.name) } else { write!(out, "{}{{{}}}", self.name, pairs.join(",")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_blanks_are_optional() {
        for text in [r#"a:b{x="1",y="2 3"}"#, "a:b{x=1,y=2 3}", " a:b { x = 1 , y = '2 3', } "] {
            assert_eq!(Spec::try_from(text.to_owned()).unwrap().to_string(), r#"a:b{x="1",y="2 3"}"#);
        }
    }

    #[test]
    fn what_is_not_an_equality_match_is_refused() {
        for text in ["a b", "a{", "{x=1}", "a{x}", "a{x!=1}", "a{x=~\"1\"}", "a{x=\"1}", "sum(a)"] {
            assert!(Spec::try_from(text.to_owned()).unwrap_err().contains("name{label=value}"), "{text}");
        }
    }
}
