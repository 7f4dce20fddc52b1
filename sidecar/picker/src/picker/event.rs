//! What the picker is told.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use crate::{
    base::{Abilities, Endpoint, Metrics, Model, Outcome, Request, RequestId},
    cache::News,
};

/// Something that happened. Events about a request may be repeated, and are ignored if its id is unknown.
#[derive(Clone, Debug)]
pub enum Event {
    /// These are now all the endpoints that can be picked.
    Endpoints(Vec<Endpoint>),
    /// A server's metrics, with a page for each data-parallel rank that a request can choose.
    Scraped { address: SocketAddr, pages: Vec<Metrics> },
    /// From the KV events of one rank. That of a server with one engine is 0.
    Cache { address: SocketAddr, rank: u16, news: News },
    /// The server's port began, or ceased, to refuse the sidecar's own connections.
    Refusing { address: SocketAddr, refusing: bool },
    /// The server's list of models and adapters, or `None` if it gives none.
    Models { address: SocketAddr, models: Option<Vec<Model>> },
    /// What the server's engine and its settings allow.
    Described { address: SocketAddr, abilities: Abilities },
    /// These models exist even while no server lists them.
    NamedModels(Vec<Arc<str>>),
    /// An earlier picker's [`departed_models`](crate::Picker::departed_models).
    DepartedModels(BTreeMap<Arc<str>, Arc<str>>),
    /// These endpoints are now over an operator's ceiling: avoid them while others are not.
    Avoid(Vec<SocketAddr>),
    /// A request needs an endpoint. It gets exactly one verdict, now or later, unless it ends first.
    Arrive { id: RequestId, request: Request },
    /// A request is on an endpoint without this picker's doing. If it was waiting here, it leaves the queue; if it was
    /// assigned to another endpoint, it moves. One that `is_remote`, from another replica, says nothing of health.
    Adopt { id: RequestId, address: SocketAddr, request: Request, is_remote: bool },
    /// This endpoint took the request. Any first choice before it could not be reached, unless it `may_have_failed`.
    Served { id: RequestId, address: SocketAddr, may_have_failed: bool },
    /// The call to the request's prefiller has ended.
    Prefilled { id: RequestId, outcome: Outcome },
    /// The response's output began, `after` the request left the gateway. Without a duration nothing is learnt from it.
    FirstByte { id: RequestId, after: Option<Duration> },
    /// The request is over, or its caller has lost track of it.
    End { id: RequestId, outcome: Outcome },
    /// The time from [`Picker::next_deadline`](crate::Picker::next_deadline) has come.
    Tick,
}
