//! What follows a message in its frame. A peer that does not know these parts ignores them, and one that finds none
//! takes them to be empty, so a filter and a sidecar of two releases work together.

use serde::{Deserialize, Serialize};

use crate::{
    End, Head,
    pairing::{Prefill, Standby},
};

/// What follows an [`Answer`](crate::Answer).
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[non_exhaustive]
pub struct Extras {
    /// By the id of their request.
    pub steps: Vec<(u64, Steps)>,
    /// It comes with the settings, if the sidecar disaggregates.
    pub standby: Option<Standby>,
}

/// What a front end is to do for a routed request, beyond its [`Route`](crate::Route).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Steps {
    /// Request headers to set, or without a value to remove.
    pub headers: Vec<(String, Option<String>)>,
    /// Whether the server will store the response, so that its id must be reported.
    pub reports_id: bool,
    /// Whether the client has asked for a stream.
    pub streams: bool,
    /// Facts for the access log and the span, by name. Empty unless the filter asked for them.
    pub annotations: Vec<(String, String)>,
    /// The picker's estimate, in the same case.
    pub prompt_tokens: u32,
    /// JSON members to [append](crate::pairing::append) to the body.
    pub members: String,
    pub prefill: Option<Prefill>,
}

/// What the filter has found out about a request, beyond its [`Report`](crate::Report). Each is sent once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Finding {
    ResponseId(String),
    /// The call to its prefiller has ended.
    Prefilled(End),
    /// Its body has gone on unread, so there is no ask to bring its head.
    Unread(Head),
    /// Its response ends in the call of a tool.
    CalledTool,
}

impl Steps {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn set_header(&mut self, name: &str, value: impl ToString) {
        self.headers.push((name.into(), Some(value.to_string())));
    }

    pub fn remove_header(&mut self, name: &str) {
        self.headers.push((name.into(), None));
    }
}
