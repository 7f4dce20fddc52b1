//! Joins the listings of several sources.

use futures::future::select_all;
use tokio::{sync::watch, task::JoinSet};

use super::{Listing, Member, publisher::exclude_duplicates};

/// There is no list until every source has one, since a partial list would take the other pools away from Envoy.
pub fn merge(mut sources: Vec<watch::Receiver<Listing>>, tasks: &mut JoinSet<()>) -> watch::Receiver<Listing> {
    let (merged, receiver) = watch::channel(Listing::default());
    tasks.spawn(async move {
        loop {
            let listing = join(sources.iter_mut().map(|source| source.borrow_and_update().clone()).collect());
            merged.send_if_modified(|current| std::mem::replace(current, listing) != *current);
            select_all(sources.iter_mut().map(|source| Box::pin(change(source)))).await;
        }
    });
    receiver
}

/// A fixed list is published once, and then never changes.
async fn change(source: &mut watch::Receiver<Listing>) {
    if source.changed().await.is_err() {
        std::future::pending().await
    }
}

fn join(listings: Vec<Listing>) -> Listing {
    let problems: Vec<_> = listings.iter().filter_map(|listing| listing.problem.as_deref()).collect();
    let problem = (!problems.is_empty()).then(|| problems.join("; "));
    let lists = listings
        .into_iter()
        .zip(0..)
        .map(|(listing, source)| Some(listing.members?.into_iter().map(move |member| Member { source, ..member })));
    let mut members: Option<Vec<_>> =
        lists.collect::<Option<Vec<_>>>().map(|lists| lists.into_iter().flatten().collect());
    if let Some(members) = &mut members {
        // A pod that two sources select is one pod.
        members.sort_by(|a, b| (&a.name, a.address).cmp(&(&b.name, b.address)));
        members.dedup_by(|a, b| (&a.name, a.address) == (&b.name, b.address));
        exclude_duplicates(members);
    }
    Listing { members, problem }
}
