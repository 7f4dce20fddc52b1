//! The batches to and from other replicas.

use std::time::Instant;

use super::State;
use crate::{
    replicas::{Age, Batch},
    stored::StoredResponse,
};

impl State {
    /// All that the other replicas have yet to be told.
    pub fn take_batch(&mut self, now: Instant) -> Batch {
        self.outbox.as_mut().map(|outbox| outbox.take(now)).unwrap_or_default()
    }

    /// A batch could not be sent, and goes with the next.
    pub fn put_back(&mut self, batch: Batch) {
        if let Some(outbox) = &mut self.outbox {
            outbox.put_back(batch, self.now);
        }
    }

    /// Applies a batch whole, so that no pick sees a request that both began and ended in it. Returns false if it was
    /// this replica's own.
    pub fn receive(&mut self, mut batch: Batch, age: Age<'_>, now: Instant) -> bool {
        if self.outbox.as_ref().is_some_and(|outbox| outbox.replica == batch.replica) {
            return false;
        }
        for stored in std::mem::take(&mut batch.extras.stored) {
            if stored.output_tokens > 0 {
                self.ledger.settle(stored.key);
            }
            self.stored.insert(StoredResponse {
                key: stored.key,
                address: stored.address,
                prompt: stored.prompt,
                output_tokens: stored.output_tokens,
                model: None,
            });
        }
        self.peers.receive(batch, age, now).into_iter().for_each(|event| self.tell(event, now));
        true
    }
}
