//! Tells people how many pods are ready: only when that changes, and ever less often while it keeps changing.

use std::{collections::BTreeMap, fmt, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use super::{Listing, Member};
use crate::base::kubernetes::{Events, Severity};

/// Changes that come together are told together.
const GATHER: Duration = Duration::from_millis(200);
/// The least time between lines, which grows with each line of a spell of changes.
const GAPS: [Duration; 5] = [seconds(1), seconds(4), seconds(15), seconds(60), seconds(300)];
/// Losing the last pod, or getting one back, is held no longer than this.
const URGENT_GAP: Duration = seconds(15);
/// A spell ends when nothing has changed for this long.
const CALM: Duration = seconds(300);
const NAMES_SHOWN: usize = 10;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// What is counted. A pod counts once, however many ports it has.
#[derive(Clone, Copy, Debug)]
pub enum Unit {
    Pods,
    Endpoints,
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pods => "pods",
            Self::Endpoints => "endpoints",
        })
    }
}

pub async fn announce(listing: watch::Receiver<Listing>, unit: Unit, mut events: Option<Events>) {
    let mut reporter = Reporter::new(listing, unit);
    while let Some(change) = reporter.next().await {
        change.log(unit);
        if let Some(events) = events.as_mut().filter(|_| change.from != change.to) {
            let severity = if change.to == 0 { Severity::Warning } else { Severity::Normal };
            events.publish(severity, "ReadyPodsChanged", change.to_string()).await;
        }
    }
}

/// Each name, with the reason why it is not ready.
#[derive(Debug, Default)]
struct Membership(BTreeMap<String, Option<String>>);

impl Membership {
    fn of(members: &[Member], unit: Unit) -> Self {
        let mut membership = BTreeMap::new();
        for Member { name, address, excluded, .. } in members {
            let name = match (unit, address) {
                (Unit::Endpoints, Some(address)) if **name != address.to_string() => format!("{name}={address}"),
                // A name that does not resolve has a log line of its own.
                (Unit::Endpoints, None) => continue,
                _ => name.to_string(),
            };
            let reason = membership.entry(name).or_insert_with(|| excluded.clone());
            reason.take_if(|_| excluded.is_none());
        }
        Self(membership)
    }

    fn ready(&self) -> impl Iterator<Item = &String> {
        self.0.iter().filter(|(_, reason)| reason.is_none()).map(|(name, _)| name)
    }

    fn change_to(&self, new: &Self) -> Option<Change> {
        let only_in = |a: &Self, b: &Self| names(a.ready().filter(|&name| b.0.get(name) != Some(&None)).cloned());
        let excluded = new.0.iter().filter(|&(name, _)| !matches!(self.0.get(name), Some(Some(_))));
        let change = Change {
            from: self.ready().count(),
            to: new.ready().count(),
            added: only_in(new, self),
            removed: only_in(self, new),
            excluded: names(excluded.filter_map(|(name, reason)| Some(format!("{name} ({})", reason.as_ref()?)))),
        };
        (change.added.is_some() || change.removed.is_some() || change.excluded.is_some()).then_some(change)
    }
}

fn names(mut names: impl Iterator<Item = String>) -> Option<String> {
    let shown = names.by_ref().take(NAMES_SHOWN).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => (!shown.is_empty()).then_some(shown),
        more => Some(format!("{shown} and {more} more")),
    }
}

#[derive(Debug, PartialEq, Eq)]
struct Change {
    from: usize,
    to: usize,
    added: Option<String>,
    removed: Option<String>,
    excluded: Option<String>,
}

impl Change {
    fn is_urgent(&self) -> bool {
        (self.from == 0) != (self.to == 0)
    }

    fn log(&self, unit: Unit) {
        let Self { from, to, added, removed, excluded } = self;
        if added.is_none() && removed.is_none() {
            tracing::info!(ready = to, excluded, "{unit} excluded");
        } else if *to == 0 {
            tracing::warn!(from, to, removed, excluded, "ready {unit} changed");
        } else {
            tracing::info!(from, to, added, removed, excluded, "ready {unit} changed");
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ready pods went from {} to {}", self.from, self.to)?;
        let lists = [("added", &self.added), ("removed", &self.removed)];
        lists.iter().try_for_each(|(verb, names)| names.iter().try_for_each(|names| write!(f, "; {verb} {names}")))
    }
}

/// Decides when a change is told.
struct Reporter {
    listing: watch::Receiver<Listing>,
    unit: Unit,
    told: Membership,
    /// When the last line was told, and which of [`GAPS`] follows it.
    last: Option<(Instant, usize)>,
}

impl Reporter {
    fn new(listing: watch::Receiver<Listing>, unit: Unit) -> Self {
        Self { listing, unit, told: Membership::default(), last: None }
    }

    /// The next change that is due, or `None` once the source has gone.
    async fn next(&mut self) -> Option<Change> {
        self.listing.changed().await.ok()?;
        loop {
            sleep(GATHER).await;
            let membership =
                Membership::of(self.listing.borrow_and_update().members.as_deref().unwrap_or_default(), self.unit);
            let Some(change) = self.told.change_to(&membership) else {
                self.told = membership;
                self.listing.changed().await.ok()?;
                continue;
            };
            let now = Instant::now();
            self.last.take_if(|&mut (told, step)| now > told + GAPS[step] + CALM);
            let longest = if change.is_urgent() { URGENT_GAP } else { Duration::MAX };
            let due = self.last.map_or(now, |(told, step)| told + GAPS[step].min(longest));
            if due <= now {
                self.last = Some((now, self.last.map_or(0, |(_, step)| (step + 1).min(GAPS.len() - 1))));
                self.told = membership;
                return Some(change);
            }
            tokio::select! {
                () = sleep_until(due) => {}
                changed = self.listing.changed() => changed.ok()?,
            }
        }
    }
}

#[cfg(test)]
mod tests;
