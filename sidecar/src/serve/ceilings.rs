//! Steers requests away from pods whose usage metrics are over a ceiling.

use std::{convert::Infallible, sync::Arc};

use tokio::sync::watch;
use usher_picker::Event;

use crate::{
    scheduler::Scheduler,
    sources::{
        discovery::{Listing, Member},
        node_metrics::Values,
    },
};

pub async fn enforce(
    scheduler: Arc<Scheduler>,
    mut listing: watch::Receiver<Listing>,
    mut usage: watch::Receiver<Values>,
) -> Infallible {
    loop {
        let avoided = {
            let listing = listing.borrow_and_update();
            let usage = usage.borrow_and_update();
            let over = listing.members.iter().flatten().filter(|member| usage.over_ceiling.contains(&member.name));
            over.filter_map(Member::eligible).collect()
        };
        scheduler.tell(Event::Avoid(avoided));
        tokio::select! {
            Ok(()) = listing.changed() => {}
            Ok(()) = usage.changed() => {}
            else => std::future::pending().await,
        }
    }
}
