//! Reads a request's priority and tenant from its headers, as far as the operator trusts them.

use std::{collections::BTreeMap, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::head::{self, Head};

/// A kind of header that something in front of usher sets or checks, so that a client cannot claim it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Trusted {
    /// This includes objectives, which are names for priorities.
    Priority,
    Objective,
    Tenant,
    Rewrite,
}

impl FromStr for Trusted {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name.trim()))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Classifier {
    pub trusted: Vec<Trusted>,
    /// Priorities by name.
    pub objectives: BTreeMap<String, i32>,
}

impl Classifier {
    pub fn trusts(&self, kind: Trusted) -> bool {
        self.trusted.contains(&kind) || (kind == Trusted::Objective && self.trusts(Trusted::Priority))
    }

    /// 0 if it is absent, untrusted or unknown.
    pub(super) fn priority(&self, head: &Head) -> i32 {
        let number = self.read(Trusted::Priority, head).and_then(|number| number.parse().ok());
        let objective = self.read(Trusted::Objective, head).and_then(|name| self.objectives.get(name).copied());
        number.or(objective).unwrap_or(0)
    }

    pub fn tenant<'a>(&self, head: &'a Head) -> Option<&'a str> {
        self.read(Trusted::Tenant, head)
    }

    pub(super) fn rewrite<'a>(&self, head: &'a Head) -> Option<&'a str> {
        self.read(Trusted::Rewrite, head)
    }

    fn read<'a>(&self, kind: Trusted, head: &'a Head) -> Option<&'a str> {
        let names = match kind {
            Trusted::Priority => head::PRIORITY_HEADERS,
            Trusted::Objective => head::OBJECTIVE_HEADERS,
            Trusted::Tenant => head::TENANT_HEADERS,
            Trusted::Rewrite => head::REWRITE_HEADERS,
        };
        self.trusts(kind).then(|| head.first(names)).flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::head::OBJECTIVE_HEADERS as OBJECTIVE;

    fn classify(trusted: &[Trusted], headers: &[(&str, &str)]) -> (i32, Option<String>) {
        let classifier = Classifier { trusted: trusted.into(), objectives: [("a".into(), 1), ("b".into(), -1)].into() };
        let head = Head::read(headers.iter().map(|(name, value)| (*name, value.as_bytes())));
        (classifier.priority(&head), classifier.tenant(&head).map(String::from))
    }

    #[test]
    fn a_claim_counts_only_if_trusted() {
        let claims = [("x-usher-priority", "5"), ("x-usher-tenant", "search"), (OBJECTIVE[0], "a")];
        assert_eq!(classify(&[], &claims), (0, None));
        assert_eq!(classify(&[Trusted::Priority], &claims), (5, None));
        assert_eq!(classify(&[Trusted::Priority], &claims[1..]), (1, None));
        assert_eq!(classify(&[Trusted::Objective], &claims), (1, None));
        assert_eq!(classify(&[Trusted::Tenant], &claims), (0, Some("search".into())));
    }

    #[test]
    fn the_new_header_wins_and_an_unknown_objective_is_zero() {
        let priority = |headers: &[(&str, &str)]| classify(&[Trusted::Objective], headers).0;
        assert_eq!(priority(&[(OBJECTIVE[1], "b")]), -1);
        assert_eq!(priority(&[(OBJECTIVE[1], "b"), (OBJECTIVE[0], "a")]), 1);
        assert_eq!(priority(&[(OBJECTIVE[0], "c")]), 0);
    }
}
