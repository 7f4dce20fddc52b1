//! One thing that is wrong, and what to do about it.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

/// A sentence names so many pods, and gives so many reasons.
const NAMED: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    /// Stays the same between releases, which the words need not.
    pub code: String,
    pub severity: Severity,
    pub problem: String,
    pub fix: String,
    /// The base model that it is about, if any.
    pub model: Option<Arc<str>>,
    #[serde(default)]
    pub pods: Culprits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Requests are lost.
    Error,
    /// Requests are served, but less well than they could be.
    Warning,
}

impl Severity {
    pub fn code(self) -> &'static str {
        if self == Self::Error { "error" } else { "warning" }
    }
}

impl Finding {
    pub fn error(code: &str, problem: impl Into<String>, fix: &str) -> Self {
        let (severity, pods) = (Severity::Error, Culprits::default());
        Self { code: code.into(), severity, problem: problem.into(), fix: fix.into(), model: None, pods }
    }

    pub fn warning(code: &str, problem: impl Into<String>, fix: &str) -> Self {
        Self { severity: Severity::Warning, ..Self::error(code, problem, fix) }
    }

    pub fn error_if(self, loses_requests: bool) -> Self {
        Self { severity: if loses_requests { Severity::Error } else { self.severity }, ..self }
    }
}

/// Pods by name, each with its own reason.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Culprits(pub BTreeMap<Arc<str>, String>);

impl FromIterator<(Arc<str>, String)> for Culprits {
    fn from_iter<T: IntoIterator<Item = (Arc<str>, String)>>(pods: T) -> Self {
        Self(pods.into_iter().collect())
    }
}

impl Culprits {
    /// A warning, unless there are no pods. `problem` is given their names.
    pub fn warning(self, code: &str, problem: impl FnOnce(String) -> String, fix: &str) -> Option<Finding> {
        let problem = problem(names(self.0.keys())?);
        Some(Finding { pods: self, ..Finding::warning(code, problem, fix) })
    }

    /// The same, with their reasons after the `headline`.
    pub fn explained(self, code: &str, headline: impl FnOnce(String) -> String, fix: &str) -> Option<Finding> {
        let reasons = self.reasons();
        self.warning(code, |names| headline(names) + &reasons, fix)
    }

    /// The commonest come first.
    pub fn reasons(&self) -> String {
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        self.0.iter().for_each(|(name, reason)| by_reason.entry(reason).or_default().push(name));
        let mut groups = Vec::from_iter(by_reason);
        groups.sort_by_key(|(_, pods)| (std::cmp::Reverse(pods.len()), pods[0]));
        if let [(only, _)] = groups[..] {
            return format!(": {only}.");
        }
        let told = groups.iter().take(NAMED).filter_map(|(reason, pods)| Some(format!(" {}: {reason}.", names(pods)?)));
        let rest = (groups.len() > NAMED).then(|| " usher status has the other reasons.".into());
        std::iter::once(".".into()).chain(told).chain(rest).collect()
    }
}

/// As words, such as "a, b, c and 4 more". `None` if there are none.
pub fn names(names: impl IntoIterator<Item = impl ToString>) -> Option<String> {
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    Some(match &names[..] {
        [] => return None,
        [only] => only.clone(),
        [others @ .., last] if others.len() <= NAMED => format!("{} and {last}", others.join(", ")),
        _ => format!("{} and {} more", names[..NAMED].join(", "), names.len() - NAMED),
    })
}
