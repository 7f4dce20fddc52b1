//! Reads a request's priority and tenant from its headers, as far as the operator trusts them.

use std::{collections::BTreeMap, str::FromStr};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

// In each list the first header that is present wins. The longer names are the Go endpoint picker's, new and old.
const PRIORITY: &[&str] = &["x-usher-priority"];
const OBJECTIVE: &[&str] = &["x-llm-d-inference-objective", "x-gateway-inference-objective"];
const TENANT: &[&str] = &["x-usher-tenant", "x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id"];
const REWRITE: &[&str] = &["x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite"];

/// A kind of header that something in front of usher sets or checks, so that a client cannot claim it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Trusted {
    Priority,
    Tenant,
    Rewrite,
}

impl Trusted {
    fn headers(self) -> &'static [&'static str] {
        match self {
            Self::Priority => PRIORITY,
            Self::Tenant => TENANT,
            Self::Rewrite => REWRITE,
        }
    }
}

impl FromStr for Trusted {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name.trim()))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Classifier {
    pub trusted: Vec<Trusted>,
    /// Priorities by name. An objective's only use is to be named in a header, so defining one trusts that header.
    pub objectives: BTreeMap<String, i32>,
}

impl Classifier {
    /// The names of the headers that are trusted, and so are read.
    pub fn headers(&self) -> impl Iterator<Item = &'static str> {
        let objective = if self.objectives.is_empty() { &[] } else { OBJECTIVE };
        self.trusted.iter().flat_map(|kind| kind.headers()).chain(objective).copied()
    }

    /// The priority and the tenant. Each is 0 if absent, untrusted or unknown.
    pub(super) fn classify(&self, headers: &[(String, String)]) -> (i32, u64) {
        let objective = first(headers, OBJECTIVE).and_then(|name| self.objectives.get(name).copied());
        let priority = self.read(Trusted::Priority, headers).and_then(|number| number.parse().ok());
        let tenant = self.tenant(headers).map(|name| xxh3_64(name.as_bytes()));
        (priority.or(objective).unwrap_or(0), tenant.unwrap_or(0))
    }

    /// The tenant's name, if it is given and trusted.
    pub fn tenant<'a>(&self, headers: &'a [(String, String)]) -> Option<&'a str> {
        self.read(Trusted::Tenant, headers)
    }

    pub(super) fn rewrite<'a>(&self, headers: &'a [(String, String)]) -> Option<&'a str> {
        self.read(Trusted::Rewrite, headers)
    }

    fn read<'a>(&self, kind: Trusted, headers: &'a [(String, String)]) -> Option<&'a str> {
        first(headers, kind.headers()).filter(|_| self.trusted.contains(&kind))
    }
}

fn first<'a>(headers: &'a [(String, String)], names: &[&str]) -> Option<&'a str> {
    let value = |name: &&str| headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.trim());
    names.iter().filter_map(value).find(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers<const N: usize>(pairs: [(&str, &str); N]) -> [(String, String); N] {
        pairs.map(|(name, value)| (name.into(), value.into()))
    }

    #[test]
    fn a_claim_counts_only_if_trusted() {
        let claims = headers([("x-usher-priority", "5"), ("x-usher-tenant", "a"), (OBJECTIVE[0], "urgent")]);
        assert_eq!(Classifier::default().classify(&claims), (0, 0));
        assert_eq!(Classifier::default().headers().count(), 0);
        let trusting = |kind| Classifier { trusted: vec![kind], ..Classifier::default() }.classify(&claims);
        assert_eq!(trusting(Trusted::Priority), (5, 0));
        assert_eq!(trusting(Trusted::Tenant), (0, xxh3_64(b"a")));
    }

    #[test]
    fn the_new_header_wins_and_an_unknown_objective_is_zero() {
        let classifier = Classifier { objectives: [("a".into(), 1), ("b".into(), -1)].into(), trusted: vec![] };
        assert_eq!(classifier.classify(&headers([(OBJECTIVE[1], "b")])).0, -1);
        assert_eq!(classifier.classify(&headers([(OBJECTIVE[1], "b"), (OBJECTIVE[0], "a")])).0, 1);
        assert_eq!(classifier.classify(&headers([(OBJECTIVE[0], "c")])).0, 0);
    }
}
