//! Whether this process should be sent requests. Any part of it may hold readiness back, with a reason.

use std::sync::Arc;

use tokio::sync::watch;

#[derive(Clone, Debug, Default)]
pub struct Readiness(watch::Sender<Status>);

#[derive(Clone, Debug, Default)]
pub struct Status {
    /// Oldest first.
    blockers: Vec<Arc<str>>,
    draining: bool,
}

/// The process is not ready for as long as this lives.
#[derive(Debug)]
#[must_use]
pub struct Blocker {
    readiness: Readiness,
    reason: Arc<str>,
}

impl Readiness {
    pub fn block(&self, reason: &str) -> Blocker {
        let reason = Arc::<str>::from(reason);
        self.0.send_modify(|status| status.blockers.push(reason.clone()));
        Blocker { readiness: self.clone(), reason }
    }

    /// The process is on its way out, and will not be ready again.
    pub fn drain(&self) {
        self.0.send_modify(|status| status.draining = true);
    }

    /// Why the process is not ready, if it is not.
    pub fn obstacle(&self) -> Option<Arc<str>> {
        let status = self.0.borrow();
        if status.draining { Some("draining".into()) } else { status.blockers.first().cloned() }
    }

    pub fn is_draining(&self) -> bool {
        self.0.borrow().draining
    }

    pub async fn draining(&self) {
        // The sender is `self`, so it cannot be gone.
        let _ = self.changes().wait_for(|status| status.draining).await;
    }

    pub fn changes(&self) -> watch::Receiver<Status> {
        self.0.subscribe()
    }
}

impl Drop for Blocker {
    fn drop(&mut self) {
        self.readiness.0.send_modify(|status| status.blockers.retain(|reason| !Arc::ptr_eq(reason, &self.reason)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_blocker_is_the_reason_and_a_drain_outlasts_them_all() {
        let readiness = Readiness::default();
        let [first, twin, last] = ["a", "a", "b"].map(|reason| readiness.block(reason));
        drop(first);
        assert_eq!(readiness.obstacle().as_deref(), Some("a"));
        drop(twin);
        assert_eq!(readiness.obstacle().as_deref(), Some("b"));
        drop(last);
        assert_eq!(readiness.obstacle(), None);
        readiness.drain();
        assert_eq!(readiness.obstacle().as_deref(), Some("draining"));
    }
}
