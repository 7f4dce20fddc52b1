//! The policies that an operator can choose from.

use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Policy {
    /// Least total delay, with late binding and flow control.
    #[default]
    Usher,
    RoundRobin,
    LeastRequest,
    Epp,
    LlmD,
    Sglang,
    Lmetric,
    Dynamo,
}

impl Policy {
    pub const ALL: [Self; 8] = [
        Self::Usher,
        Self::RoundRobin,
        Self::LeastRequest,
        Self::Epp,
        Self::LlmD,
        Self::Sglang,
        Self::Lmetric,
        Self::Dynamo,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Usher => "usher",
            Self::RoundRobin => "round-robin",
            Self::LeastRequest => "least-request",
            Self::Epp => "epp",
            Self::LlmD => "llm-d",
            Self::Sglang => "sglang",
            Self::Lmetric => "lmetric",
            Self::Dynamo => "dynamo",
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no policy {0:?}; the policies are {all}", all = Policy::ALL.map(Policy::name).join(", "))]
pub struct UnknownPolicy(String);

impl FromStr for Policy {
    type Err = UnknownPolicy;

    fn from_str(name: &str) -> Result<Self, UnknownPolicy> {
        let found = Self::ALL.into_iter().find(|policy| policy.name().eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| UnknownPolicy(name.to_owned()))
    }
}
