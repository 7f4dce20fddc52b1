//! What the filter says.

use serde::{Deserialize, Serialize};
use usher_api::{Account, Head, request::Omissions, response::End, stored::ResponseKey};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// The VM's id, unique across workers, reloads and restarts. Paired with this, a request's id is unique too.
    pub vm: u64,
    /// Counts this VM's calls, so that the sidecar can tell which of two is newer.
    pub seq: u64,
    /// The version of the [`Settings`](crate::Settings) that the VM holds.
    pub settings_version: u64,
    pub reports: Vec<Report>,
    pub kind: CallKind,
}

impl Call {
    /// Whether the filter waits for an answer. On the stream, any other call gets none.
    pub fn is_answered(&self) -> bool {
        self.kind != CallKind::Report || self.reports.iter().any(|report| report.end.is_some())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "calls are not kept")]
pub enum CallKind {
    /// Only the reports.
    #[default]
    Report,
    /// A request needs a verdict. Its body travels with the call.
    Ask(Ask),
    /// Waits for verdicts on requests that were told to wait. A verdict is repeated until its id is in `received`.
    Poll { received: Vec<u64> },
    /// The reports list every live request of the VM, and every final report that it may yet repeat.
    Heartbeat(Heartbeat),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    pub id: u64,
    pub head: Head,
    /// The body's size. Without the body itself, this is what the client declared.
    pub body_bytes: u64,
    /// What has been taken out of the body that travels with the call.
    pub omissions: Omissions,
    /// Whether the verdict should carry [`Annotations`](crate::Annotations).
    pub annotate: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// Which loading of the filter this VM belongs to.
    pub generation: u64,
    /// How many VMs of that generation have started. If fewer are heard from, one has died.
    pub siblings: u32,
}

/// All that the filter knows of one request. A later report replaces an earlier one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub id: u64,
    pub body_bytes: u64,
    pub phase: Phase,
    /// Where the request is being served, as far as is known.
    pub endpoint: Option<String>,
    /// Microseconds from leaving the filter to the first token: the first event that carries output, or the first byte
    /// of a response that is not a stream of events. An error has none.
    pub first_byte_us: Option<u64>,
    /// Known once the request has left. With it, a sidecar that never saw the request can count its tokens.
    pub account: Option<Account>,
    /// What the endpoint has stored the response as.
    pub stored_as: Option<ResponseKey>,
    /// How the call to its prefiller has ended.
    pub prefill: Option<End>,
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// The body is still arriving.
    #[default]
    Receiving,
    Asking,
    Waiting,
    /// The request went where the sidecar said.
    Routed,
    /// The request went on without a verdict.
    Unrouted(Unpicked),
    /// The request was answered without reaching an endpoint.
    Refused,
}

/// Why a request went on without a verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unpicked {
    /// The body is over the inspection limit.
    TooLarge,
    /// Envoy already holds as many bytes of bodies as it may.
    BufferFull,
    /// The call failed or timed out.
    SidecarFailed,
    /// The sidecar has been failing, so it was not asked.
    SidecarBypassed,
    VersionMismatch,
}

impl Unpicked {
    /// A stable name, for logs and labels.
    pub fn code(self) -> &'static str {
        match self {
            Self::TooLarge => "too_large",
            Self::BufferFull => "buffer_full",
            Self::SidecarFailed => "sidecar_failed",
            Self::SidecarBypassed => "sidecar_bypassed",
            Self::VersionMismatch => "version_mismatch",
        }
    }
}
