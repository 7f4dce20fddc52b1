//! Events with the details that [`Event`] has no place for. These types may grow, which that one may not.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Adopted, Disaggregation, Event, Generation, Metrics, Outcome, Prompt, Request, RequestId, Role, kv::News};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Input {
    Event(Event),
    /// [`Event::Arrive`].
    Arrive {
        id: RequestId,
        request: Request,
        details: RequestDetails,
    },
    /// [`Event::Scraped`].
    Scraped {
        address: SocketAddr,
        metrics: Metrics,
        vitals: Vitals,
    },
    /// The same for a server with several data-parallel engines, in order of rank.
    ScrapedRanks {
        address: SocketAddr,
        pages: Vec<(Metrics, Vitals)>,
    },
    /// From the KV events of one rank. That of a server with one engine is 0.
    Cache {
        address: SocketAddr,
        rank: u16,
        news: News,
    },
    /// [`Event::Adopt`].
    Adopt {
        id: RequestId,
        address: SocketAddr,
        load: Adopted,
        rank: Option<u16>,
        lineage: Lineage,
    },
    /// [`Event::End`]. A 4xx counts against an endpoint only if it comes with its `status`.
    End {
        id: RequestId,
        outcome: Outcome,
        status: Option<u16>,
    },
    /// [`Event::Served`], where the first choice may have been reached and have failed the request.
    Retried {
        id: RequestId,
        address: SocketAddr,
    },
    /// The request's response ends in a call of a tool. Send this before its end.
    CalledTool {
        id: RequestId,
    },
    /// The models that exist even while no endpoint lists them.
    NamedModels(Vec<Arc<str>>),
    /// From now on requests may get a prefiller.
    Disaggregate(Disaggregation),
    /// Every address that is not of the default role. Send this before the pool that has them.
    Roles(Vec<(SocketAddr, Role)>),
    /// The call to the request's prefiller has ended.
    Prefilled {
        id: RequestId,
        outcome: Outcome,
        status: Option<u16>,
    },
}

impl From<Event> for Input {
    fn from(event: Event) -> Self {
        Self::Event(event)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RequestDetails {
    /// The server answers without its engine, as it does `/tokenize`. Such a request never waits, and its success says
    /// nothing of the engine.
    pub auxiliary: bool,
    /// The server answers at once, and goes on with the request.
    pub background: bool,
    /// An adapter that the request names beside its model.
    pub adapter: Option<Arc<str>>,
    pub fallback: Option<Fallback>,
    /// The data-parallel rank that the client has chosen. One that is no number is [`u16::MAX`].
    pub rank: Option<u16>,
    /// A hash of the client's own session id, which leaves no place for a tag.
    pub session: Option<u64>,
    /// A hash of any name that the client has given to its conversation.
    pub conversation: Option<u64>,
    pub generation: Generation,
}

/// Whose conversation a request belongs to, beyond what its prompt shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    /// See [`RequestDetails::conversation`].
    pub session: Option<u64>,
    pub priority: i32,
}

/// The model that takes a request if its own has no sound endpoint, or once it has waited `after` so long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fallback {
    pub model: Arc<str>,
    /// The request's prompt, if that model serves it.
    pub prompt: Arc<Prompt>,
    pub after: Option<Duration>,
}

/// What a metrics page says of the server's own state, beside its load.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Vitals {
    /// How many engines share the port, or 0 if that is unknown.
    pub engines: u32,
    /// An engine has put its weights away, and would park requests until it is woken.
    pub asleep: bool,
    /// When the server's process started, in seconds since 1970.
    pub started: Option<f64>,
    /// The tokens that the server has generated since then.
    pub generated_tokens: Option<f64>,
    /// The prompt tokens that it has computed since then, and the time that those took.
    pub prefilled: Option<(f64, Duration)>,
    /// Whether it keeps prefixes, if it says.
    pub prefix_caching: Option<bool>,
}
