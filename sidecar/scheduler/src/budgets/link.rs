//! Who else spends the same budgets, and whether they can hear this sidecar.

use std::time::{Duration, Instant};

use foldhash::HashMap;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// The link is down when no announcement has come back for this long.
const ECHO_WITHIN: Duration = Duration::from_millis(2500);
/// After an outage the others need this long to connect again, and keep to their shares until then.
const REUNION: Duration = Duration::from_secs(2);
/// A sidecar that is silent for this long is gone.
const SILENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(super) struct Link {
    /// The number of the last announcement, and when it was made.
    sent: Option<(u64, Instant)>,
    /// The same for the last that has come back through the store.
    echoed: Option<(u64, Instant)>,
    /// When announcements began to come back after an outage.
    resumed: Option<Instant>,
    /// When each of the others was last heard.
    peers: HashMap<u64, Instant>,
}

impl Link {
    pub fn is_up(&self, now: Instant) -> bool {
        self.echoed.is_some_and(|(_, at)| now < at + ECHO_WITHIN)
    }

    pub fn has_confirmed(&self, number: u64) -> bool {
        self.echoed.is_some_and(|(echoed, _)| number <= echoed)
    }

    /// A sidecar that has never reached the store supposes that there is one other.
    pub fn replicas(&self) -> u64 {
        1 + self.peers.len().max(self.echoed.is_none().into()) as u64
    }

    pub fn is_heartbeat_due(&self, now: Instant) -> bool {
        self.sent.is_none_or(|(_, at)| at + HEARTBEAT <= now)
    }

    pub fn next_number(&mut self, now: Instant) -> u64 {
        self.sent.insert((self.sent.map_or(0, |(number, _)| number + 1), now)).0
    }

    /// One of this sidecar's announcements has come back. Returns whether all the others can be taken to have it too.
    pub fn echo(&mut self, number: u64, now: Instant) -> bool {
        let is_reunion = self.echoed.is_some() && !self.peers.is_empty() && !self.is_up(now);
        if is_reunion && now < *self.resumed.get_or_insert(now) + REUNION {
            return false;
        }
        self.resumed = None;
        self.echoed = Some((number, now));
        true
    }

    /// Returns whether the sidecar is new.
    pub fn hear(&mut self, peer: u64, now: Instant) -> bool {
        self.peers.insert(peer, now).is_none()
    }

    pub fn knows(&self, peer: u64) -> bool {
        self.peers.contains_key(&peer)
    }

    /// Returns whether any have gone. Call this on an echo, since silence means nothing without one.
    pub fn drop_silent(&mut self, now: Instant) -> bool {
        self.peers.extract_if(|_, heard| *heard + SILENCE <= now).count() > 0
    }
}
