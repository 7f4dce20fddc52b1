//! What a verdict makes of a request's destinations and its body.

use std::net::SocketAddr;

use usher_wire::{
    Edit, Route, Steps,
    pairing::{self, RANK_PORT_HEADER},
};

use super::args::Args;

pub fn destinations(route: &Route, steps: &mut Steps, args: &Args) -> String {
    let mut ranked = route.destinations.split(',');
    let Some(port) = args.grpc_primary_port else {
        return Vec::from_iter(ranked.take(args.grpc_destinations.into())).join(",");
    };
    let Some(chosen) = ranked.next().and_then(|first| first.parse::<SocketAddr>().ok()) else { return String::new() };
    steps.set_header(RANK_PORT_HEADER, chosen);
    SocketAddr::new(chosen.ip(), port).to_string()
}

/// Says whether the body has changed. `declared` is its `content-length`.
pub fn edit(body: &mut Vec<u8>, declared: Option<u64>, route: &Route, steps: &mut Steps) -> bool {
    let before = body.len() as u64;
    let edit = route.edit.as_ref().filter(|edit| body.get(edit.start..edit.end).is_some());
    if let Some(Edit { start, end, text }) = edit {
        body.splice(*start..*end, text.bytes());
    }
    let has_changed = (!steps.members.is_empty() && pairing::append(body, &steps.members)) | edit.is_some();
    // With a stale length the endpoint would get a cut body.
    if let Some(declared) = declared.filter(|_| has_changed) {
        steps.set_header("content-length", (declared + body.len() as u64).saturating_sub(before));
    }
    has_changed
}
