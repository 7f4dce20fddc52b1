//! The limits that an operator sets.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Those of one tenant, over all replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Limits {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_day: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_minute: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests_per_minute: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrent: Option<u64>,
    /// What a cached token of input counts for, from 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached_token_weight: Option<f64>,
}

/// In the order of how long each keeps a request out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    TokensPerDay,
    TokensPerMinute,
    RequestsPerMinute,
    Concurrent,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LimitTable {
    pub listed: BTreeMap<String, Limits>,
    /// For each other tenant, and for all the requests without one together.
    pub usual: Limits,
}

impl Limit {
    /// As in the config.
    pub fn name(self) -> &'static str {
        match self {
            Self::TokensPerDay => "tokensPerDay",
            Self::TokensPerMinute => "tokensPerMinute",
            Self::RequestsPerMinute => "requestsPerMinute",
            Self::Concurrent => "concurrent",
        }
    }

    pub(super) fn unit(self) -> &'static str {
        match self {
            Self::TokensPerDay => "tokens a day",
            Self::TokensPerMinute => "tokens a minute",
            Self::RequestsPerMinute => "requests a minute",
            Self::Concurrent => "requests at once",
        }
    }

    /// What a request of so many tokens takes of it.
    pub(super) fn cost(self, tokens: u64) -> u64 {
        if self <= Self::TokensPerMinute { tokens.max(1) } else { 1 }
    }
}

impl Limits {
    /// Those that are set.
    pub(super) fn iter(self) -> impl Iterator<Item = (Limit, u64)> {
        let all = [
            (Limit::TokensPerDay, self.tokens_per_day),
            (Limit::TokensPerMinute, self.tokens_per_minute),
            (Limit::RequestsPerMinute, self.requests_per_minute),
            (Limit::Concurrent, self.concurrent),
        ];
        all.into_iter().filter_map(|(limit, size)| Some((limit, size?)))
    }

    /// `cached` is a part of `tokens`.
    pub(super) fn weigh(self, tokens: u64, cached: u64) -> u64 {
        tokens.saturating_sub((cached as f64 * (1.0 - self.cached_token_weight.unwrap_or(1.0))) as u64)
    }
}

impl LimitTable {
    pub fn has_any(&self) -> bool {
        self.listed.values().chain([&self.usual]).any(|limits| limits.iter().next().is_some())
    }

    /// `None` for a tenant that has no limit.
    pub(super) fn of(&self, tenant: Option<&str>) -> Option<Limits> {
        let limits = tenant.and_then(|name| self.listed.get(name)).unwrap_or(&self.usual);
        limits.iter().next().map(|_| *limits)
    }
}
