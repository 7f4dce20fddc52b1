//! Finds a request's tenant and objective, by its key or by the headers that the operator trusts.

use std::{collections::BTreeMap, str::FromStr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::objective::{Objective, Slo};
use crate::{
    Refusal,
    head::{self, Head},
    tenants::{Grant, Tenants},
};

/// A kind of header that something in front of usher sets or checks, so that a client cannot claim it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Trusted {
    /// This includes objectives.
    Priority,
    /// An objective's name, and targets for one request.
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
    pub objectives: BTreeMap<String, Objective>,
    /// The objective of a request that names none of those.
    pub default_objective: Option<String>,
    pub tenants: Arc<Tenants>,
    /// Whether only a key gets a request in. That may be so while there are none.
    pub needs_key: bool,
}

impl Classifier {
    pub fn trusts(&self, kind: Trusted) -> bool {
        self.trusted.contains(&kind) || (kind == Trusted::Objective && self.trusts(Trusted::Priority))
    }

    /// Whether requests may differ in their priority.
    pub(super) fn has_priorities(&self) -> bool {
        self.trusts(Trusted::Priority) || self.objectives.values().any(|objective| objective.priority != 0)
    }

    /// The name of the request's objective, and that objective with what the request's own headers change in it.
    /// They change nothing in one that its tenant was given.
    pub(super) fn objective(&self, head: &Head, grant: &Grant) -> (Option<&str>, Objective) {
        if let Some((name, objective)) = grant.objective.as_ref().and_then(|name| self.objectives.get_key_value(name)) {
            return (Some(name), *objective);
        }
        let read = |names| self.read(Trusted::Objective, names, head);
        let number = self.read(Trusted::Priority, head::PRIORITY_HEADERS, head).and_then(|number| number.parse().ok());
        let named = |name| self.objectives.get_key_value::<str>(name);
        // A request that asks to go after the usual ones does not want their targets.
        let usual =
            || named(self.default_objective.as_deref()?).filter(|(_, it)| number.is_none_or(|own| own >= it.priority));
        let (name, objective) = read(head::OBJECTIVE_HEADERS).and_then(named).or_else(usual).unzip();

        let mut objective = objective.copied().unwrap_or_default();
        objective.priority = number.unwrap_or(objective.priority);
        if let Some(ttft) = read(head::TTFT_HEADERS).and_then(milliseconds) {
            objective.slo = Some(Slo { ttft, ttft_per_1k: Duration::ZERO, ..objective.slo.unwrap_or(Slo::LOOSEST) });
        }
        if let Some(tpot) = read(head::TPOT_HEADERS).and_then(milliseconds) {
            objective.slo = Some(Slo { tpot, ..objective.slo.unwrap_or(Slo::LOOSEST) });
        }
        objective.max_wait =
            read(head::TTL_HEADERS).and_then(|ttl| humantime::parse_duration(ttl).ok()).filter(|ttl| !ttl.is_zero());
        (name.map(String::as_str), objective)
    }

    pub fn check_key(&self, head: &Head) -> Result<(), Refusal> {
        if self.needs_key && self.tenant(head).is_none() { Err(Refusal::invalid_key()) } else { Ok(()) }
    }

    /// Whether a client cannot pass for another tenant.
    pub fn knows_tenants(&self) -> bool {
        self.needs_key || self.trusts(Trusted::Tenant)
    }

    pub fn tenant<'a>(&'a self, head: &'a Head) -> Option<&'a str> {
        if self.needs_key {
            return head.keys.iter().flatten().find_map(|key| self.tenants.keys.get(key)).map(String::as_str);
        }
        self.read(Trusted::Tenant, head::TENANT_HEADERS, head)
    }

    pub(super) fn rewrite<'a>(&self, head: &'a Head) -> Option<&'a str> {
        self.read(Trusted::Rewrite, head::REWRITE_HEADERS, head)
    }

    fn read<'a>(&self, kind: Trusted, names: &[&str], head: &'a Head) -> Option<&'a str> {
        self.trusts(kind).then(|| head.first(names)).flatten()
    }
}

fn milliseconds(text: &str) -> Option<Duration> {
    let time = Duration::try_from_secs_f64(text.parse::<f64>().ok()? / 1e3).ok()?;
    (!time.is_zero()).then_some(time.min(Slo::NO_LIMIT))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::head::OBJECTIVE_HEADERS as OBJECTIVE;

    const CHAT: Objective = Objective {
        priority: 1,
        slo: Some(Slo {
            ttft: Duration::from_secs(1),
            ttft_per_1k: Duration::from_millis(9),
            tpot: Duration::from_secs(2),
        }),
        when_late: crate::request::WhenLate::Refuse,
        max_wait: None,
    };

    fn classifier(trusted: &[Trusted]) -> Classifier {
        let objectives = [("a".into(), CHAT), ("b".into(), (-1).into())].into();
        Classifier { trusted: trusted.into(), objectives, ..Classifier::default() }
    }

    fn head(headers: &[(&str, &str)]) -> Head {
        Head::read(headers.iter().map(|(name, value)| (*name, value.as_bytes())))
    }

    fn classify(trusted: &[Trusted], headers: &[(&str, &str)]) -> (i32, Option<String>) {
        let classifier = classifier(trusted);
        (
            classifier.objective(&head(headers), &Grant::default()).1.priority,
            classifier.tenant(&head(headers)).map(String::from),
        )
    }

    #[test]
    fn the_default_objective_is_for_requests_that_name_none_and_do_not_ask_for_less() {
        let classifier = Classifier { default_objective: Some("a".into()), ..classifier(&[Trusted::Priority]) };
        let of = |headers: &[(&str, &str)]| classifier.objective(&head(headers), &Grant::default());
        assert_eq!([of(&[]), of(&[(OBJECTIVE[0], "unknown")])], [(Some("a"), CHAT); 2]);
        assert_eq!(of(&[(OBJECTIVE[0], "b")]), (Some("b"), (-1).into()));
        assert_eq!(of(&[("x-usher-priority", "7")]), (Some("a"), Objective { priority: 7, ..CHAT }));
        assert_eq!(of(&[("x-usher-priority", "-3")]), (None, (-3).into()));
    }

    #[test]
    fn trusted_headers_set_the_targets_of_one_request() {
        let of = |trusted: &[Trusted], headers: &[(&str, &str)]| {
            classifier(trusted).objective(&head(headers), &Grant::default()).1
        };
        let all = [("x-llm-d-slo-ttft-ms", "200"), ("x-slo-tpot-ms", "12.5"), ("x-llm-d-inference-ttl", "1m30s")];
        let slo = Slo { ttft: Duration::from_millis(200), tpot: Duration::from_micros(12_500), ..Slo::LOOSEST };
        let expected = Objective { slo: Some(slo), max_wait: Some(Duration::from_secs(90)), ..Objective::default() };
        assert_eq!([of(&[Trusted::Objective], &all), of(&[Trusted::Tenant], &all)], [expected, Objective::default()]);
        for bad in ["0", "-5", "NaN", "1e400", "soon"] {
            let headers = [(OBJECTIVE[0], "a"), (all[0].0, bad), (all[1].0, bad), (all[2].0, bad)];
            assert_eq!(of(&[Trusted::Objective], &headers), CHAT, "{bad}");
        }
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
