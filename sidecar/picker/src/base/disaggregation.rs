//! Computing a prompt on one endpoint, the prefiller, and its response on another, the decoder.

use serde::{Deserialize, Serialize};

/// Which part of a request an endpoint is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// It takes clients' requests, and prefills those that have no prefiller.
    #[default]
    Decode,
    /// It only prefills for decoders.
    Prefill,
    PrefillDecode,
}

impl Role {
    pub fn decodes(self) -> bool {
        self != Self::Prefill
    }

    pub fn prefills_for_others(self) -> bool {
        self != Self::Decode
    }

    /// As in the label `llm-d.ai/role`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Decode => "decode",
            Self::Prefill => "prefill",
            Self::PrefillDecode => "prefill-decode",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disaggregation {
    pub handover: Handover,
    pub remote_prefill: RemotePrefill,
}

/// How a request gets from its prefiller to its decoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handover {
    /// The decoder calls the prefiller, so nothing reports the end of that call.
    Delegated,
    /// The gateway calls the prefiller and then the decoder, which does the prefill if that call has failed.
    InTurn,
    /// The gateway calls both at once. The decoder cannot prefill.
    AtOnce,
}

/// When a request gets a prefiller, if its decoder could do without.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RemotePrefill {
    /// When that causes less delay.
    #[default]
    Auto,
    Always,
    Never,
}

impl std::str::FromStr for RemotePrefill {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.trim() {
            "auto" => Ok(Self::Auto),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            _ => Err("expected auto, always or never"),
        }
    }
}

/// What a request asks the engine to generate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Generation {
    /// Nothing, as with embeddings, or the request was not read.
    #[default]
    Nothing,
    /// One response to one whole prompt.
    Single,
    /// Anything else. vLLM would decode that from a wrong cache if another pod prefilled it.
    Other,
}

/// The part of a request that one endpoint does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Part {
    #[default]
    Whole,
    Prefill,
    Decode,
}

impl Part {
    pub fn suits(self, role: Role) -> bool {
        if self == Self::Prefill { role.prefills_for_others() } else { role.decodes() }
    }
}

impl Disaggregation {
    /// Whether a request may get a prefiller.
    pub(crate) fn covers(self, generation: Generation) -> bool {
        match self.handover {
            Handover::AtOnce => generation != Generation::Nothing,
            _ => generation == Generation::Single && self.remote_prefill != RemotePrefill::Never,
        }
    }
}
