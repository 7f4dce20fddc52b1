//! One thing that is wrong, and what to do about it.

use serde::{Deserialize, Serialize};

use crate::observe::telemetry::Endpoint;

const NAMED_PODS: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    /// Stays the same between releases, which the words need not.
    pub code: String,
    pub severity: Severity,
    pub problem: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Requests fail.
    Error,
    /// Requests are served, but less well than they could be.
    Warning,
}

impl Finding {
    pub fn error(code: &str, problem: impl Into<String>, fix: &str) -> Self {
        Self { code: code.into(), severity: Severity::Error, problem: problem.into(), fix: fix.into() }
    }

    pub fn warning(code: &str, problem: impl Into<String>, fix: &str) -> Self {
        Self { severity: Severity::Warning, ..Self::error(code, problem, fix) }
    }
}

/// The pods as words, such as "a, b, c and 4 more pods". `None` if there are none.
pub fn names<'a>(pods: impl IntoIterator<Item = &'a Endpoint>) -> Option<String> {
    let mut names: Vec<_> = pods.into_iter().map(|pod| &*pod.name).collect();
    names.dedup();
    Some(match names[..] {
        [] => return None,
        [only] => only.into(),
        [ref others @ .., last] if others.len() <= NAMED_PODS => format!("{} and {last}", others.join(", ")),
        _ => format!("{} and {} more pods", names[..NAMED_PODS].join(", "), names.len() - NAMED_PODS),
    })
}

/// The names of the pods that have a `fault`, and that of the first.
pub fn faulty<'a>(
    pods: impl IntoIterator<Item = &'a Endpoint>,
    fault: impl Fn(&'a Endpoint) -> Option<&'a str>,
) -> Option<(String, &'a str)> {
    let pods: Vec<_> = pods.into_iter().filter(|pod| fault(pod).is_some()).collect();
    names(pods.iter().copied()).zip(fault(pods.first()?))
}
