//! The open requests of endpoints that take no new ones.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use foldhash::HashSet;
use usher_picker::RequestId;
use usher_scheduler::RequestState;

use super::endpoint::Endpoint;
use crate::sources::{discovery::Member, scrape::Status};

const LEFT: &str = "it has left the pool, and is finishing its requests";

/// Counts this gateway's requests on the `endpoints` that are excluded, and adds those that are no longer even listed.
pub fn add(endpoints: &mut Vec<Endpoint>, open: &[(RequestId, Arc<RequestState>)]) {
    let counted: HashSet<_> =
        endpoints.iter().filter(|it| it.in_flight.is_some()).filter_map(|it| it.address).collect();
    let mut leaving = BTreeMap::<SocketAddr, (u32, Option<_>)>::new();
    for (_, tracked) in open {
        let Some(address) = tracked.endpoint.filter(|address| !counted.contains(address)) else { continue };
        let (count, name) = leaving.entry(address).or_default();
        let picked = tracked.pick.iter().flat_map(|pick| &pick.candidates).find(|it| it.address == address);
        *count += 1;
        *name = picked.map(|candidate| candidate.name.clone()).or(name.take());
    }
    for (address, (count, name)) in leaving {
        if let Some(listed) = endpoints.iter_mut().find(|endpoint| endpoint.address == Some(address)) {
            listed.in_flight = Some(count);
        } else if let Some(name) = name {
            let member = Member { name, address: Some(address), excluded: Some(LEFT.into()), ..Member::default() };
            endpoints.push(Endpoint { in_flight: Some(count), ..Endpoint::new(&member, None, Status::default()) });
        }
    }
}
