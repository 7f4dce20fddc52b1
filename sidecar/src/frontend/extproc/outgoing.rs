//! What a verdict makes of a request's destinations and its body.

use std::net::SocketAddr;

use usher_api::{
    Head, RANK_PORT_HEADER, Refusal,
    request::{Plan, Remainder, apply},
};
use usher_wire::Route;

use super::args::Args;
use crate::scheduler::Scheduler;

pub fn destinations(route: &mut Route, args: &Args) -> String {
    let Some(port) = args.grpc_primary_port else {
        return Vec::from_iter(route.destinations.split(',').take(args.grpc_destinations.into())).join(",");
    };
    let Ok(chosen) = route.first_destination().parse::<SocketAddr>() else { return String::new() };
    route.set_header(RANK_PORT_HEADER, chosen);
    SocketAddr::new(chosen.ip(), port).to_string()
}

/// Says whether the body has changed. `declared` is its `content-length`.
pub fn edit(body: &mut Vec<u8>, declared: Option<u64>, route: &mut Route) -> bool {
    let before = body.len() as u64;
    apply(body, &route.edits);
    // With a stale length the endpoint would get a cut body.
    if let Some(declared) = declared.filter(|_| !route.edits.is_empty()) {
        route.set_header("content-length", (declared + body.len() as u64).saturating_sub(before));
    }
    !route.edits.is_empty()
}

/// The rest of a body whose endpoint was chosen before all of it had come.
#[derive(Debug)]
pub struct Unread {
    pub remainder: Remainder,
    pub head: Head,
    pub endpoint: String,
}

impl Unread {
    /// The request has its route, which must let the body change in length.
    pub fn going_by(mut self, route: &mut Route) -> Self {
        self.remainder.set_model(route.account.model.clone());
        self.endpoint = route.first_destination().into();
        route.headers.push(("content-length".into(), None));
        self
    }

    /// See [`Remainder::pass`].
    pub fn pass(&mut self, scheduler: &Scheduler, chunk: &mut Vec<u8>) -> Result<Option<Plan>, Refusal> {
        self.remainder.pass(&scheduler.rules().intake.rules, &self.head, &self.endpoint, chunk)
    }
}
